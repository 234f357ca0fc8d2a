"""Plans the launches of a prefix sum. No choice here changes a bit of the result."""

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Buffer, Plan, Step
from pmpp.ops.reduce.launch import name_of, row_settings
from pmpp.ops.reduce.stage import Stage, ceil_log2, count, side_by_side

# These mirror `csrc/kernels/reduce/scan.cuh`.
_RUN, _LOG2_THREADS = 16, 8

#: With fewer CTAs for each SM, rows are cut into spans, which aim at the second number.
_LEAST_CTAS_PER_SM, _CTAS_PER_SM = 1, 8
#: A CTA scans this many tiles in the time that a launch for the spans' totals would take.
_MAX_UNCUT_TILES = 3
#: Up to this many tiles, each span searches the row for its origin, which saves a launch.
_MAX_SEARCHED_TILES = 128


def plan(stage: Stage, card: Card) -> Plan:
    (axis,), rows = stage.axes, count(stage.rows)
    stores_across, abreast = axis.out > 1, side_by_side(stage)
    kept = sorted(stage.rows, key=lambda each: each.out) if stores_across else stage.rows
    if stores_across:
        abreast = count(each for each in kept if each.out < axis.out)
    # A tile is 32 rows wide where they lie side by side, or less if that gives more SMs work.
    log2_rows = ceil_log2(min(abreast, 32, max(rows // card.num_sms, 16)))
    log2_runs = min(ceil_log2(ceil_div(axis.size, _RUN)), _LOG2_THREADS - log2_rows)
    groups = ceil_div(rows, 1 << (_LOG2_THREADS - log2_runs))
    tiles, spans = ceil_div(axis.size, _RUN << log2_runs), 1
    if groups < _LEAST_CTAS_PER_SM * card.num_sms and tiles > _MAX_UNCUT_TILES:
        # Each CTA adds up the totals of the spans before it, one for each of a row's threads.
        spans = min(ceil_div(_CTAS_PER_SM * card.num_sms, groups), 8 << log2_runs)
    log2_tiles = ceil_log2(ceil_div(tiles, spans))
    spans = ceil_div(tiles, 1 << log2_tiles)

    phases = ["results"] if spans == 1 else ["totals", "results"]
    has_origins = spans > 1 and tiles > _MAX_SEARCHED_TILES
    entries = rows * spans * (spans > 1)
    buffers = [Buffer("x"), Buffer("out"), Buffer("scratch"), Buffer("scratch", 8 * entries)]
    settings = {
        "blocks": groups * spans,
        **row_settings(kept),
        "length": axis.size,
        "x_stride": axis.x,
        "out_stride": axis.out,
        "out_dtype": stage.out_dtype,
        "log2_runs": log2_runs,
        "log2_tiles": log2_tiles,
        "spans": spans,
        "loads_across": bool(kept) and 0 < kept[0].x < axis.x,
        "stores_across": stores_across,
    }
    steps = [
        Step(
            f"reduce_scan_{name_of(stage.dtype)}",
            buffers,
            {**settings, "phase": phase, "has_origins": has_origins and phase != "origins"},
        )
        for phase in ["origins"] * has_origins + phases
    ]
    return Plan(steps, scratch=16 * entries)
