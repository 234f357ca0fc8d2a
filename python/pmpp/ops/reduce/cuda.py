"""Plans a reduction's passes over its input, each as one launch or a chain of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import VECTOR_BYTES, ceil_div, round_up
from pmpp.core.plan import Buffer, Plan, Settings, Step
from pmpp.ops.reduce import launch, scan
from pmpp.ops.reduce.stage import (
    MAX_RANK,
    MAX_ROW_RANK,
    Stage,
    count,
    first_part,
    merged,
    through_partials,
    whole,
)
from pmpp.problems.reduce import (
    ELEMENTWISE,
    KINDS,
    MAX_FIXED_POINT_MEAN,
    MAX_FIXED_POINT_SOFTMAX,
    Kind,
    ReduceProblem,
)

_X, _OUT = Buffer("x"), Buffer("out")
#: With fewer leaves for each thread, a softmax in chunks does not repay its two further launches.
_MIN_CHUNKED_LEAVES = 4


def plan(problem: ReduceProblem, card: Card) -> Plan:
    stage, kind, length = whole(problem), KINDS[problem.kind], problem.length
    if len(stage.axes) > MAX_ROW_RANK or len(stage.axes) + len(stage.rows) > MAX_RANK:
        raise Unsupported(
            f"x has {len(stage.axes)} reduced and {len(stage.rows)} kept axes that do not merge; "
            f"the limits are {MAX_ROW_RANK} reduced and {MAX_RANK} in all"
        )
    if problem.kind == "cumsum":
        return scan.plan(stage, card)
    final = {
        "divisor": length if kind.averages else 1,
        "subtracts_correction": kind.centre == "mean",
    }
    if problem.kind == "mean" and length <= MAX_FIXED_POINT_MEAN:
        kind, axes = kind._replace(term="mean"), merged(stage.axes) or stage.axes
        stage = replace(stage, axes=axes[::-1])
    elif problem.kind in ELEMENTWISE and length <= MAX_FIXED_POINT_SOFTMAX:
        return _in_chunks(launch.step(stage, kind, (_X, _OUT, _X, _X), card, final), card)
    elif problem.kind in ELEMENTWISE or first_part(stage, card)[1]:
        return _Passes(stage, card).plan(kind, final)
    return Plan([launch.step(stage, kind, (_X, _OUT, _X, _X), card, final)])


def _in_chunks(softmax: Step, card: Card) -> Plan:
    """Spreads the leaves of a few long rows over the SMs, with one launch for each pass."""
    settings: Mapping[str, Any] = softmax.settings
    leaves = ceil_div(settings["leaves"], max(card.num_sms // settings["blocks"], 1))
    chunks = ceil_div(settings["leaves"], leaves)
    if chunks == 1 or settings["leaves"] < _MIN_CHUNKED_LEAVES:
        return Plan([softmax])
    entries = chunks * settings["blocks"] * (settings["threads"] >> settings["log2_lanes"])
    entries *= launch.MAX_THREAD_ROWS
    buffers = _X, _OUT, Buffer("scratch", 8 * entries), Buffer("scratch")
    steps = [
        Step(
            softmax.kernel, buffers, {**settings, "leaves": leaves, "chunks": chunks, "pass": each}
        )
        for each in ("maxima", "totals", "results")
    ]
    return Plan(steps, scratch=12 * entries)


class _Passes:
    """Scratch holds a centre and a total for each row, and then the partial results of a pass."""

    def __init__(self, stage: Stage, card: Card) -> None:
        self.stage, self.card = stage, card
        self.steps: list[Step] = []
        self.row_bytes = self.scratch = round_up(4 * count(stage.rows), VECTOR_BYTES)
        self.centres, self.totals = Buffer("scratch"), Buffer("scratch", self.row_bytes)

    def plan(self, kind: Kind, final: Settings) -> Plan:
        if kind.centre == "mean":
            self._add(Kind("none", "shifted", "none"), self.centres, {"divisor": final["divisor"]})
        if kind.centre == "max":
            self._add(Kind("max", "max", "none"), self.centres, {})
        if kind.centre != "none":
            kind = kind._replace(centre="given")
        if "softmax" in kind.finish:
            self._add(kind._replace(finish="none"), self.totals, {})
            first, later = first_part(self.stage, self.card)
            self._launch(replace(first, rows=merged([*first.rows, *later])), kind, _X, _OUT, {})
        else:
            self._add(kind, _OUT, final)
        return Plan(self.steps, self.scratch)

    def _add(self, kind: Kind, out: Buffer, final: Settings) -> None:
        stage, source, used = self.stage, _X, 2 * self.row_bytes
        stage = replace(stage, axes=[axis._replace(out=0) for axis in stage.axes])
        if out != _OUT:
            rows = [axis._replace(out=axis.centre) for axis in stage.rows]
            stage = replace(stage, rows=rows, out_dtype=torch.float32)
        while (parts := first_part(stage, self.card))[1]:
            first, stage = through_partials(*parts)
            partials = Buffer("scratch", used)
            self._launch(first, kind._replace(finish="none"), source, partials, {})
            source, used = partials, used + round_up(4 * count(first.rows), VECTOR_BYTES)
            kind = kind if kind.term == "max" else kind._replace(term="value")
        self._launch(stage, kind, source, out, final)
        self.scratch = max(self.scratch, used)

    def _launch(self, stage: Stage, kind: Kind, x: Buffer, out: Buffer, more: Settings) -> None:
        buffers = x, out, self.centres, self.totals
        self.steps.append(launch.step(stage, kind, buffers, self.card, more))
