"""What each of two ranks checks. `test_sharding.py` starts them."""

import copy
import datetime

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pmpp
from support.rules import ACTIVATIONS

WHOLE, SUMMED = Replicate(), Partial()


def product(a, b, bias=None, residual=None, activation=None):
    result = ACTIVATIONS[activation](a @ b if bias is None else a @ b + bias)
    return result if residual is None else result + residual


def grey(image, channel_dim, weights):
    return image.movedim(channel_dim, -1) @ image.new_tensor(weights)


VADD, GRAYSCALE, MATMUL = (pmpp.vadd, torch.add), (pmpp.grayscale, grey), (pmpp.matmul, product)
K_SHARDED = [((5, 7), Shard(1)), ((7, 6), Shard(0))]
PLANAR = {"channel_dim": 1, "weights": [1.0, 2.0, 4.0]}

#: The op, each input's shape and placement, options, and the result's placement. With a placement
#: there is no exchange at all; with "reduced", one reduction; None promises only the right value.
CASES = [
    (MATMUL, [((5, 4), Shard(0)), ((4, 6), WHOLE), ((6,), WHOLE)], {}, Shard(0)),
    (
        MATMUL,
        [((5, 4), WHOLE), ((4, 6), Shard(1)), ((6,), Shard(0)), ((5, 1), WHOLE)],
        {"activation": "gelu"},
        Shard(1),
    ),
    (MATMUL, [((4, 3, 2), Shard(0)), ((1, 2, 5), WHOLE)], {}, Shard(0)),
    (MATMUL, [((4,), WHOLE), ((4, 6), Shard(1))], {}, Shard(0)),
    (MATMUL, [((4,), Shard(0)), ((4,), Shard(0))], {}, SUMMED),
    (MATMUL, K_SHARDED, {}, SUMMED),
    (MATMUL, K_SHARDED, {"activation": "relu"}, "reduced"),
    (MATMUL, [*K_SHARDED, ((6,), WHOLE)], {}, SUMMED),
    (MATMUL, [*K_SHARDED, ((6,), WHOLE), ((5, 6), WHOLE)], {}, SUMMED),
    (MATMUL, [*K_SHARDED, ((6,), WHOLE)], {"activation": "silu"}, "reduced"),
    (MATMUL, [*K_SHARDED, ((6,), Shard(0)), ((5, 6), Shard(0))], {}, None),
    (MATMUL, [*K_SHARDED, ((6,), WHOLE), ((5, 6), WHOLE)], {"activation": "relu"}, None),
    (MATMUL, [((5, 4), SUMMED), ((4, 6), WHOLE), ((6,), WHOLE)], {}, SUMMED),
    (MATMUL, [((5, 4), SUMMED), ((4, 6), SUMMED)], {"activation": "relu"}, None),
    (VADD, [((5, 4), Shard(0)), ((4,), WHOLE)], {"alpha": 2}, Shard(0)),
    (VADD, [((5, 4), Shard(0)), ((4,), WHOLE)], {"alpha": 3}, Shard(0)),
    (VADD, [((5, 1), WHOLE), ((4,), Shard(0))], {}, Shard(1)),
    (VADD, [((5, 4), SUMMED), ((4,), WHOLE)], {}, SUMMED),
    (VADD, [((5, 4), WHOLE), ((5, 4), WHOLE)], {}, WHOLE),
    (VADD, [((5, 4), Shard(0)), ((5, 4), Shard(1))], {}, None),
    (GRAYSCALE, [((5, 3, 4), Shard(0))], PLANAR, Shard(0)),
    (GRAYSCALE, [((5, 3, 4), Shard(0))], {**PLANAR, "weights": [3.0, 2.0, 1.0]}, Shard(0)),
    (GRAYSCALE, [((5, 3, 4), Shard(2))], PLANAR, Shard(1)),
    (GRAYSCALE, [((5, 3, 4), Shard(1))], PLANAR, None),
]


def distribute(tensor, mesh, placement):
    if placement == SUMMED:  # In unequal parts, which no rank could mistake for the whole.
        return DTensor.from_local(tensor.detach() * (3, -2)[dist.get_rank()], mesh, [SUMMED])
    return distribute_tensor(tensor.detach(), mesh, [placement])


def check_case(mesh, backend, functions, inputs, options, expected):
    op, oracle = functions
    whole = [torch.randn(shape, requires_grad=True) for shape, _ in inputs]
    parts = [distribute(x, mesh, held) for x, (_, held) in zip(whole, inputs, strict=True)]
    reference = oracle(*whole, **options)
    for mode in torch.no_grad, torch.enable_grad:
        with mode(), CommDebugMode() as exchanges:
            result = op(*(x.requires_grad_() for x in parts), **options, backend=backend)
        names = [str(name) for name in exchanges.get_comm_counts()]
        if expected == "reduced":
            assert len(names) == 1 and "reduce" in names[0], names
        elif expected is not None:
            assert (result.placements, names) == ((expected,), []), (result.placements, names)
        torch.testing.assert_close(result.full_tensor(), reference)

    ours = torch.autograd.grad(result.full_tensor().square().sum(), parts)
    theirs = torch.autograd.grad(reference.square().sum(), whole)
    torch.testing.assert_close([x.full_tensor() for x in ours], theirs, rtol=1e-4, atol=1e-4)
    with torch.inference_mode():
        result = op(*parts, **options, backend=backend)
    torch.testing.assert_close(result.detach().full_tensor(), reference)


def check_a_sharded_k_of_ones(mesh, backend):
    a, b = (
        distribute(torch.ones(2, 4), mesh, Shard(1)),
        distribute(torch.ones(4, 2), mesh, Shard(0)),
    )
    assert pmpp.matmul(a, b, backend=backend).full_tensor().tolist() == [[4, 4], [4, 4]]


def check_other_reductions(mesh):
    local = torch.tensor([1, 5]) if dist.get_rank() else torch.tensor([4, 2])
    ones = torch.ones(2, dtype=torch.int64)
    for reduction, dtype, expected in ("sum", torch.int64, [6, 8]), ("max", torch.float32, [5, 6]):
        a = DTensor.from_local(local.to(dtype), mesh, [Partial(reduction)])
        total = pmpp.vadd(a, distribute_tensor(ones.to(dtype), mesh, [WHOLE])).full_tensor()
        assert (total.dtype, total.tolist()) == (dtype, expected)


def blocks():
    ours = torch.nn.Sequential(
        pmpp.nn.LinearActivation(4, 8, activation="gelu"), torch.nn.Identity(), pmpp.nn.Linear(8, 4)
    )
    theirs = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 4))
    theirs.load_state_dict({k.replace(".linear", ""): v for k, v in ours.state_dict().items()})
    return ours, theirs


def check_ddp():
    (ours, theirs), x = blocks(), torch.randn(2, 3, 4)
    wrapped = torch.nn.parallel.DistributedDataParallel(ours)
    wrapped(x[dist.get_rank()]).square().mean().backward()
    theirs(x).square().mean().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (ours, theirs)))


def check_tensor_parallel(mesh):
    (block, theirs), x = blocks(), torch.randn(2, 3, 4)
    theirs(x).square().sum().backward()
    for compiled in False, True:
        plan = {"0.linear": ColwiseParallel(), "2": RowwiseParallel()}
        ours = parallelize_module(copy.deepcopy(block), mesh, plan)
        if compiled:
            torch.compile(ours, backend="aot_eager", fullgraph=True)(x).square().sum().backward()
        else:
            with CommDebugMode() as exchanges:
                ours(x).square().sum().backward()
            assert exchanges.get_total_counts() == 1, exchanges.get_comm_counts()
        gradients = [p.grad.full_tensor() for p in ours.parameters()]
        torch.testing.assert_close(gradients, [p.grad for p in theirs.parameters()])


def main(rank, store, backend):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for case in CASES:
        print(case[0][0].__name__, *case[1:])
        check_case(mesh, backend, *case)
    check_a_sharded_k_of_ones(mesh, backend)
    check_other_reductions(mesh)
    check_ddp()
    check_tensor_parallel(mesh)
    dist.barrier()
    dist.destroy_process_group()
