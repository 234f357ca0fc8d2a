"""What `csrc/bindings` does, checked on CPU tensors. test_binding.py runs this in its own process.

The library is built with host_device.cpp, and toy planners take the place of the real ones.
"""

import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad

import pmpp
from pmpp.catalog import OPS
from pmpp.core import backends
from pmpp.core.plan import Buffer, Plan, Step
from pmpp.invariance import install as mode
from pmpp.invariance import native, state
from pmpp.registration import eager

P = torch.ops.pmpp
planned = []


def axpy(names, count, scale, offset=0):
    buffers = [Buffer(name, offset) for name in names.split()]
    return Step("axpy", buffers, {"count": count, "scale": scale})


def plan_vadd(problem):
    """The last element is added by a step of its own, and the rest through scratch memory."""
    rest = problem.axes[0].size - 1
    scale = [] if problem.alpha is None else [float(problem.alpha)]
    steps = [axpy("scratch a b", rest, scale), axpy("out scratch b", rest, [0.0])]
    return Plan([*steps, axpy("out a b", 1, scale, 4 * rest)], scratch=4 * rest)


PLANNERS = {
    "vadd": plan_vadd,
    "grayscale": lambda problem: Plan([]),
    "matmul": lambda problem: Plan([axpy("out a residual", 1, [1.0])]),
}


def install(library):
    def recorded(planner):
        return lambda problem, card: planned.append(problem) or planner(problem)

    torch.ops.load_library(library)
    eager.BINDING_KEY = torch.DispatchKey.CPU
    backends.choose = lambda op, backend, device: "cuda" if backend == "auto" else backend
    for name, planner in PLANNERS.items():
        vars(OPS[name])["cuda"] = recorded(planner)


@pytest.fixture(scope="module", autouse=True)
def binding():
    torch.manual_seed(0)
    install(os.environ["PMPP_TEST_LIBRARY"])


def plans_made(*calls):
    planned.clear()
    for call in calls:
        call()
    return len(planned)


@pytest.mark.filterwarnings("error")
def test_first_call_writes_a_view_in_place():
    buffer = torch.zeros(2, 3)
    row = buffer[1]
    assert P.vadd(torch.arange(3.0), torch.ones(3), out=row) is row
    assert buffer.tolist() == [[0, 0, 0], [1, 2, 3]]


def test_a_hit_runs_no_python():
    a, out = torch.ones(4), torch.empty(4)
    calls = [lambda: P.vadd.default(a, a), lambda: P.vadd.out(a, a, out=out)]
    assert plans_made(*calls) == 2
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    results = [call() for call in calls]
    sys.setprofile(None)
    assert not [name for name in files if "registration" in name]
    assert [result.tolist() for result in results] == [[2] * 4] * 2


def test_result_has_the_planned_layout():
    a = torch.ones(2, 3).T
    assert P.vadd(a, a).stride() == (1, 3)
    assert P.grayscale(torch.ones(3), out_dtype=torch.uint16).dtype == torch.uint16
    assert P.grayscale(torch.ones(3), out_dtype=torch.bfloat16).shape == ()


def test_a_float_reaches_the_step_without_a_new_plan():
    a = torch.ones(5)
    assert plans_made(*(lambda x=x: P.vadd(a, a, alpha=x) for x in (0.5, 1.0, 2.5))) == 1
    assert P.vadd(a, a, alpha=0.25).tolist() == [1.25] * 5
    assert P.vadd(a, a, alpha=3).tolist() == [4] * 5
    P.vadd(a, a, alpha=1)
    wide = torch.ones(5, dtype=torch.uint64)
    assert P.vadd(wide, wide, alpha=2**63, backend="torch").tolist() == [2**63 + 1] * 5
    for alpha, error in (1e39, ValueError), (True, TypeError), (1j, TypeError):
        with pytest.raises(error, match="alpha"):
            P.vadd(a, a, alpha=alpha)


def test_an_absent_tensor_is_null():
    a = torch.full((1, 1), 2.0)
    assert [P.matmul(a, a).item(), P.matmul(a, a, None, a + 1).item()] == [2, 5]


def test_each_part_of_the_signature_gets_its_own_plan():
    x = torch.ones(64)
    image = x[:12].view(4, 3)
    operands = [
        x[:6].view(1, 6),
        x[1:7],
        x[:6].half(),
        x[:6].double(),
        torch._neg_view(x[:6]),
    ]
    options = [
        *({}, {"bgr": True}, {"keepdim": True}, {"channel_dim": 0}, {"out_dtype": torch.half}),
        *({"standard": "opencv"}, {"standard": "torchvision"}),
        *({"weights": [1, 2, 3]}, {"weights": [1, 2, 4]}),
    ]
    calls = [lambda a=a: P.vadd(a, a) for a in operands]
    calls += [lambda each=each: P.grayscale(image, **each) for each in options]
    calls.append(lambda: P.matmul(image, image.T))
    assert plans_made(*calls) == len(calls)
    assert plans_made(*calls) == 0
    for precision, tf32 in ("high", True), ("highest", False):
        torch.set_float32_matmul_precision(precision)
        assert plans_made(calls[-1]) == 1 and planned[0].tf32 == tf32


def test_overlap_is_found_after_a_good_call_of_the_same_layout():
    x = torch.ones(32)
    P.vadd(x[:8], x[:8], out=x[16:24])
    P.vadd(x[:8], x[:8], out=x[:8])
    for start in 0, 8:
        with pytest.raises(ValueError, match="out overlaps a"):
            P.vadd(x[start : start + 8], x[start : start + 8], out=x[4:12])
    P._vadd_into(x[:8], x[:8], out=x[4:12])
    assert x[:13].tolist() == [2] * 4 + [4] * 8 + [1]


def test_state_outside_the_signature_is_checked_on_every_call():
    a, out = torch.ones(9), torch.zeros(9)
    P.vadd(a, a, out=out)
    version = out._version
    P.vadd(a, a, out=out)
    assert out._version > version
    weight = torch.ones(9, requires_grad=True)
    with pytest.raises(RuntimeError, match="b requires grad"):
        P.vadd(a, weight, out=out)
    with torch.no_grad():
        assert not P.vadd(a, weight).requires_grad
        P.vadd(a, weight, out=out)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="tangent"):
        P.vadd(forward_ad.make_dual(a, a), a, out=out)
    with torch.inference_mode():
        frozen = P.vadd(a, a, out=torch.empty(9))
    with pytest.raises(RuntimeError, match="inference"):
        P.vadd(a, a, out=frozen)


def test_other_calls_go_back_to_python():
    a = torch.ones(10)
    assert plans_made(lambda: P.vadd(a, a, backend="torch"), lambda: P.vadd(a[:0], a[:0])) == 0
    assert P.vadd(a, a, backend="torch").tolist() == P.vadd(a, a, out=None).tolist() == [2] * 10
    with pytest.raises(TypeError, match="b must be a tensor"):
        P.vadd(a, None)


def test_compiled_calls_reach_the_binding():
    def add_twice(a, out):
        return P.vadd(P.vadd(a, a), a, out=out)

    compiled = torch.compile(add_twice, fullgraph=True, backend="aot_eager")
    out = torch.empty(11)
    assert plans_made(lambda: compiled(torch.ones(11), out)) == 2  # One for each overload.
    assert out.tolist() == [3] * 11


def python_run_by(function):
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    function()
    sys.setprofile(None)
    return {os.path.basename(name) for name in files}


def linear(x, weight, bias=None):
    """The product itself goes back to Python, but autograd and autocast stay in the binding."""
    return P.matmul(x, weight.T, bias, backend="torch")


@pytest.fixture
def layer():
    P.matmul(torch.ones(1, 1), torch.ones(1, 1))
    shapes = (2, 3, 4), (5, 4), (5,)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def test_a_linear_layer_is_differentiated_in_the_binding(layer):
    x, weight, bias = layer
    assert not python_run_by(lambda: linear(*layer).sum().backward()) & {"derivatives.py"}
    assert weight.grad.is_contiguous()
    rows, flipped = x[0].detach().requires_grad_(), weight.detach().T.contiguous().T
    cases = layer, (rows, weight), (x.detach(), weight), (x, flipped, bias), (x[:0], weight, bias)
    for inputs in (*cases, (x, flipped.clone().requires_grad_())):
        assert "CppNode" in linear(*inputs).grad_fn.name()
        assert torch.autograd.gradcheck(
            linear, inputs, check_forward_ad=True, check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(linear, inputs, check_fwd_over_rev=True)


def test_it_saves_only_what_backward_needs(layer):
    x, weight, _ = layer
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        result = linear(x, weight.detach())
    assert saved == [(4, 5)]
    with torch.no_grad():
        weight.mul_(1)
    result = linear(x, weight)
    with torch.no_grad():
        weight.mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_its_gradients_have_the_bits_of_the_general_rule(layer):
    x, weight, bias = (each.detach().float().requires_grad_() for each in layer)
    grad = torch.randn(2, 3, 5).bfloat16()
    with torch.autocast("cpu"):
        assert "autocast.py" not in python_run_by(lambda: linear(x, weight, bias))
        results = linear(x, weight, bias), linear(x, weight, bias.view(1, 5))
    assert ["CppNode" in each.grad_fn.name() for each in results] == [True, False]
    ours, general = (torch.autograd.grad(y, (x, weight, bias), grad, True) for y in results)
    torch.testing.assert_close(ours, general, rtol=0, atol=0)


def test_it_runs_under_compiled_autograd(layer):
    expected = torch.autograd.grad(torch.nn.functional.linear(*layer).sin().sum(), layer)
    loss = linear(*layer).sin().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    torch.testing.assert_close([each.grad for each in layer], expected)


def test_autocast_casts_a_weight_once_and_keeps_its_gradient(layer):
    x, weight = torch.ones(3, 4, requires_grad=True), torch.ones(4, 5, requires_grad=True)
    cast = lambda: P.matmul(x, weight, backend="torch").grad_fn.next_functions[1][0]  # noqa: E731
    with torch.autocast("cpu"):
        assert cast() is cast()
        with torch.autocast("cpu", torch.float16):
            assert P.matmul(x, weight, backend="torch").dtype == torch.float16
    with torch.autocast("cpu"):
        with torch.no_grad():
            P.matmul(x, weight, backend="torch")
        P.matmul(x, weight, backend="torch").sum().backward()
    assert weight.grad.eq(3).all()


def test_threads_share_a_bounded_cache():
    def add(size):
        a = torch.ones(size)
        return P.vadd(a, a).sum().item()

    sizes = range(100, 4300)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add, sizes)) == [2 * size for size in sizes]
    assert [plans_made(lambda n=n: add(n)) for n in (sizes[-1], sizes[0])] == [0, 1]


def test_the_log_names_each_new_plans_kernels(caplog):
    a = torch.ones(6000)
    with caplog.at_level(logging.DEBUG, "pmpp"):
        P.vadd(a, a), P.vadd(a, a)
    start = "pmpp.vadd(a=float32[6000], b=float32[6000]): CUDA kernel axpy "
    assert len(caplog.messages) == 3 and caplog.messages[0].startswith(start)
    assert "count=5999" in caplog.messages[0]


def test_a_fault_in_a_planner_is_raised(monkeypatch):
    monkeypatch.setitem(vars(OPS["vadd"]), "cuda", lambda problem, card: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        P.vadd(torch.ones(6001), torch.ones(6001))


def test_the_modes_routes_serve_real_tensors_and_not_the_compilers(monkeypatch):
    monkeypatch.setattr(mode, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(native, "has_library", lambda device_type: True)
    monkeypatch.setattr(state, "LISTENERS", [])
    x, weight = torch.randn(3, 5), torch.randn(7, 5)
    linear = torch.nn.functional.linear
    with pmpp.batch_invariant():
        linear(x, weight)
        assert python_run_by(lambda: linear(x, weight)) == {"binding_checks.py"}
        for dynamic in False, True:
            compiled = torch.compile(linear, backend="eager", fullgraph=True, dynamic=dynamic)
            assert compiled(x, weight).shape == (3, 7)
