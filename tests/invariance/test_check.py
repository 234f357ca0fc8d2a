"""`pmpp.check_invariance`, on models with planted faults."""

from dataclasses import dataclass

import pytest
import torch
from support.invariance import DEVICE, device, invariant_device  # noqa: F401
from support.tiny_models import build, packed, padded, sequences, with_holes
from torch import nn

import pmpp


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    return nn.Sequential(nn.ReLU(inplace=True), nn.Sequential(Apply(function)), nn.ReLU())


def nudge_in_a_batch(x):
    """One bit of one element, in an op that looks the same from outside."""
    step = torch.zeros(x.shape[1:]).view(-1).index_fill(0, torch.tensor([3]), 1).view(x.shape[1:])
    return torch.add(x + 1, step, alpha=2**-21 * (len(x) > 1))


def test_an_invariant_model_passes_and_its_input_is_left_alone():
    x = torch.randn(20, 3, 4)
    before = x.clone()
    report = pmpp.check_invariance(around(lambda x: x * 2), x)
    assert report and report.rows == (0, 2, 5, 8, 10, 13, 16, 19)
    assert "same bits" in str(report) and report.module is report.op is None
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (nudge_in_a_batch, "torch.add"),
        (lambda x: x - x.mean(), "torch.Tensor.mean"),
        (lambda x: x.flatten(0, 1).softmax(0).view(x.shape), "torch.Tensor.softmax"),
        (lambda x: x.transpose(0, 1).flatten(0, 1).cumsum(0), "torch.Tensor.cumsum"),
        (lambda x: nn.functional.dropout(x + 1), "torch.nn.functional.dropout"),
    ],
)
@pytest.mark.parametrize("on", [False, True])
def test_it_names_the_module_and_op(function, op, on):
    model = around(function)
    with pmpp.batch_invariant(on):
        report = pmpp.check_invariance(model, torch.rand(4, 3, 4))
    assert not report
    assert (report.row, report.module, report.op) == (0, "1.0", op)
    assert f"module '1.0', at {op}" in str(report)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_a_fault_outside_torch_is_laid_to_its_module():
    def through_numpy(x):
        result = torch.empty_like(x)
        result.numpy()[:] = x.numpy() + len(x)
        return result

    report = pmpp.check_invariance(around(through_numpy), torch.rand(3, 4))
    assert (bool(report), report.module, report.op) == (False, "1.0", None)


def test_keywords_nested_values_and_outputs_with_no_batch_axis():
    @dataclass
    class Output:
        loss: torch.Tensor
        parts: dict

    def model(scale, *, data, model):
        x = data["x"] * data["mask"] * scale + model
        return Output(x.sum(), {"time first": x.T, "squeezed": x.squeeze(0), "nan": x / 0 * 0})

    data = {"x": torch.randn(3, 5), "mask": torch.rand(3, 5) > 0.5}
    assert pmpp.check_invariance(model, 2.0, data=data, model=torch.randn(5))


def test_a_later_row_and_the_sign_of_zero_count():
    def model(x):
        return x * torch.tensor([0.0, 0.0, -0.0])[: len(x), None]

    report = pmpp.check_invariance(model, torch.ones(3, 2))
    assert (report.row, report.rows, report.module) == (2, (0, 1, 2), "")
    assert report.difference == "2 of the 2 elements of output changed"


def test_an_output_that_changes_shape_is_a_difference():
    report = pmpp.check_invariance(lambda x: x @ x.T, torch.ones(3, 2))
    assert not report and "(3, 3) in the batch" in str(report)


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (torch.neg, torch.ones(1, 4), "a batch of 1"),
        (abs, 3, "a batch of 0"),
        (torch.sum, torch.ones(2, 4), "no tensor with a batch axis"),
    ],
)
def test_nothing_to_compare_is_an_error(model, x, message):
    with pytest.raises(ValueError, match=message):
        pmpp.check_invariance(model, x)


MASK = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 1], [0, 0, 0, 0]])


def test_padded_places_are_not_compared_and_tokens_are_found_on_any_axis():
    def model(x, attention_mask):
        y = x + (1 - attention_mask[..., None]) * len(x)
        scores = y[:, :, None, 0] * y[:, None, :, 1]
        return y, y.flatten(0, 1), y.transpose(0, 1), scores, y[:, -1], y.sum()

    report = pmpp.check_invariance(model, torch.randn(5, 4, 3), MASK)
    assert report and (report.rows, report.comparisons) == ((0, 1, 2, 3), ("padding",))


@pytest.mark.parametrize("rows", [slice(None), slice(1, 2)], ids=["a batch", "one row"])
def test_padding_that_reaches_a_token_is_found(rows):
    def model(batch):
        return (batch["x"] * 2).cumsum(1)

    batch = {"x": torch.rand(5, 4)[rows], "attention_mask": MASK[rows]}
    report = pmpp.check_invariance(model, batch)
    assert (report.row, report.op) == (len(report.rows) - 1, "torch.Tensor.cumsum")
    assert report.difference == "2 of the 2 elements of output changed"


def test_a_call_that_only_the_padded_run_makes_is_not_blamed():
    def model(x, attention_mask):
        if not attention_mask.all():
            x.new_ones(7, 7).expand(len(x), 4, 7, 7).sum((2, 3))
        return x[..., None].sum(2).cumsum(1)

    assert pmpp.check_invariance(model, torch.rand(5, 4), MASK).op == "torch.Tensor.cumsum"


@pytest.mark.parametrize(
    ("model", "mask", "why"),
    [
        (lambda x, attention_mask: x[:, ::3], MASK, "its tokens cannot be matched"),
        (lambda x, attention_mask: x, MASK[:, None, None], "not a row of ones and zeros"),
    ],
)
def test_rows_keep_their_padding_if_they_must_and_the_report_says_so(model, mask, why):
    report = pmpp.check_invariance(model, torch.randn(5, 4, 2), attention_mask=mask)
    assert report and report.comparisons == ("batch",)
    assert why in dict(report.skipped)["padding"] and why in str(report)


class Scale(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.ones(())), function

    def forward(self, x):
        return self.function(x * self.weight)


def test_a_forward_with_gradients_is_compared_if_the_model_allows_it():
    x = torch.randn(3, 4)
    report = pmpp.check_invariance(nn.Sequential(Scale(lambda x: x + x.requires_grad)), x)
    assert (report.comparisons, report.rows, report.row) == (("batch", "gradients"), (0, 1, 2), 0)
    assert report.module == "0"
    report = pmpp.check_invariance(Scale(lambda x: torch.from_numpy(x.numpy())), x)
    assert report and "Can't call numpy()" in dict(report.skipped)["gradients"]


@pytest.mark.parametrize(
    ("layer", "cause"), [(nn.Dropout(), "Two runs"), (nn.BatchNorm1d(4), "Batch norm in training")]
)
def test_training_mode_is_named(layer, cause):
    report = pmpp.check_invariance(layer, torch.randn(3, 4, 9))
    assert [each.startswith(cause) for each in report.causes] == [True, False, False]
    assert "The mode is off" in str(report) and "not on a GPU" in str(report)


@pytest.fixture
def llama(invariant_device):  # noqa: F811
    """A model in the mode, and three sequences."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 32, "hidden_size": 64, "head_dim": 16}
    rows = [row[:n] for row, n in zip(sequences(1, 9, DEVICE) * 3, (9, 4, 1), strict=True)]
    with pmpp.batch_invariant():
        yield build("llama", torch.float32, DEVICE, **sizes), [row.flip(0) for row in rows]


@pytest.mark.parametrize("layout", ["left", "right", "holes", "packed", "lengths"])
def test_a_language_model_passes_every_comparison(llama, layout):
    model, rows = llama
    is_packed = layout in ("packed", "lengths")
    batch, _ = (
        packed(rows)
        if is_packed
        else with_holes(rows, 2)
        if layout == "holes"
        else padded(rows, layout)
    )
    if layout == "lengths":
        ends = torch.tensor([0, 9, 13, 14], dtype=torch.int32, device=DEVICE)
        batch |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "use_cache": False}
    report = pmpp.check_invariance(model, **batch, labels=batch["input_ids"])
    assert report and report.rows == (0, 1, 2), report
    assert report.comparisons == ("packing" if is_packed else "padding", "decode", "gradients")


def test_left_padding_with_no_positions_is_named(llama):
    model, rows = llama
    batch, _ = padded(rows, "left")
    report = pmpp.check_invariance(model, batch["input_ids"], batch["attention_mask"])
    assert (report.row, report.comparisons) == (1, ("padding",))
    assert "left padding and no position_ids" in report.causes[0]


def test_a_padding_mask_on_a_packed_row_is_named(llama):
    model, rows = llama
    batch, _ = packed(rows)
    report = pmpp.check_invariance(model, **batch, attention_mask=batch["input_ids"] > 0)
    assert (report.row, report.module) == (1, "model.layers.0.self_attn")
    assert "Sequence 1 differs" in str(report) and "see each other" in report.causes[0]


@pytest.mark.parametrize("side", ["left", "right"])
def test_generate_needs_left_padding(llama, side):
    model, rows = llama
    batch, _ = padded(rows, side)
    del batch["position_ids"]
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    # The second row ends at its first token, so alone it takes fewer steps.
    options["eos_token_id"] = int(model(rows[1][None]).logits[0, -1].argmax())
    report = pmpp.check_invariance(model.generate, **batch, **options)
    assert (bool(report), report.comparisons) == (side == "left", ("padding",))
    assert report or "Pad on the left" in report.causes[0]


def test_a_fault_in_decode_is_laid_to_its_module(llama):
    model, rows = llama
    mlp = model.model.layers[0].mlp
    mlp.act_fn = Apply(lambda x: torch.add(x, 1e-3 * (x.shape[1] == 1)))
    report = pmpp.check_invariance(model, rows[0].expand(2, -1))
    assert report.comparisons == ("batch", "decode")
    assert (report.row, report.module, report.op) == (0, "model.layers.0.mlp.act_fn", "torch.add")
