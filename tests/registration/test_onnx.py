"""Exported ONNX models, run by onnxruntime on other inputs than they were traced with."""

import pytest
import torch
from support import HAS_JIT

import pmpp

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")


class Everything(torch.nn.Module):
    """One model, since an export takes seconds however small it is."""

    def __init__(self, writes):
        super().__init__()
        fused = pmpp.nn.LinearActivation(16, 4, activation="gelu_tanh")
        self.mlp = pmpp.nn.convert(torch.nn.Sequential(torch.nn.Linear(8, 16), fused))
        self.experts, self.writes = torch.nn.Parameter(torch.randn(3, 8, 8)), writes

    def forward(self, x, image, offsets):
        weights, half = self.experts.detach(), x.half()
        return (
            self.mlp(x),
            pmpp.vadd(x, x[0], alpha=2, out=torch.empty_like(x) if self.writes else None),
            pmpp.matmul(half, half.T, x[:, 0], activation="silu", out_dtype=torch.float32),
            pmpp.grayscale(image),
            pmpp.grayscale(image, standard="pillow", keepdim=True),
            pmpp.grayscale(image / 255, bgr=True),
            pmpp.grouped_matmul(x, self.experts, offsets),
            pmpp.gated_matmul(x, weights[0], weights[1]),
            pmpp.gated_matmul(x, weights, 2 * weights, offsets),
        )


def inputs(rows, ends):
    image = torch.randint(256, (5, 7, 3), dtype=torch.uint8)
    return torch.randn(rows, 8), image, torch.tensor(ends, dtype=torch.int32)


@pytest.mark.parametrize("dynamo", [True, False])
def test_layers_and_ops_export(tmp_path, dynamo):
    model, path, names = Everything(writes=dynamo).eval(), tmp_path / "model.onnx", "xyz"
    dynamic = {"dynamic_axes": {"x": [0]}}
    if dynamo:
        dynamic = {"dynamic_shapes": ({0: "rows"}, None, None)}
    example = inputs(6, [1, 4, 6])
    torch.onnx.export(model, example, path, input_names=[*names], dynamo=dynamo, **dynamic)

    given = inputs(9, [3, 3, 7])
    feed = {name: x.numpy() for name, x in zip(names, given, strict=True)}
    results = onnxruntime.InferenceSession(path).run(None, feed)
    torch.testing.assert_close([*map(torch.from_numpy, results)], [*model(*given)])
    if HAS_JIT:  # The export has left no decomposition behind.
        assert "pmpp::matmul" in str(torch.jit.trace(model.mlp, given[0]).inlined_graph)
