"""The Triton kernels that Inductor writes for a decode step and for a backward in the mode."""

import re
from types import SimpleNamespace

import pytest
import torch
from support import assert_same_bits
from support.compiler import ON_GPU, calls_in, device  # noqa: F401
from torch._inductor import config, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.utils import run_and_get_code
from torch.utils import _triton

import pmpp
from pmpp.compiler import nodes

pytestmark = pytest.mark.slow


@pytest.fixture
def written(device, monkeypatch):  # noqa: F811
    """Gives the code of a function's graphs. Without a GPU, it is Triton that never runs."""
    codes = []

    def only_write(graph):
        codes.append(graph.codegen()[0].value)
        outputs = graph.graph.output_node().args[0]
        fakes = [None if each is None else each.meta["val"] for each in outputs]
        made = [x if x is None else torch.zeros(x.shape, dtype=x.dtype) for x in fakes]
        return SimpleNamespace(call=lambda _: made, key="", __file__=__file__)

    def write(function, *inputs):
        if ON_GPU:
            return run_and_get_code(function, *inputs)[1]
        function(*inputs)
        return codes

    if not ON_GPU:
        card = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)
        monkeypatch.setattr(DeviceProperties, "create", lambda device: card)
        monkeypatch.setattr(nodes, "card_of", lambda device: SimpleNamespace(arch=90))
        monkeypatch.setattr(GraphLowering, "compile_to_module", only_write)
        monkeypatch.setattr(_triton, "triton_hash_with_backend", lambda: "")
        monkeypatch.setattr(scheduler, "has_triton", lambda: True)
        # Inductor's own grouping leaves CPU kernels out.
        grouping = scheduler.ForeachKernelSchedulerNode, "group_algorithm_for_combo_kernels"
        monkeypatch.setattr(*grouping, lambda each: each._topological_sort_nodes())
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper's decode steps are rewritten")
    with config.patch(cpu_backend="triton", fx_graph_cache=False, compile_threads=1):
        yield write


def norm(x):
    return (x * (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def step(x, weight, first, second):
    hidden = norm(x) @ weight
    first.add_(hidden[:, :64] * 3), second.add_(hidden[:, 64:96] - 1)
    return hidden


def operands(rows, where):
    shapes = (rows, 4096), (4096, 96), (rows, 64), (rows, 32)
    return [torch.randn(shape, device=where).bfloat16() for shape in shapes]


@pytest.mark.parametrize(("rows", "is_decode"), [(8, True), (1024, False)])
def test_only_a_decode_step_gets_kernels_for_latency(device, written, rows, is_decode):  # noqa: F811
    with pmpp.batch_invariant():
        (code,) = written(torch.compile(step, fullgraph=True), *operands(rows, device))
    kinds = re.findall(r"^ +triton_(\w{3})_\w+\.run\(", code, re.MULTILINE)
    assert kinds == (["per", "poi"] if is_decode else ["red", "poi", "poi"])
    assert code.count("gdc_launch_dependents") == 2 * is_decode
    assert not config.combo_kernels


@pytest.mark.gpu
def test_a_captured_decode_step_has_eagers_bits():
    """Each product starts while the kernel that writes its input still runs."""
    x, *_ = operands(8, "cuda")
    weight = torch.randn(4096, 4096, device="cuda").bfloat16()

    def layers(x):
        for _ in range(6):
            x = norm(x) @ weight
        return x

    function = torch.compile(layers, fullgraph=True, mode="reduce-overhead")
    with pmpp.batch_invariant():
        for _ in range(20):
            assert_same_bits(function(x.normal_()), layers(x))


def test_a_backward_fuses_its_sums_in_an_order_that_is_not_timed(device, written):  # noqa: F811
    x = torch.randn(64, 4096, device=device, requires_grad=True)

    def train():
        with pmpp.batch_invariant():
            result = torch.compile(norm, fullgraph=True)(x)
        result.backward(torch.ones_like(x))

    forward, backward = written(train)
    assert calls_in(forward) == calls_in(backward) == []
    assert "'deterministic': True" in backward
    assert "'deterministic': False" not in backward
