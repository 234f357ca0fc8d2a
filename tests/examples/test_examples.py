import re
import runpy
from pathlib import Path

import pytest
import torch
from support import run_python
from support.invariance import DEVICE, device, invariant_device  # noqa: F401
from support.tiny_models import build, padded, sequences

import pmpp

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "needs", "says"),
    [
        ("image_batch", "torch", "The scores match PyTorch."),
        ("gpt2", "transformers", "Converted: ['lm_head']"),
    ],
)
def test_example(name, needs, says, capsys):
    """Each example checks its own results, on the GPU if there is one."""
    pytest.importorskip(needs)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert says in capsys.readouterr().out.splitlines()


@pytest.mark.gpu
def test_the_batch_invariance_example_finds_no_changed_bit(capsys):
    runpy.run_path(str(EXAMPLES / "batch_invariance.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], row[2]) for row in rows] == [(n, "0") for n in ("2", "16", "17", "64", "256")]


def code_in(page):
    text = (EXAMPLES.parent / page).read_text("utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_readme(has_gpu):
    """All its examples, as one script in a fresh process."""
    checks = """
assert c.is_cuda == HAS_GPU and torch.equal(c, a + b)
grey = image.float() @ torch.tensor([0.2989, 0.587, 0.114], device=device) / 255
assert (y - ((grey @ a.float()).relu() + b)).norm() < 0.02 * y.float().norm()
"""
    hidden = {} if has_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    script = "\n".join([*code_in("README.md"), f"HAS_GPU = {has_gpu}", checks])
    output = run_python(script, **hidden)
    assert "Compared each row alone with the batch" in output
    assert (output.startswith("True\n") and "have the same bits" in output) or not has_gpu


def test_the_documented_generate_draws_a_sequence_by_its_seed(invariant_device):  # noqa: F811
    names = {"pmpp": pmpp, "torch": torch}
    exec(code_in("docs/on-policy.md")[0], names)
    model = build("llama", torch.float32, invariant_device, num_hidden_layers=1)
    rows = sequences(2, 6, invariant_device)

    def answers(rows, seeds):
        batch = {key: x for key, x in padded(rows, "left")[0].items() if key != "position_ids"}
        seeds = torch.tensor(seeds, device=invariant_device)
        return names["generate_by_seed"](model, batch, seeds, max_new_tokens=3)[:, -3:].tolist()

    with pmpp.batch_invariant():
        first, second, again = answers([*rows, rows[0]], [1, 2, 3])
        assert answers(rows[:1], [1]) + answers(rows[1:], [2]) == [first, second] and first != again


def test_the_documented_hook_makes_left_padding_invariant(invariant_device):  # noqa: F811
    model = build("llama", torch.float32, invariant_device, num_hidden_layers=1)
    batch, _ = padded(sequences(2, 6, invariant_device), "left")
    del batch["position_ids"]
    with pmpp.batch_invariant():
        assert not pmpp.check_invariance(model, **batch)
        exec(code_in("docs/on-policy.md")[1], {"model": model})
        assert pmpp.check_invariance(model, **batch)


def test_the_documented_transform_keeps_torchvisions_type():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from torchvision import tv_tensors

    names = {"pmpp": pmpp, "v2": v2, "tv_tensors": tv_tensors}
    exec(code_in("docs/grayscale.md")[2], names)
    image = tv_tensors.Image(torch.full((3, 8, 8), 255, dtype=torch.uint8))
    grey, mask = names["transform"](image, tv_tensors.Mask(torch.ones(8, 8)))
    assert (type(grey), grey.shape, mask.shape) == (tv_tensors.Image, (1, 224, 224), (224, 224))
    assert grey.unique().tolist() == [255]
