"""What one launch of a reduction reads and writes, and where a reduction is cut into several."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div, collapse
from pmpp.problems.reduce import ReduceProblem

#: The most axes that a tensor may have. The kernels take one more, for the splits of a row.
MAX_RANK = 8
#: The most axes that one launch reduces, as in `csrc/kernels/reduce/reader.cuh`.
MAX_ROW_RANK = 6
#: An SM sums about this many elements in the time that another launch would take.
_MAX_CTA_ELEMENTS = 1 << 16
#: The rows that a CTA takes if they lie side by side, and the CTAs that a split aims at for an SM.
_CTA_ROWS, _CTAS_PER_SM = 64, 2
#: The least elements for each partial result: of a cut that the layout asks for, and of a split.
_MIN_CUT, _MIN_SPLIT = 16, 128


class Strided(NamedTuple):
    """An axis, and its strides. They are those of `Offsets` in `csrc/kernels/reduce/rows.cuh`."""

    size: int
    x: int
    out: int
    #: In the centres and totals that earlier launches have found for each whole row.
    centre: int = 0
    #: In `x`, for the first element of a whole row. It is 0 for an axis that is yet to be reduced.
    pivot: int = 0
    #: 1 for the axis that numbers the interleaved splits of a row.
    split: int = 0
    #: Counts the rows on the axis from which a thread takes several.
    number: int = 0

    def every(self, step: int) -> "Strided":
        return Strided(ceil_div(self.size, step), *(stride * step for stride in self[1:]))


@dataclass(frozen=True)
class Stage:
    dtype: torch.dtype
    out_dtype: torch.dtype
    misalignment: int
    #: The axes that are reduced, outermost first, and those that are kept, fastest first.
    axes: Sequence[Strided]
    rows: Sequence[Strided]
    #: A split takes every 2^log2_splits-th element of the innermost axis.
    log2_splits: int = 0


def ceil_log2(number: int) -> int:
    """The exponent of the least power of two that is at least `number`."""
    return max(number - 1, 0).bit_length()


def count(axes: Iterable[Strided]) -> int:
    return math.prod(axis.size for axis in axes)


def merged(axes: Sequence[Strided]) -> list[Strided]:
    """The fewest axes that visit the same elements, in the order of `x`'s memory."""
    found = collapse(*zip(*axes, strict=True)) if axes else ()
    return _by_address(Strided(size, *strides) for size, strides in found)


def _by_address(axes: Iterable[Strided]) -> list[Strided]:
    return sorted(axes, key=lambda axis: axis.x or math.inf)


def side_by_side(stage: Stage) -> int:
    """The number of rows that lie closer to each other than a row's elements do."""
    step = stage.axes[-1].x << stage.log2_splits
    return count(axis for axis in stage.rows if 0 < axis.x < step)


def whole(problem: ReduceProblem) -> Stage:
    rows: list[Strided] = []
    for size, (x, out) in problem.rows:
        rows.append(Strided(size, x, out, centre=count(rows), pivot=x))
    axes = _joined(Strided(size, *strides) for size, strides in problem.axes)
    return Stage(problem.dtype, problem.out_dtype, problem.misalignment, axes, _by_address(rows))


def _joined(axes: Iterable[Strided]) -> list[Strided]:
    """An axis of a power of two has no padding, so the tree is the same if it joins the last."""
    found: list[Strided] = []
    for axis in axes:
        joins = found and axis.size.bit_count() == 1 and found[-1].x == axis.size * axis.x
        found.append(axis._replace(size=found.pop().size * axis.size) if joins else axis)
    return found


def first_part(stage: Stage, card: Card) -> tuple[Stage, list[Strided]]:
    """What the next launch reduces, and the axes that it keeps for later ones, outermost first.

    Each of its results is a subtree of the whole sum, so no choice here changes a bit.
    """
    taken = _coalesced_axes(stage)
    axes, later, log2_splits = list(stage.axes[:taken]), list(stage.axes[taken:]), 0
    elements, ctas = count([*stage.axes, *stage.rows]), _CTAS_PER_SM * card.num_sms
    width = min(side_by_side(replace(stage, axes=axes, rows=[*stage.rows, *later])), _CTA_ROWS)
    if count(axes) * width > max(_MAX_CTA_ELEMENTS, elements // ctas):
        wanted = min(ctas * _CTA_ROWS, elements // _MIN_SPLIT)
        while len(axes) > 1 and count([*stage.rows, *later]) * axes[-1].size < 2 * wanted:
            later.insert(0, axes.pop())
        log2_splits = max(round(math.log2(wanted / count([*stage.rows, *later]))), 0)
    if log2_splits:
        later.insert(0, axes[-1]._replace(size=1 << log2_splits, split=1))
    return replace(stage, axes=axes, log2_splits=log2_splits), later


def _coalesced_axes(stage: Stage) -> int:
    """How many axes a launch can take, given that neighbouring threads follow the innermost."""
    axes, covered = stage.axes, 1
    for lead in _by_address([*axes, *stage.rows]):  # The axis on which a warp's elements end.
        if (covered := covered * lead.size) >= 32:
            break
    taken = next((index + 1 for index, axis in enumerate(axes) if axis is lead), len(axes))
    while taken < len(axes) and (axes[taken].x < lead.x or count(axes[:taken]) < _MIN_CUT):
        taken += 1
    return taken


def through_partials(first: Stage, later: Sequence[Strided]) -> tuple[Stage, Stage]:
    """The first part as it writes dense partial results in fp32, and the stage that reads them."""
    kept, dense = [*first.rows, *later], 1
    order = sorted(range(len(kept)), key=lambda index: kept[index].x or math.inf)
    if len(later) > 1 and count(kept) <= _MAX_CTA_ELEMENTS:
        order = sorted(order, reverse=True)  # Few scattered stores, and one launch for the rest.
    for index in order:
        kept[index] = kept[index]._replace(out=dense)
        dense *= kept[index].size
    rows = [row._replace(x=each.out) for row, each in zip(first.rows, kept, strict=False)]
    axes = _joined(Strided(each.size, each.out, 0) for each in kept[len(rows) :])
    rest = Stage(torch.float32, first.out_dtype, 0, axes, _by_address(rows))
    return replace(first, out_dtype=torch.float32, rows=merged(kept)), rest
