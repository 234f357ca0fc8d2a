"""Puts the models' results into words: a line for each, the counts, and the page of the docs."""

import collections
import re
from pathlib import Path

from trust.models.checks import FAILS, OWN, SAME, SKIPPED
from trust.models.inputs import KINDS

PAGE = Path(__file__).resolve().parents[3] / "docs" / "model-table.md"
_COLUMNS = {
    SAME: "Every bit",
    OWN: "All but their own differences",
    FAILS: "Fail",
    SKIPPED: "Not run",
}
_SPARSE = "a lone query cannot tell the keys that sparse attention leaves out from padding"
#: Causes that the models' code shows, by model type, each with the one check that it explains.
_KNOWN = {
    **dict.fromkeys(["axk2", "deepseek_v32", "glm_moe_dsa"], ("decode", _SPARSE)),
    **dict.fromkeys(["qwen4_exp", "qwen4_exp_text"], ("decode", _SPARSE)),
    "codegen": ("decode", "its cache rounds the keys, which it otherwise keeps in fp32"),
    "cpmant": (
        "left padding",
        "it puts its own prompt first, so its eager attention has padding among the tokens",
    ),
    "roformer": (
        "left padding",
        "its rotary positions count the padding, which cancels only up to rounding",
    ),
}
_NOT_RUN = dict.fromkeys(
    ["gemma4_assistant", "gemma4_unified_assistant"], "it needs the states of another model"
)
_METHOD = """\
# Table of models

`make models` builds each causal language model of `transformers` from its config, and a dozen of
each other kind, with random weights, a few narrow layers and a window of 48 tokens. It runs three
samples alone in [the mode](invariance.md), in bf16 where the model can. It compares their bits with
those in a batch, padded on either side, packed by `position_ids` and decoded by `generate`, where
each applies. It also checks that the mode's answer is plain torch's, up to rounding.

A difference that plain fp32 shows too, beyond rounding, is the model's own, as when it takes no
`position_ids` and so counts its padding.
"""


def _with(result, ending):
    """The details of the checks that ended so, by their names."""
    return {name: detail for name, (end, detail) in result["checks"].items() if end == ending}


def verdict(result):
    return next((end for end in (FAILS, OWN, SAME) if _with(result, end)), SKIPPED)


def is_unexpected(result):
    """Other bits are excused by a warning of the mode, or in the check that has a known cause."""
    known, _ = _KNOWN.get(result["name"], (None, None))
    return any(
        not ((result["warnings"] or check == known) and detail.startswith("from "))
        for check, detail in _with(result, FAILS).items()
    )


def line(result):
    notes = [
        f"{name} {end}: {detail}" for name, (end, detail) in result["checks"].items() if detail
    ]
    notes += [f"warns: {_shortened(each)}" for each in result["warnings"]]
    start = f"{result['kind']:16}{result['name']:30}{result.get('seconds', 0):5.1f} s  "
    return start + "; ".join([verdict(result), *notes])


def _shortened(warning):
    return re.sub(r"^pmpp\S*: |\. Results may.*|transformers\.models\.\w+\.\w+\.|\.$", "", warning)


def counts(results):
    rows = [["Kind", "Models", *_COLUMNS.values()], ["---"] * (len(_COLUMNS) + 2)]
    for kind in KINDS:
        if ends := [verdict(each) for each in results if each["kind"] == kind]:
            rows.append([kind.capitalize(), len(ends), *map(ends.count, _COLUMNS)])
    return list(map(_row, rows))


def _row(cells):
    return f"| {' | '.join(str(each).replace('|', '/') for each in cells)} |"


def _why_it_fails(result):
    failed = _with(result, FAILS)
    detail = re.sub(
        r"^from (the input of )?\S+ \((\w+)\).*", r"\1`\2`", next(iter(failed.values()))
    )
    if not is_unexpected(result):
        known = _KNOWN.get(result["name"])
        detail = known[1] if known else f"warns that {_shortened(result['warnings'][0])}"
    elif detail.endswith("`"):
        detail = f"bits differ from {detail} on, with no warning"
    return f"{', '.join(failed).capitalize()}: {detail}"


def _why_skipped(result):
    skipped = _with(result, SKIPPED)
    if verdict(result) == SKIPPED:
        return f"All: {_NOT_RUN.get(result['name']) or next(iter(skipped.values()))}"
    return ", ".join(skipped).capitalize()


def _grouped(results, ending, heading, reason):
    """A table with a row for each reason."""
    groups = collections.defaultdict(list)
    for each in results:
        if _with(each, ending):
            kind = "" if each["kind"] == KINDS[0] else f" ({each['kind']})"
            groups[reason(each)].append(each["name"] + kind)
    rows = [[key, ", ".join(names)] for key, names in sorted(groups.items())]
    return ["", *map(_row, [[heading, "Models"], ["---"] * 2, *rows])] if rows else []


def page(runs):
    """A later run's result for a model replaces an earlier one's."""
    results = [*{(x["kind"], x["name"]): x for run in runs for x in run["models"]}.values()]
    versions = ", ".join(f"{name} {number}" for name, number in runs[-1]["versions"].items())
    lines = [
        f"{_METHOD}These results are from one {runs[-1]['card']}, with {versions}.",
        "",
        *counts(results),
        *_grouped(results, FAILS, "What fails, and why", _why_it_fails),
        *_grouped(
            results, OWN, "Their own differences", lambda x: ", ".join(_with(x, OWN)).capitalize()
        ),
        *_grouped(results, SKIPPED, "What raises with the mode off too", _why_skipped),
    ]
    return "\n".join(lines) + "\n"
