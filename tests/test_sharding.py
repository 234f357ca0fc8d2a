import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import run_python

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs distributed")

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_two_ranks_over_gloo(backend, tmp_path):
    def rank(index):
        return run_python(
            f"""
            import conftest, sharding_checks
            conftest.mend_interpreter()
            sharding_checks.main({index}, {str(tmp_path / "store")!r}, {backend!r})
            """,
            GLOO_SOCKET_IFNAME=LOOPBACK,
            CUDA_VISIBLE_DEVICES="",
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rank, range(2)))


def test_rules_are_registered_when_dtensor_is_imported_later():
    run_python("""
        import importlib.util, sys
        import torch, pmpp
        assert not {"triton", "torch.distributed.tensor"} & set(sys.modules)
        assert importlib.util.find_spec("torch.distributed.tensor")

        from torch.distributed.tensor import DTensor
        rules = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
        assert sum(op.namespace == "pmpp" for op in rules) == 3
    """)
