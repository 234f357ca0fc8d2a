import pytest
import torch
from support import run_python

import pmpp


class Model(torch.nn.Module):
    """Its values are small multiples of 1/2, which every back end gets exactly."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend
        self.weight = torch.nn.Parameter(torch.randint(-2, 3, (16, 8)).half())
        self.bias = torch.nn.Parameter(torch.randint(-2, 3, (16,)).half())

    def forward(self, images):
        # Each type of option has to survive being saved.
        reading = {"channel_dim": 1, "bgr": True, "weights": (4.0, 2.0, 1.0)}
        epilogue = {"activation": "relu", "out_dtype": torch.float32}
        grey = images.new_empty(images.shape[0], 8, dtype=torch.float16)
        pmpp.grayscale(images, **reading, out_dtype=grey.dtype, backend=self.backend, out=grey)
        hidden = pmpp.matmul(grey, self.weight.t(), self.bias, **epilogue, backend=self.backend)
        return pmpp.vadd(hidden, self.bias, alpha=0.5, backend=self.backend)

    def expected(self, images):
        blue, green, red = images.float().unbind(1)
        product = (4 * red + 2 * green + blue) @ self.weight.float().t()
        return ((product + self.bias).relu() + 0.5 * self.bias).detach()


def exported(target, folder):
    """The program, with a dynamic batch. Inputs of other sizes go in `folder`, with results."""
    model = Model(target.backend).to(target.device)
    batches = [torch.randint(4, (n, 3, 8), device=target.device).byte() for n in (4, 7, 19)]
    torch.save([(x, model.expected(x)) for x in batches[1:]], folder / "pairs.pt")
    dynamic = ({0: torch.export.Dim("batch", min=2, max=1024)},)
    return torch.export.export(model, (batches[0],), dynamic_shapes=dynamic)


def check_in_a_fresh_process(folder, load):
    run_python(f"""
        import torch, pmpp
        if not torch.cuda.is_available():
            import conftest
            conftest.mend_interpreter()
        model = {load}
        for images, expected in torch.load({str(folder / "pairs.pt")!r}):
            torch.testing.assert_close(model(images), expected, rtol=0, atol=0)
    """)


@pytest.mark.slow
def test_a_saved_program_runs_in_a_fresh_process(target, tmp_path):
    program, path = exported(target, tmp_path), str(tmp_path / "model.pt2")
    ops = [
        str(node.target.overloadpacket)
        for node in program.graph.nodes
        if "pmpp" in str(node.target)
    ]
    assert ops == ["pmpp.grayscale", "pmpp.matmul", "pmpp.vadd"]
    torch.export.save(program, path)
    check_in_a_fresh_process(tmp_path, f"torch.export.load({path!r}).module()")


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_stays_fused_and_can_be_trained(strict):
    layer = pmpp.nn.LinearActivation(3, 4, activation="gelu")
    x = torch.randn(2, 3, requires_grad=True)
    program = torch.export.export(layer, (x.detach(),), strict=strict)
    for each in program, program.run_decompositions():
        assert [n.kwargs["activation"] for n in each.graph.nodes if n.kwargs] == ["gelu"]
    ours, theirs = (torch.autograd.grad(f(x).sum(), x) for f in (program.module(), layer))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
def test_an_aotinductor_package_runs_in_a_fresh_process(target, tmp_path):
    path = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(exported(target, tmp_path), package_path=path)
    check_in_a_fresh_process(tmp_path, f"torch._inductor.aoti_load_package({path!r})")
