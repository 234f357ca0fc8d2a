"""The op of examples/new_op.py gets all that the shared registration promises."""

from pathlib import Path

import pytest
import torch
from support import run_python

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXAMPLE = Path(__file__).parents[2] / "examples" / "new_op.py"


@pytest.mark.slow
def test_the_new_op():
    """In a process of its own, since an op cannot be taken back."""
    run_python(f"import runpy; runpy.run_path({__file__!r})['check']()")


def check():
    import runpy

    runpy.run_path(str(EXAMPLE), run_name="__main__")
    leaky = torch.ops.pmpp.leaky
    x, out = torch.tensor([-8.0, 0.0, 3.0], device=DEVICE), torch.zeros(3, 2, device=DEVICE)
    leaky(x, out=out[:, 1], backend="triton")
    assert out.tolist() == [[0, -1], [0, 0], [0, 3]]
    with pytest.raises(ValueError, match="must be a vector"):
        leaky(out)
    with pytest.raises(ValueError, match="out overlaps x"):
        leaky(x[1:], out=x[:2], backend="triton")
    with pytest.raises(ValueError, match="no such back end"):
        leaky(x, backend="cuda")

    def twice(x, out):
        return leaky(leaky(x, slope=0.5, backend="triton"), slope=0.5, backend="triton", out=out)

    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(x, torch.empty_like(x)).tolist() == [-2, 0, 3]
    followed = x.clone().requires_grad_()
    torch.library.opcheck(leaky.default, (followed,), {"backend": "triton"})
    leaky(followed).sum().backward()
    assert followed.grad.tolist() == [0.125, 0.125, 1]
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = leaky(x)
        x.neg_()
        graph.replay()
        assert result.tolist() == [8, 0, -0.375]
