"""Runs one model's samples alone and together in the mode, and explains any difference."""

import collections
import contextlib
import functools
import traceback
import warnings

import torch
from support import tiny_models

import pmpp
from pmpp.invariance import warning
from trust.models import configs, inputs

#: How a check ends. It is skipped where the model raises with the mode off too.
SAME, OWN, FAILS, SKIPPED = "same", "own", "fails", "skipped"
NEW_TOKENS = 4
#: Relative errors above these are more than rounding.
_FP32_ROUNDING, _BF16_ROUNDING = 2e-4, 0.04


def _output(model, batch):
    """Logits, or the last hidden state. Not every model's cache can be filled by a plain call."""
    return model(**batch, **({"use_cache": False} if inputs.takes(model, "use_cache") else {}))[0]


def _alone(model, samples):
    return [_output(model, inputs.collate(model, [each]))[0] for each in samples]


# Each check gives the rows that it found, and the samples that must give these rows when run alone.


def _padded(model, samples, side="right"):
    return list(_output(model, inputs.collate(model, samples, side))), samples


def _packed(model, samples):
    batch, places = tiny_models.packed([each["input_ids"][0] for each in samples])
    logits = _output(model, batch)
    return [logits[place] for place in places], samples


def _decoded(model, samples):
    batch = inputs.collate(model, samples, "left")
    batch.pop("position_ids", None)
    output = model.generate(
        **{"attention_mask": torch.ones_like(batch["input_ids"]), **batch},
        max_new_tokens=NEW_TOKENS,
        suppress_tokens=list(range(configs.FIRST_WORD)),
        do_sample=False,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[:, -NEW_TOKENS:-1]
    return list(torch.stack(output.logits, 1)), list(map(inputs.extended, samples, tokens))


def _checks(kind, model):
    """Those that apply, each with its samples and whether its rows end with the sample's end."""
    alike = [inputs.sample(kind, model, inputs.LENGTHS[1]) for _ in inputs.LENGTHS]
    mixed = [inputs.sample(kind, model, length) for length in inputs.LENGTHS]
    found = {"batch": (_padded, alike, False)}
    if len({inputs.length_of(each) for each in mixed}) > 1:
        found["right padding"] = _padded, mixed, False
    if kind in (inputs.CAUSAL, inputs.VISION_LANGUAGE):
        found["left padding"] = functools.partial(_padded, side="left"), mixed, True
        if kind == inputs.CAUSAL and inputs.takes(model, "position_ids"):
            found["packing"] = _packed, mixed, False
        found["decode"] = _decoded, mixed, True
    return found


def _compare(model, run, samples, at_end):
    """What `run` finds and what the samples give alone, each as one fp32 matrix."""
    rows, samples = run(model, samples)
    pairs = []
    for row, alone in zip(rows, _alone(model, samples), strict=True):
        count = min(len(row), len(alone))
        pairs.append([each[-count:] if at_end else each[:count] for each in (row, alone)])
    return [torch.cat(each).flatten(1).float() for each in zip(*pairs, strict=True)]


def _error(found, expected):
    return float((found - expected).norm() / expected.norm())


@contextlib.contextmanager
def _in_fp32(model):
    """Leaves each tensor of the model as it was, including those that it keeps in fp32."""
    tensors = [each for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()]
    with contextlib.ExitStack() as undo:
        for tensor in tensors:
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.float()
        with torch.backends.cudnn.flags(enabled=False), pmpp.batch_invariant(False):  # No TF32.
            yield


def _judge(model, run, samples, at_end):
    try:
        found, expected = _compare(model, run, samples, at_end)
    except Exception as error:
        traceback.print_exc()
        try:
            with pmpp.batch_invariant(False):
                _compare(model, run, samples, at_end)
        except Exception as own:
            return SKIPPED, describe(own)
        return FAILS, f"raises {describe(error)}"
    if torch.equal(found, expected):
        return SAME, ""
    with _in_fp32(model):
        control = _error(*_compare(model, run, samples, at_end))
    where = _first_difference(model, run, samples)
    if not control <= _FP32_ROUNDING:
        return OWN, f"{where}, by {control:.0e} in fp32"
    return FAILS, f"{where}, by {_error(found, expected):.0e}"


def _judge_answer(model, samples):
    """Whether the mode is about as near to plain fp32 as plain bf16 is."""

    def answer():
        return _output(model, inputs.collate(model, samples)).flatten(0, -2).float()

    def error(found, expected):  # Rounding may send a few tokens to other experts.
        return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).nanmedian())

    ours = answer()
    with pmpp.batch_invariant(False):
        plain = answer()
    if ours.isfinite().all() and error(ours, plain) < _BF16_ROUNDING:
        return SAME, ""
    with _in_fp32(model):
        exact = answer()
    errors = error(ours, exact), error(plain, exact)
    if ours.isfinite().all() and errors[0] < 2 * errors[1]:
        return SAME, ""
    return FAILS, "off fp32 by {:.0e}, and plain bf16 by {:.0e}".format(*errors)


def _first_difference(model, run, samples):
    """Names the first module with a row of input or output that only the samples alone give."""
    with _recorded(model) as together:
        _, samples = run(model, samples)
    with _recorded(model) as alone:
        _alone(model, samples)
    for key, rows in alone.items():
        others = together.get(key)
        if others and not torch.isin(torch.cat(rows), torch.cat(others)).all():
            return f"from {key[0]}"
    return "from the model's output"


@contextlib.contextmanager
def _recorded(model):
    """Collects a hash of each row of the modules' tensors, by their place and the rows' length."""
    found = collections.defaultdict(list)

    def record(place, value):
        value = value[0] if isinstance(value, tuple) and value else value
        if torch.is_tensor(value) and value.is_floating_point() and value.dim() > 1:
            bits = (value.float() + 0).contiguous().view(torch.int32).long()
            factors = torch.arange(1, 1 + value.shape[-1], device=value.device) ** 3
            found[place, value.shape[-1]].append((bits * factors).sum(-1).flatten())

    with contextlib.ExitStack() as hooks:
        for name, module in list(model.named_modules())[1:]:
            place = f"{name} ({type(module).__name__})"
            before = module.register_forward_pre_hook(
                lambda _, given, place=place: record(f"the input of {place}", given)
            )
            after = module.register_forward_hook(lambda *x, place=place: record(place, x[2]))
            hooks.enter_context(before), hooks.enter_context(after)
        yield found


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


@torch.no_grad()
def check(kind, name):
    """The model's result: each check's ending with its detail, and the mode's warnings."""
    try:
        with pmpp.batch_invariant(False):
            model = inputs.build(kind, name)
            checks = _checks(kind, model)
            try:
                _alone(model, checks["batch"][1][:1])
            except RuntimeError:  # A few models run in fp32 only.
                _alone(model.float(), checks["batch"][1][:1])
    except Exception as error:
        traceback.print_exc()
        return {"checks": {"build": (SKIPPED, describe(error))}, "warnings": []}
    endings = {}
    warning.WARNED.clear()
    with warnings.catch_warnings(record=True) as caught, pmpp.batch_invariant():
        warnings.simplefilter("always")
        for key, (run, samples, at_end) in checks.items():
            if key == "decode" and endings["left padding"][0] != SAME:
                samples = checks["batch"][1]  # The padding would hide what decoding does.
            endings[key] = _judge(model, run, samples, at_end)
        if endings["batch"][0] == SAME:
            endings["answer"] = _judge_answer(model, checks["batch"][1])
    texts = [str(each.message) for each in caught]
    return {"checks": endings, "warnings": sorted({x for x in texts if x.startswith("pmpp")})}
