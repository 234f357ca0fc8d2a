"""A model of the fitted kernel's time. `tools/cost_model` measures it and fits the constants."""

import math
from typing import Any, NamedTuple

import numpy as np

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div, round_up
from pmpp.gemm.sm90.swap_ab.tiling import PIECE, ROUND_TOKENS, SLAB_DEPTH, STEP, Tiling
from pmpp.gemm.sm90.swap_ab.work import Work


class Costs(NamedTuple):
    """Nanoseconds on an H100."""

    # For one slab of K. These limits overlap, so about the largest counts.
    mma: float = 1.17  # for each token and piece
    operands: float = 0.596  # for each row that the tensor cores read from shared memory
    chain: float = 43.7  # a lone consumer's instructions wait for each other
    stage: float = 82.6  # and so do its barriers, which a stage's slabs share
    port: float = 0.679  # for each row that enters a block
    straddling: float = 1.84  # for each that it fetches itself from an odd address
    l2: float = 0.0166  # for each row that the whole card fetches
    latency: float = 988.0  # over the slabs in flight
    # A busy card is at its power limit, so every row that it moves slows the clock.
    power: float = 0.0017
    # For each chunk that a block adds up itself.
    fold: float = 119.0
    # For a tile's epilogue, for each of its rounds, and then for each of its sums.
    epilogue: float = 533.0
    round: float = 25.4
    write: float = 0.0502
    handed: float = 0.0373  # in place of `write`, if TMA does it
    activation: float = 0.15
    scatter: float = 0.123  # partial sums are written one by one
    ragged: float = 0.00703  # a piece that ends inside a sector of the result
    swapped: float = 0.0116  # a swapped tile is written in short lines
    # For the launch.
    start: float = 1170.0
    block: float = 2.33
    consumer: float = 175.0
    first_stage: float = 0.786  # for each of its rows
    cluster: float = 151.0
    dram: float = 0.000319  # for each byte
    stored: float = 0.00022  # for each byte of the result, which L2 takes while tiles are summed
    reduce: float = 1920.0
    partial: float = 0.00374  # for each partial sum
    # Factors.
    idle: float = 0.848  # an idle block in the last wave lends its power to the others
    unhidden: float = 0.23  # of its own stores' time, a consumer takes this from the other's turn
    stacked: float = 1.15  # the epilogue of two pieces is longer than its rounds account for
    lone: float = 1.2  # a lone consumer is slower to read operands, free stages and write
    grouped: float = 1.27  # every tile of a group waits for DRAM
    short_reads: float = 0.0882  # DRAM is slower by this over the slabs in a stage
    fresh: float = 0.688  # of what L2 can keep of the call's `a`, this much is still there
    evicted_first: float = 0.947  # weights that L2 drops first leave it to the rest
    # L2 serves neighbours' equal requests for weights as one.
    merged: float = 2.73
    crossed: float = 1.25  # a cluster that shares both operands waits for more of its blocks
    # A row of tokens costs L2 this many of weights, and half as many if `a` has so few bytes.
    tokens: float = 0.602
    few_bytes: float = 506000.0
    # And this much more if blocks outside clusters drift apart, and L2 cannot keep `a` for them.
    drift: float = 0.343


COSTS = Costs()
#: What L2 keeps of an operand that all blocks read: each of its halves holds a copy.
KEPT_BYTES = 14e6


class Load(NamedTuple):
    """What tilings ask of the card, as arrays."""

    #: Tiles for each cluster, at most and on average, and the blocks that have any.
    waves: Any
    share: Any
    busy: Any
    #: Of a tile: slabs of K, folded chunks, and the pieces and tokens that are multiplied.
    depth: Any
    folds: Any
    pieces: Any
    tokens: Any
    #: Of one slab, the rows that a block receives, and those of each operand that it fetches.
    rows: Any
    fetched_weights: Any
    fetched_tokens: Any
    straddling: Any
    #: Clusters that read the same weights.
    down: Any
    #: Slabs in a stage, and in flight.
    slabs: Any
    in_flight: Any
    #: Of the epilogue, for each consumer.
    rounds: Any
    consumers: Any
    is_lone: Any
    is_stacked: Any
    is_in_pairs: Any
    may_drift: Any
    is_crossed: Any
    is_evicted_first: Any
    is_clustered: Any
    is_by_tma: Any
    is_ping_pong: Any
    is_ragged: Any
    is_swapped: Any
    is_grouped: Any
    is_activated: Any
    token_bytes: Any
    weight_bytes: Any
    input_bytes: Any
    result_bytes: Any
    partial_sums: Any


def load_of(work: Work, tiling: Tiling, card: Card) -> Load:
    product, slots = work.product, tiling.slots(card)
    height, weights = tiling.tokens * tiling.down, tiling.pieces * tiling.piece
    if work.groups:
        rows, spread = work.group_rows
        matrices, down = product.m / rows, _tiles_in_group(rows, spread, height)
        tokens = np.minimum(rows / down / tiling.down + STEP / 2, tiling.tokens)
        count, all_rows = matrices, product.m
    else:
        matrices, down = math.prod(product.b.stored(product.batch)), ceil_div(product.m, height)
        tokens, count, all_rows = tiling.tokens, product.count, product.m * product.count
    split = round_up(ceil_div(product.k, tiling.splits), SLAB_DEPTH * tiling.slabs)
    span: Any = np.minimum(np.where(tiling.folds, product.k, product.chunk), split)
    spans = ceil_div(product.k, span)
    tiles = np.ceil(down * count) * work.across(tiling) * spans
    waves = np.ceil(tiles / slots)
    # A last span may be short, which evens out over several waves.
    terms = np.where(waves > 1, product.k / spans, np.minimum(span, product.k))
    by_tma = work.writes_by_tma(tiling, card) & (spans == 1)
    pitch = product.n if work.transposed else product.k
    token_pitch = product.m if work.has_transposed_tokens else product.k
    own_weights, own_tokens = weights / tiling.down, tiling.tokens / tiling.across
    in_pairs = work.goes_in_pairs(tiling, card)
    load = Load(
        waves=waves,
        share=np.maximum(tiles / slots, 1),
        busy=np.minimum(tiles, slots) * tiling.blocks,
        depth=np.ceil(terms / SLAB_DEPTH),
        folds=tiling.folds * ceil_div(product.k, product.chunk),
        pieces=tiling.pieces,
        tokens=tokens,
        rows=weights + tiling.tokens,
        fetched_weights=own_weights,
        fetched_tokens=own_tokens,
        straddling=own_weights * _straddle(pitch) + own_tokens * _straddle(token_pitch),
        down=down,
        slabs=tiling.slabs,
        in_flight=tiling.slabs * (tiling.stages(card, tiling.ring_offset(by_tma), np.minimum) - 1),
        rounds=np.ceil(tokens / ROUND_TOKENS) * tiling.stack,
        is_lone=tiling.consumers - tiling.ping_pong == 1,
        consumers=tiling.consumers,
        is_stacked=tiling.stack > 1,
        is_in_pairs=in_pairs,
        may_drift=(tiling.blocks == 1) & np.logical_not(in_pairs | (work.groups > 0)),
        is_crossed=(tiling.down > 1) & (tiling.across > 1),
        is_evicted_first=work.evicts_first(tiling, card) & (down < 1.5),
        is_clustered=tiling.blocks > 1,
        is_by_tma=by_tma,
        is_ping_pong=tiling.ping_pong,
        is_ragged=(tiling.piece % 16 > 0) & (not work.is_swapped),
        is_swapped=work.is_swapped,
        is_grouped=work.groups > 0,
        is_activated=bool(product.activation or work.up) and not work.is_swiglu,
        token_bytes=2.0 * all_rows * product.k,
        weight_bytes=2.0 * matrices * work.matrices * product.n * product.k,
        input_bytes=2.0 * (matrices * product.n if work.is_swapped else all_rows) * product.k,
        result_bytes=2.0 * all_rows * product.n,
        partial_sums=float(all_rows * product.n) * spans * (spans > 1),
    )
    if not work.goes_across:
        return load
    # To L2, the operand that neighbours share is the weights.
    return load._replace(
        fetched_weights=load.fetched_tokens,
        fetched_tokens=load.fetched_weights,
        down=work.across(tiling),
        token_bytes=load.weight_bytes,
        weight_bytes=load.token_bytes,
    )


def time_of(load: Load, costs: Costs) -> Any:
    main = load.depth * _slab(load, costs) + costs.fold * load.folds
    per_sum = (
        np.where(load.is_by_tma, costs.handed, costs.write) + costs.activation * load.is_activated
    )
    per_sum = per_sum + costs.scatter * (load.partial_sums > 0) + costs.swapped * load.is_swapped
    per_sum = per_sum + costs.ragged * load.is_ragged
    sums = load.pieces * PIECE * load.tokens
    epilogue = costs.epilogue + costs.round * load.rounds + per_sum * sums
    epilogue = epilogue * np.where(load.is_stacked, costs.stacked, 1)
    epilogue = epilogue * np.where(load.consumers == 1, costs.lone, 1)
    weight_bytes = load.weight_bytes * np.where(load.is_evicted_first, costs.evicted_first, 1)
    read = load.token_bytes + weight_bytes * (1 + costs.short_reads / load.slabs)
    dram = costs.dram * (read - costs.fresh * np.minimum(load.input_bytes, KEPT_BYTES))
    stores = np.where(load.is_by_tma, 0, per_sum * sums)
    in_turns = _overlapped(3, main, epilogue) + costs.unhidden * stores
    tile = np.where(load.is_ping_pong, in_turns, main + epilogue)
    waves = load.share + costs.idle * (load.waves - load.share)
    return (
        costs.start
        + costs.block * load.busy
        + costs.consumer * load.consumers
        + costs.first_stage * load.rows * load.slabs
        + costs.cluster * load.is_clustered
        + _overlapped(3, (waves - 1) * tile + main, dram, costs.stored * load.result_bytes)
        + epilogue
        + costs.reduce * (load.partial_sums > 0)
        + costs.partial * load.partial_sums
    )


def _slab(load: Load, costs: Costs) -> Any:
    merged = np.where(load.is_clustered, 1, 1 + costs.merged * (1 - 1 / load.down))
    lone = np.where(load.is_lone, costs.lone, 1)
    token_cost = costs.tokens * load.token_bytes / (load.token_bytes + costs.few_bytes)
    missing = 1 - 1 / (1 + (load.token_bytes / KEPT_BYTES) ** 4)
    token_cost = token_cost * (1 + costs.drift * load.may_drift * missing)
    from_l2 = load.busy * (
        load.fetched_weights / np.where(load.is_in_pairs, load.down, merged)
        + token_cost * load.fetched_tokens
    )
    return costs.power * from_l2 + _overlapped(
        8,
        costs.mma * load.pieces * load.tokens,
        costs.operands * load.pieces * (PIECE + load.tokens) * lone,
        costs.chain + costs.stage / load.slabs,
        costs.port * load.rows * lone,
        costs.straddling * load.straddling,
        costs.l2 * from_l2 * np.where(load.is_crossed, costs.crossed, 1),
        costs.latency * np.where(load.is_grouped, costs.grouped, 1) / load.in_flight,
    )


def _straddle(pitch: int) -> float:
    """What a row costs TMA: most if it starts inside a sector, and half that inside a line."""
    return 1.0 if pitch % 16 else 0.5 if pitch % SLAB_DEPTH else 0.0


def _tiles_in_group(rows: float, spread: float, height: Any) -> Any:
    """On average, with a logistic curve for the chance that a group passes the nearest edges."""

    def passes(edge: Any) -> Any:
        return (1 + np.tanh((rows - edge) / spread)) / 2

    whole = np.maximum(rows // height, 1)
    return whole + passes(whole * height) + passes((whole + 1) * height)


def _overlapped(power: int, *times: Any) -> Any:
    """A little more than the longest, and more so the closer the others come."""
    return sum(time**power for time in times) ** (1 / power)
