"""Plans the reductions' launches. No choice here changes a bit of the result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import VECTOR_BYTES, ceil_div
from pmpp.core.plan import Buffer, Plan, Settings, Step
from pmpp.problems.reduce import ELEMENTWISE, KINDS, MOST_WEIGHTS, Kind, ReduceProblem

#: The most axes that may be kept. The kernels take one more, for the parts of a row.
MAX_RANK = 6

# These mirror `csrc/kernels/reduce`, as powers of two.
_MAX_THREAD_BITS, _MAX_LEAF_BITS, _WARP_BITS = 10, 24, 5
_VECTOR_LOAD_BITS, _SCALAR_LOAD_BITS = 2, 3
_SPAN = 256

#: The smallest block: smaller ones spread few rows over more multiprocessors, but start slower.
_MIN_THREADS = 128
#: Leaves to a thread, as a power of two, when the card is full anyway. More spare exchanges
#: among threads; fewer leave a row in L1 for its next pass.
_LEAF_BITS = {"one pass": 2, "more": 0}
#: Elements to a block beyond which further launches pay, if they fill the card.
_LONG_BLOCK = 1 << 18
#: Threads to a multiprocessor at which the card counts as full.
_FULL = 1024


class _Rows(NamedTuple):
    """An axis that is kept, and its strides."""

    size: int
    x: int
    out: int
    centre: int = 0
    part: int = 0


def plan(problem: ReduceProblem, card: Card) -> Plan:
    if len(problem.rows) > MAX_RANK:
        raise Unsupported(f"x keeps {len(problem.rows)} axes that do not merge, over {MAX_RANK}")
    rows = [_Rows(size, *strides) for size, strides in problem.rows]
    if problem.kind == "cumsum":
        return Plan([_scan(problem, rows, card)])
    if part_bits := _part_bits(problem, rows, card):
        return _in_parts(problem, part_bits, card)
    kind, x = KINDS[problem.kind], Buffer("x")
    if problem.kind in ELEMENTWISE and problem.length <= MOST_WEIGHTS:
        kind = kind._replace(term="weight")
    return Plan([_fold(problem, rows, kind, (x, Buffer("out"), x), card, _ends(problem, kind))])


def _bits(count: int) -> int:
    """The least power of two that is at least `count`."""
    bits = 0
    while count > 1 << bits:
        bits += 1
    return bits


def _count(rows: Sequence[_Rows]) -> int:
    return math.prod(axis.size for axis in rows)


def _across_bits(rows: Sequence[_Rows], step: int) -> int:
    """Neighbouring threads take neighbouring rows if those are closer than a row's elements."""
    return min(_bits(rows[0].size), _WARP_BITS) if rows and 0 < rows[0].x < step else 0


def _part_bits(problem: ReduceProblem, rows: Sequence[_Rows], card: Card) -> int:
    """Few long rows are cut into interleaved parts, which are subtrees of the whole sum."""
    across = 1 << _across_bits(rows, problem.x_step)
    if problem.kind in ELEMENTWISE or problem.length * across <= _LONG_BLOCK:
        return 0
    if _count(rows) >= across * card.num_sms:
        return 0
    # About one block of 32 parts to a multiprocessor, twice over.
    wanted = _bits(ceil_div(2 * 32 * card.num_sms, _count(rows)))
    return min(max(wanted, _WARP_BITS * (across == 1)), _bits(problem.length) - 7)


def _ends(problem: ReduceProblem, kind: Kind) -> Settings:
    """The settings of the launch that gives a row's result."""
    return {
        "divisor": problem.length if kind.averages else 1,
        "corrects": kind.centre == "mean",
        "tames_centre": kind.finish == "log",
    }


def _in_parts(problem: ReduceProblem, part_bits: int, card: Card) -> Plan:
    """Two launches for each pass: one folds the parts, the other their results."""
    parts, count = 1 << part_bits, 1
    cut, joined = [_Rows(parts, problem.x_step, 1, part=1)], []
    for size, (x, out) in problem.rows:
        cut.append(_Rows(size, x, count * parts, centre=count))
        joined.append(_Rows(size, count * parts, out, centre=count))
        count = count * size
    cut.sort(key=lambda axis: axis.x)
    sums, centres = Buffer("scratch"), Buffer("scratch", 4 * count * parts)
    first = replace(problem, out_dtype=torch.float32, x_step=problem.x_step * parts)
    second = replace(problem, dtype=torch.float32, length=parts, x_step=1, misalignment=0)

    def one_pass(kind: Kind, out: Buffer, ends: Settings) -> list[Step]:
        is_last = out != centres
        begins = {"part_bits": part_bits, "tames_centre": ends.get("tames_centre", False)}
        return [
            _fold(
                first, cut, kind._replace(finish="none"), (Buffer("x"), sums, centres), card, begins
            ),
            _fold(
                second if is_last else replace(second, out_dtype=torch.float32),
                joined if is_last else [axis._replace(out=axis.centre) for axis in joined],
                kind._replace(term="max" if kind.term == "max" else "value"),
                (sums, out, centres),
                card,
                ends,
            ),
        ]

    kind, steps = KINDS[problem.kind], []
    ends = _ends(problem, kind)
    if kind.centre != "none":
        term, divisor = ("max", 1) if kind.centre == "max" else ("value", problem.length)
        steps = one_pass(Kind("none", term, "none"), centres, {"divisor": divisor})
        kind = kind._replace(centre="given")
    return Plan([*steps, *one_pass(kind, Buffer("out"), ends)], scratch=4 * count * (parts + 1))


def _fold(
    problem: ReduceProblem,
    rows: Sequence[_Rows],
    kind: Kind,
    buffers: Sequence[Buffer],
    card: Card,
    more: Settings,
) -> Step:
    width = VECTOR_BYTES // problem.dtype.itemsize
    length = ceil_div(problem.length, math.prod(axis.size for axis in rows if axis.part))
    is_vector = problem.x_step == 1 and length >= 4 * width
    if is_vector:
        is_aligned = problem.misalignment == 0 and all(axis.x % width == 0 for axis in rows)
        loads = ceil_div(length if is_aligned else length + width - 1, width)
    else:
        loads = length
    # The tree has this many levels above a thread's leaf. Threads take the top ones.
    levels = max(_bits(loads) - (_VECTOR_LOAD_BITS if is_vector else _SCALAR_LOAD_BITS), 0)
    across_bits = _across_bits(rows, problem.x_step)
    leaf_bits = _LEAF_BITS["more" if kind.centre in ("mean", "max") else "one pass"]
    to_fill = _bits(ceil_div(_FULL * card.num_sms, _count(rows)))
    to_coalesce = 0 if across_bits else 3
    wanted = max(levels - leaf_bits, to_fill, to_coalesce)
    lane_bits = min(wanted, levels, _MAX_THREAD_BITS - across_bits)
    if levels - lane_bits > _MAX_LEAF_BITS:
        raise Unsupported(f"a row of {problem.length} elements is too long")
    threads = max(1 << (lane_bits + across_bits), _MIN_THREADS)
    settings = {
        **_layout(problem, rows, threads, threads >> lane_bits),
        "lane_bits": lane_bits,
        "across_bits": across_bits,
        "leaf_bits": levels - lane_bits,
        "centre": kind.centre,
        "term": kind.term,
        "finish": kind.finish,
        **{"part_bits": 0, "divisor": 1, "corrects": False, "tames_centre": False, **more},
    }
    access = "vector" if is_vector else "single"
    return Step(f"reduce_fold_{access}_{_name(problem.dtype)}", buffers, settings)


def _scan(problem: ReduceProblem, rows: Sequence[_Rows], card: Card) -> Step:
    to_fill = _bits(ceil_div(_FULL // 32 * card.num_sms, _count(rows)))
    spans = _bits(ceil_div(problem.length, _SPAN))
    warp_bits = min(to_fill, spans, _MAX_THREAD_BITS - _WARP_BITS)
    threads = max(32 << warp_bits, 2 * _MIN_THREADS)
    settings = {**_layout(problem, rows, threads, threads // 32 >> warp_bits)}
    buffers = (Buffer("x"), Buffer("out"))
    return Step(
        f"reduce_scan_{_name(problem.dtype)}", buffers, {**settings, "warp_bits": warp_bits}
    )


def _layout(
    problem: ReduceProblem, rows: Sequence[_Rows], threads: int, rows_per_block: int
) -> Settings:
    sizes, x, out, centre, part = zip(*(rows or [_Rows(1, 0, 0)]), strict=True)
    return {
        "blocks": ceil_div(_count(rows), rows_per_block),
        "threads": threads,
        "sizes": sizes,
        "x_strides": x,
        "out_strides": out,
        "centre_strides": centre,
        "part_strides": part,
        "length": problem.length,
        "x_step": problem.x_step,
        "out_step": problem.out_step,
        "out_dtype": problem.out_dtype,
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
