"""`pmpp.check_invariance`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from pmpp.invariance.check import comparisons
from pmpp.invariance.check.batch import MASK, Batch
from pmpp.invariance.check.causes import likely_causes
from pmpp.invariance.check.comparisons import Incomparable, Outputs, Pair, difference, outputs_of
from pmpp.invariance.check.culprit import find_culprit
from pmpp.invariance.check.rows import Part, bits

#: The most sequences that are run alone. They are spread from the first to the last.
MAX_ROWS = 8

#: Each comparison, and the pair of runs that it makes of a sequence.
_COMPARISONS = {
    "batch": ("each row alone with the batch", comparisons.in_the_batch),
    "padding": ("each sequence alone and unpadded with the batch", comparisons.in_the_batch),
    "packing": ("each sequence alone with the packed batch", comparisons.in_the_batch),
    "decode": ("decode with prefill", comparisons.in_steps),
    "gradients": ("a forward with gradients with one without", comparisons.with_gradients),
}


@dataclass(frozen=True)
class Report:
    """True if every comparison that ran found the same bits."""

    #: The rows that were run alone. Packed sequences are numbered through the whole batch.
    rows: tuple[int, ...]
    #: The first of them that differed, or None.
    row: int | None = None
    #: How its outputs differed.
    difference: str | None = None
    #: As in `named_modules`, the first module whose output differed while its inputs did not.
    module: str | None = None
    #: The torch function that did so in that module.
    op: str | None = None
    #: Those that ran, in order. They end with the first that finds a difference.
    comparisons: tuple[str, ...] = ()
    #: Those that the call asks for but that could not be made, each with its reason.
    skipped: tuple[tuple[str, str], ...] = ()
    #: The usual reasons for a difference that fit this call, as sentences.
    causes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.row is None

    def __str__(self) -> str:
        noun = "Sequence" if "packing" in self.comparisons else "Row"
        compared = [_COMPARISONS[name][0] for name in self.comparisons]
        if self:
            lines = [f"{noun}s {', '.join(map(str, self.rows))} have the same bits."]
        else:
            where = f"module {self.module!r}" if self.module else "the top level"
            origin = f"It begins in {where}" + (f", at {self.op}." if self.op else ".")
            origin = "Run one op at a time, no op differed." if self.module is None else origin
            lines = [f"{noun} {self.row} differs: {self.difference}. {origin}"]
            compared[-1] += ", which differed"
        lines += [f"Compared {each}." for each in compared]
        lines += [f"Did not compare {_COMPARISONS[n][0]}, since {why}." for n, why in self.skipped]
        return "\n".join([*lines, *(f"Likely cause: {each}" for each in self.causes)])


def check_invariance(model: Callable[..., Any], /, *inputs: Any, **kwargs: Any) -> Report:
    """Runs `model(*inputs, **kwargs)` on a batch and on its sequences alone, and compares the bits.

    The first axis of the first tensor is the batch, and every tensor whose first axis has that
    size is cut into rows. An `attention_mask`, `position_ids` that restart or `cu_seq_lens_q` mark
    out sequences in the rows, which then run unpadded. Outputs with no batch axis, such as a loss,
    are not compared. A `transformers` model with a cache also decodes each sequence's last tokens,
    and a module with weights to train also runs with gradients. The model runs on copies of the
    tensors, in or out of `pmpp.batch_invariant`.

    Returns:
        A report that is true if the bits agree. Printing it says what was compared, where an
        output first differed while its inputs did not, and the likely causes.
    """
    batch = Batch(model, inputs, kwargs)
    if batch.count < 2 and not batch.sequences:
        raise ValueError(
            f"pmpp.check_invariance: the inputs hold a batch of {batch.count}; the first tensor "
            "needs at least two rows along its first axis, or a padded or packed one"
        )
    unread = f"the {MASK} is not a row of ones and zeros for each row of the batch"
    report = Report((), skipped=(("padding", unread),) * batch.has_unread_mask)
    parts = batch.sequences or batch.whole_rows()
    first = "packing" if batch.is_packed else "padding" if batch.sequences else "batch"
    with torch.no_grad():
        together = outputs_of(batch.call())
        report = _compare(report, first, batch, parts, together)
        if not report.comparisons and batch.sequences and batch.count > 1:
            report = _compare(report, "batch", batch, batch.whole_rows(), together)
        if not report.comparisons:
            raise ValueError(f"pmpp.check_invariance: {report.skipped[-1][1]}")
        del together
        if report and comparisons.has_cache(batch):
            report = _compare(report, "decode", batch, parts)
        if report and comparisons.has_gradients(batch):
            report = _compare(report, "gradients", batch, parts)
    return report


def _compare(
    report: Report, name: str, batch: Batch, parts: list[Part], together: Outputs | None = None
) -> Report:
    """Adds one comparison. `together` is the batch's outputs, if all pairs share those."""
    taken = min(len(parts), MAX_ROWS)
    chosen = [index * (len(parts) - 1) // max(taken - 1, 1) for index in range(taken)]
    rows = tuple(index if name == "packing" else parts[index].row for index in chosen)
    rows, ran = report.rows or rows, (*report.comparisons, name)
    for done, index in enumerate(chosen):
        try:
            pair = _COMPARISONS[name][1](batch, parts[index])
            expected = outputs_of(pair.together()) if together is None else together
            found = difference(pair, outputs_of(pair.alone()), expected)
        except Exception as error:
            # The caller did not ask for a cache or gradients, so a model may well refuse those.
            if together is not None and not isinstance(error, Incomparable):
                raise
            why = str(error) if isinstance(error, Incomparable) else f"it raised {error!r}"
            return replace(report, skipped=(*report.skipped, (name, why)))
        if found:
            module, op = find_culprit(batch.root, pair.alone(), pair.together(), pair.part)
            causes = likely_causes(batch, name, parts[index], _repeats(pair, expected))
            rows, row = report.rows or rows[: done + 1], rows[done]
            return Report(rows, row, found, module, op, ran, report.skipped, tuple(causes))
    return replace(report, rows=rows, comparisons=ran)


def _repeats(pair: Pair, first: Outputs) -> bool:
    second = outputs_of(pair.together())
    return all(path in second and bits(x).equal(bits(second[path])) for path, x in first.items())
