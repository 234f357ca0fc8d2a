"""Turning the mode on and off, and what it leaves to torch."""

import contextlib
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same_bits, run_python
from support.invariance import device, pmpp_calls  # noqa: F401
from torch.nn import functional

import pmpp
from pmpp.invariance import state
from pmpp.invariance.routes import ROUTES

pytestmark = pytest.mark.filterwarnings("error:pmpp")


@pytest.fixture
def is_routed(device):  # noqa: F811
    """Says whether torch's product runs on pmpp, from what it calls."""
    x = torch.ones(4, 4, device=device)
    yield lambda: bool(pmpp_calls(lambda: torch.mm(x, x)))
    pmpp.batch_invariant(False)


def test_blocks_nest(is_routed):
    with pmpp.batch_invariant():
        with pmpp.batch_invariant(False):
            assert not is_routed()
            with pmpp.batch_invariant():
                assert is_routed()
            assert not is_routed()
        with pmpp.batch_invariant():
            pmpp.batch_invariant(False)
            assert not is_routed()
        assert is_routed()
    assert not is_routed()


def test_plain_calls(is_routed):
    for on in (True, True, False, False, True):
        pmpp.batch_invariant(on)
        assert is_routed() is on
        with pmpp.batch_invariant(not on):
            assert is_routed() is not on
        assert is_routed() is on


def test_decorators(is_routed):
    @pmpp.batch_invariant()
    def function(depth):
        return function(depth - 1) and is_routed() if depth else is_routed()

    @pmpp.batch_invariant()
    def generator():
        yield is_routed()
        yield is_routed()

    assert not is_routed() and function(2) and not is_routed()
    assert [(inside, is_routed()) for inside in generator()] == [(True, False)] * 2


@pytest.mark.parametrize("enabled", [1, None, "on", print])
def test_only_a_bool_is_taken(enabled):
    with pytest.raises(TypeError, match=r"enabled is .*, not a bool"):
        pmpp.batch_invariant(enabled)


def test_it_is_undone_exactly_after_an_exception(is_routed):
    def snapshot():
        kernels = [torch._C._dispatch_dump(route.overload.name()) for route in ROUTES]
        return kernels, torch.backends.mha.get_fastpath_enabled()

    before = snapshot()
    with pytest.raises(KeyError), pmpp.batch_invariant():
        assert is_routed() and snapshot() != before
        raise KeyError
    assert snapshot() == before


def test_it_holds_for_all_threads_and_their_blocks_may_end_in_any_order(is_routed):
    entered, may_leave, seen = threading.Event(), threading.Event(), []

    def other():
        seen.append(is_routed())
        with pmpp.batch_invariant():
            entered.set()
            may_leave.wait()
            seen.append(is_routed())

    thread = threading.Thread(target=other)
    with pmpp.batch_invariant():
        thread.start()
        entered.wait()
    may_leave.set()
    thread.join()
    assert seen == [True, True] and not is_routed()


def test_a_thread_may_work_while_another_turns_it_on_and_off(device):  # noqa: F811
    def work():
        for rows in range(1, 300):
            x = torch.ones(rows, 2, 24, device=device)
            assert functional.linear(x, x[0]).mean(-1).sum().item() == 48 * rows

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        while not working.done():
            with pmpp.batch_invariant():
                time.sleep(0.001)
        working.result()


def test_turning_it_on_starts_nothing_and_leaves_the_cpu_alone():
    code = """
        import sys, torch, pmpp
        x = torch.randn(33, 100)
        work = lambda: (x @ x.T).softmax(-1).cumsum(0).var(1)
        expected = work()
        with pmpp.batch_invariant():
            print(torch.equal(work(), expected))
        print(torch.cuda.is_initialized(), "triton" in sys.modules, "torch._dynamo" in sys.modules)
    """
    assert run_python(code).split() == ["True", "False", "False", "False"]


def test_the_torch_back_end_does_not_recurse(device):  # noqa: F811
    a, b = torch.randn(3, 4096, device=device), torch.randn(4096, 70, device=device)
    expected = a @ b
    with pmpp.batch_invariant():
        for _ in range(2):
            assert_same_bits(pmpp.matmul(a, b, backend="torch"), expected)
            assert_same_bits(a @ b, pmpp.matmul(a, b))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("mm", lambda x: x[0, 0].double() @ x[0, 0].double()),
        ("sum", lambda x: x.double().sum(1)),
        ("convolution", lambda x: functional.conv2d(x.double(), x[:, :, :3, :3].double())),
        ("_cdist_forward", lambda x: torch.cdist(x, x)),
        ("_fft_r2c", lambda x: torch.fft.rfft(x).real),
        ("linalg_solve_triangular", lambda x: torch.linalg.solve_triangular(x, x, upper=True)),
        ("native_batch_norm", lambda x: torch.native_batch_norm(x, *[None] * 4, True, 0, 1)[0]),
        ("_linalg_eigvals", lambda x: torch.linalg.eigvals(x).real),
        ("cumprod", lambda x: x.cumprod(1)),
        ("_softmax_backward_data", lambda x: torch._softmax_backward_data(x, x, 3, x.dtype)),
        (
            "embedding_renorm_",
            lambda x: torch.embedding_renorm_(x[0, 0] * 1, x[0, 0].argmax()[None] // 8, 1, 2),
        ),
    ],
)
def test_what_is_not_covered_runs_on_torch_with_one_warning(device, name, call):  # noqa: F811
    x = torch.randn(2, 2, 8, 8, device=device)
    expected = call(x)
    with pmpp.batch_invariant(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_same_bits(call(x), expected)
    assert len(caught) == 1 and f"aten::{name} runs on torch" in str(caught[0].message)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("linalg_multi_dot", lambda *xs: torch.linalg.multi_dot(xs)),
        ("einsum", lambda *xs: torch.ops.aten.einsum("ij,jk,kl->il", xs, path=[1, 2, 0, 1])),
    ],
)
def test_a_chain_of_products_that_is_ordered_by_size_warns(device, name, call):  # noqa: F811
    x = torch.randn(8, 8, device=device, requires_grad=True)
    with pmpp.batch_invariant(), warnings.catch_warnings():
        warnings.filterwarnings("error", "pmpp")
        torch.linalg.multi_dot([x, x]), torch.einsum("ij,jk->ik", x, x)
        with pytest.warns(RuntimeWarning, match=f"aten::{name} orders its products"):
            found = call(x, x, x)
    expected = x @ x @ x
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(each.sum(), x) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_exact_sums_need_no_warning(device):  # noqa: F811
    x = torch.ones(3, 4, dtype=torch.bool, device=device)
    with pmpp.batch_invariant():
        assert x.sum(1).tolist() == [4] * 3 and x.cumsum(0)[:, 0].tolist() == [1, 2, 3]


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def state_of(is_routed):
    assert pmpp.is_batch_invariant_enabled() is is_routed()
    return is_routed()


def test_it_says_whether_it_is_on(is_routed):
    assert not state_of(is_routed)
    with pmpp.batch_invariant():
        assert state_of(is_routed) and in_thread(lambda: state_of(is_routed))
        with pmpp.batch_invariant(False):
            assert not state_of(is_routed) and not in_thread(lambda: state_of(is_routed))


@pytest.mark.parametrize("as_block", [False, True])
@pytest.mark.parametrize("goes_first", [False, True])
def test_another_thread_never_takes_it_from_a_block(is_routed, as_block, goes_first):
    with ThreadPoolExecutor(1) as other, contextlib.ExitStack() as ending:

        def turn_off():
            switch = other.submit(pmpp.batch_invariant, False).result()
            if as_block:
                other.submit(switch.__enter__).result()
                ending.callback(lambda: other.submit(switch.__exit__).result())

        @pmpp.batch_invariant()
        def work():
            if not goes_first:
                turn_off()
            # A worker of this block, such as a thread of autograd, keeps the mode too.
            assert state_of(is_routed) and in_thread(lambda: state_of(is_routed))
            return other.submit(state_of, is_routed).result()

        if goes_first:
            turn_off()
        assert work() is (goes_first and not as_block)
    assert not state_of(is_routed)


def test_a_plain_call_holds_for_all_threads(is_routed):
    in_thread(lambda: pmpp.batch_invariant(True))
    assert state_of(is_routed)
    in_thread(lambda: pmpp.batch_invariant(False))
    assert not state_of(is_routed)


def test_threads_may_share_one_switch(is_routed):
    switch = pmpp.batch_invariant()
    with ThreadPoolExecutor(1) as other:
        with switch:
            other.submit(switch.__enter__).result()
        with pmpp.batch_invariant(False):
            assert other.submit(state_of, is_routed).result()
        other.submit(switch.__exit__).result()
    assert not state_of(is_routed)


def test_old_plain_calls_are_forgotten(is_routed):
    with ThreadPoolExecutor(1) as other:
        for _ in range(30):
            pmpp.batch_invariant(False)
            other.submit(pmpp.batch_invariant, False).result()
            in_thread(lambda: pmpp.batch_invariant(False))
    assert len(state._requests) < 8


def test_tight_toggles_beside_threads_that_multiply_and_differentiate(device):  # noqa: F811
    stop = threading.Event()

    def work():
        x = torch.ones(8, 24, device=device, requires_grad=True)
        while not stop.is_set():
            total = functional.linear(x, x).softmax(-1).mm(x).sum(-1).mean(0)
            assert total.item() == 24 and torch.autograd.grad(total, x)[0].eq(1 / 8).all()

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work) for _ in range(3)]
        try:
            for _ in range(400 if device == "cuda" else 40):
                with pmpp.batch_invariant():
                    pass
        finally:
            stop.set()
        for each in workers:
            each.result()


def test_a_product_has_gradients_between_any_two_steps_of_a_toggle(device, monkeypatch):  # noqa: F811
    """Another thread may call an op at any of these points."""
    x, gradients = torch.ones(2, 2, device=device, requires_grad=True), []

    def then_differentiate(step):
        def wrapper(*args, **kwargs):
            step(*args, **kwargs)
            gradients.extend(torch.autograd.grad(x @ x, x, torch.ones_like(x)))

        return wrapper

    with monkeypatch.context() as patch:
        for name in "impl", "_destroy":
            step = getattr(torch.library.Library, name)
            patch.setattr(torch.library.Library, name, then_differentiate(step))
        with pmpp.batch_invariant():
            pass
    assert torch.stack(gradients).unique().tolist() == [4]


def test_without_a_gpu_it_warns_once():
    code = """
        import warnings, pmpp
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for on in (False, True, False, True):
                pmpp.batch_invariant(on)
                print(len(caught))
        print(caught[0].message)
    """
    *counts, message = run_python(code, CUDA_VISIBLE_DEVICES="").splitlines()
    assert counts == ["0", "1", "1", "1"]
    assert "changes nothing, since there is no CUDA GPU" in message
