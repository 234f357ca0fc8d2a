"""Faults that users have met in other extensions, as small calls with literal results."""

import pytest
import torch
from support import Guarded, assert_same_bits
from support.samples import each_gpu_backend, each_op

import pmpp

P = torch.ops.pmpp

# Each op as `f(u, v, out)`, giving u + v for rows of two: a product adds through its residual.
SUMS = {
    "vadd": lambda u, v, out, backend: P.vadd(u, v, out=out, backend=backend),
    "grayscale": lambda u, v, out, backend: P.grayscale(
        torch.stack([u, v, v], -1), weights=[1.0, 1.0, 0.0], out=out, backend=backend
    ),
    "matmul": lambda u, v, out, backend: P.matmul(
        v if out is u else u,
        torch.eye(len(u), dtype=u.dtype, device=u.device),
        None,
        u if out is u else v,
        out=out,
        backend=backend,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("op", SUMS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiled_writes_are_ordered_and_stay_in_their_view(target, op, dynamic):
    # "auto" gives the formula's values, but through the registered op.
    add, backend = SUMS[op], "auto" if target.backend == "torch" else target.backend

    @torch.compile(fullgraph=True, dynamic=dynamic)
    def run(u, v, a, b, c, ones, buffer):
        add(u, v, u, backend)
        add(u, v, v, backend)
        add(ones, ones, buffer[2], backend)
        add(a, b, c, backend)
        return (c * c).sum()

    values = [[1, 2], [10, 20]], [1, 2], [3, 4], [1, 1], [1, 1, 1], [[0] * 3] * 4
    x, *rest, buffer = (torch.tensor(v, dtype=torch.half, device=target.device) for v in values)
    assert run(x[0], x[1], *rest, buffer).item() == 52
    assert x.tolist() == [[11, 22], [21, 42]]
    assert buffer.tolist() == [[0] * 3, [0] * 3, [2] * 3, [0] * 3]


@pytest.mark.parametrize("shifted", ["a", "b", "out", "a out"])
def test_a_misaligned_sum(target, shifted):
    x = torch.arange(9.0, device=target.device)
    a, b = (x[1:], x[:8]) if "a" in shifted else (x[:8], x[1:])
    b = b.clone() if shifted == "out" else b
    out = Guarded((8,), x.dtype, x.device, offset=int("out" in shifted))
    P.vadd(a, b, out=out.tensor, backend=target.backend)
    assert out.tensor.tolist() == [1, 3, 5, 7, 9, 11, 13, 15]
    out.assert_intact()


@each_op
def test_each_operand_misaligned_in_turn(sample, target):
    inputs = sample.inputs(target.device)
    expected = sample.expected(*inputs)
    for turn in range(len(inputs) + 1):
        *moved, out = (
            Guarded(x.shape, x.dtype, x.device, offset=int(index == turn))
            for index, x in enumerate([*inputs, expected])
        )
        moved = [each.tensor.copy_(x) for each, x in zip(moved, inputs, strict=True)]
        assert_same_bits(sample.on(target.backend)(*moved, out=out.tensor), expected)
        out.assert_intact()


def test_a_permuted_input(target):
    x = torch.arange(6.0, device=target.device).view(2, 3).T
    options = {"backend": target.backend}
    results = (
        P.vadd(x, torch.zeros(3, 2, device=x.device), **options),
        P.grayscale(x[..., None].expand(3, 2, 3), weights=[1.0, 0.0, 0.0], **options),
        P.matmul(x, torch.eye(2, device=x.device), **options),
    )
    assert [each.tolist() for each in results] == [[[0, 3], [1, 4], [2, 5]]] * 3


@each_op
def test_inputs_with_stride_zero(sample, target):
    inputs = [x.new_ones(1).expand(x.shape) for x in sample.inputs(target.device)]
    result = sample.on(target.backend)(*inputs)
    assert result.unique().tolist() == [{"vadd": 2, "grayscale": 7, "matmul": 8}[sample.name]]


@each_op
def test_a_store_stops_at_the_edge_of_a_row(sample, target):
    first, *rest = (torch.ones_like(x) for x in sample.inputs(target.device, size=32))
    inputs = (
        [first, rest[0][:, :5]] if sample.name == "matmul" else [x[:, :5] for x in (first, *rest)]
    )
    buffer, value = first.new_full((32, 16), -1), sample.expected(*inputs)[0, 0].item()
    sample.on(target.backend)(*inputs, out=buffer[:, :5])
    assert buffer.tolist() == [[value] * 5 + [-1] * 11] * 32


@pytest.mark.gpu
@each_gpu_backend
@each_op
def test_out_on_the_cpu(sample, backend):
    inputs = sample.inputs("cuda")
    with pytest.raises(ValueError, match="out is on cpu but the result is on cuda:0"):
        sample.on(backend)(*inputs, out=sample.blank(*inputs).cpu())


@pytest.mark.gpu
@each_gpu_backend
@pytest.mark.parametrize("name", ["bias", "residual"])
def test_an_addend_on_the_cpu(name, backend):
    a = torch.ones(3, 3, device="cuda")
    with pytest.raises(ValueError, match=f"a is on cuda:0 but {name} is on cpu"):
        pmpp.matmul(a, a, **{name: torch.ones(3)}, backend=backend)
