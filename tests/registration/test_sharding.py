import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same_bits, run_python
from support.samples import each_gpu_backend, each_op
from torch._subclasses import FakeTensorMode

import pmpp

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs distributed")

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_two_ranks_over_gloo(backend, tmp_path):
    def rank(index):
        return run_python(
            f"""
            import conftest
            from support import sharding_checks
            conftest.mend_interpreter()
            sharding_checks.main({index}, {str(tmp_path / "store")!r}, {backend!r})
            """,
            GLOO_SOCKET_IFNAME=LOOPBACK,
            CUDA_VISIBLE_DEVICES="",
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rank, range(2)))


@pytest.fixture
def shard(target):
    """Makes a tensor this rank's half of a DTensor. The other rank is fake, so one GPU will do."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh = init_device_mesh(target.device, (2,))
    yield lambda x, axis: DTensor.from_local(
        x, mesh, [Replicate() if axis is None else Shard(axis)]
    )
    torch.distributed.destroy_process_group()


def test_a_sharded_k_gives_each_rank_a_part_of_the_sum(target, shard):
    half = torch.ones(2, 2, device=target.device)
    result = pmpp.matmul(shard(half, 1), shard(half, 0), backend=target.backend)
    assert result.placements[0].is_partial() and result.to_local().tolist() == [[2, 2], [2, 2]]


@each_op
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_sharded_rows_and_their_gradient_stay_on_their_rank(sample, target, shard, compiled):
    first, *rest = sample.inputs(target.device)
    op, axis = sample.on(target.backend), None if sample.name == "matmul" else 0
    expected = op(first.requires_grad_(), *rest)
    sharded = torch.compile(op, backend="aot_eager", fullgraph=True) if compiled else op
    result = sharded(shard(first, 0), *(shard(x, axis) for x in rest))
    assert result.placements[0].is_shard(0)
    assert_same_bits(result.to_local(), expected)
    ours, theirs = (torch.autograd.grad(x.sum(), first) for x in (result.to_local(), expected))
    assert_same_bits(*ours, *theirs)


@each_op
@each_gpu_backend
def test_a_gpu_back_end_gives_shapes_for_the_cpu_fakes_of_dtensor(sample, backend):
    inputs = sample.inputs("cpu")
    with FakeTensorMode() as mode:
        result = sample.on(backend)(*map(mode.from_tensor, inputs))
    assert result.shape == sample.expected(*inputs).shape


@pytest.mark.slow
def test_rules_are_registered_when_dtensor_is_imported_later():
    run_python("""
        import importlib.util, sys
        import torch, pmpp
        assert not {"triton", "torch.distributed.tensor"} & set(sys.modules)
        assert importlib.util.find_spec("torch.distributed.tensor")

        from torch.distributed.tensor import DTensor
        rules = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
        found = {op.name() for op in rules if op.namespace == "pmpp"}
        assert found == {"pmpp::vadd", "pmpp::grayscale", "pmpp::matmul", "pmpp::sample"}
    """)
