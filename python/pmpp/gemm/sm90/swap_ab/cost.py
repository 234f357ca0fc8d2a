"""A model of the kernel's time, by which a tiling is chosen. No tiling changes a result's bits.

`tools/cost_model` measures tilings and fits the constants.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div, round_up
from pmpp.gemm.family import overlapped
from pmpp.gemm.product import K_BLOCK
from pmpp.gemm.sm90.hardware import max_clusters
from pmpp.gemm.sm90.swap_ab.tiling import ATOM, STEP, Tiling
from pmpp.gemm.sm90.swap_ab.work import Work

#: L2 serves the same request from up to this many neighbouring CTAs as one.
MERGED_REQUESTS = 2


class Resources(NamedTuple):
    """An amount of each thing that takes time. To compare many tilings, they may be arrays.

    A row here is 128 bytes: one k_block of one row of an operand.
    """

    # For one k_block of one CTA.
    mma: Any  # columns of wgmma instructions, each over 64 rows
    smem_rows: Any  # rows that the tensor cores read from shared memory
    barriers: Any  # waits that no second consumer hides
    loaded_rows: Any  # rows that arrive in shared memory
    unaligned_rows: Any  # rows that TMA fetches from inside a sector
    l2_rows: Any  # rows that all CTAs together fetch from L2
    latencies: Any  # trips to memory: one over the k_blocks in flight
    # For one tile.
    epilogues: Any
    accumulators: Any  # those that the epilogue converts, three times if not on its short path
    stores: Any  # results that threads write to global memory, where TMA does not
    # For the whole product.
    launches: Any
    ctas: Any
    clustered: Any  # 1 if CTAs start in clusters
    dram_bytes: Any


#: Nanoseconds for one of each. They are fitted to rank tilings well, and not to predict times.
COSTS = Resources(
    mma=0.97,
    smem_rows=0.539,
    barriers=62.5,
    loaded_rows=0.907,
    unaligned_rows=5.53,
    l2_rows=0.00454,
    latencies=979.0,
    epilogues=394.0,
    accumulators=0.113,
    stores=0.0707,
    launches=1530.0,
    ctas=3.8,
    clustered=1560.0,
    dram_bytes=0.000165,
)


class Load(NamedTuple):
    """What a tiling asks of the card."""

    used: Resources
    #: The tiles of the busiest CTA, and the k_blocks in each.
    waves: Any
    k_blocks: Any
    #: Whether a tile's epilogue runs during the next tile's mainloop.
    overlaps_epilogue: Any


def nanoseconds(load: Load, costs: Resources = COSTS) -> Any:
    time = Resources(*(amount * cost for amount, cost in zip(load.used, costs, strict=True)))
    memory = time.loaded_rows, time.unaligned_rows, time.l2_rows, time.latencies
    mainloop = load.k_blocks * overlapped(8, time.mma, time.smem_rows + time.barriers, *memory)
    epilogue = time.epilogues + time.accumulators + time.stores
    hidden = mainloop + epilogue - overlapped(3, mainloop, epilogue)
    tile = mainloop + epilogue - load.overlaps_epilogue * hidden
    start = time.launches + time.ctas + time.clustered
    total = start + overlapped(3, (load.waves - 1) * tile + mainloop, time.dram_bytes) + epilogue
    # After a millisecond the power limit lowers the clock, the more so the more a tile fetches.
    rows_per_mma = load.used.l2_rows / load.used.ctas / load.used.mma
    return total * (1 + 0.15 * rows_per_mma * np.clip(total / 1e6 - 1, 0, 1))


def load_of(work: Work, tiling: Tiling, card: Card) -> Load:
    """`tiling` holds arrays."""
    product, height = work.product, tiling.tokens * tiling.cluster_m
    if product.groups:
        rows, deviation = work.group_rows
        count = weight_count = product.m / rows
        clusters_m, all_rows = _tiles_in_group(rows, deviation, height), product.m
        tokens = np.minimum(rows / clusters_m / tiling.cluster_m + STEP / 2, tiling.tokens)
    else:
        count, weight_count = product.batch_size, math.prod(product.b.stored(product.batch))
        clusters_m, all_rows = ceil_div(product.m, height), product.m * count
        tokens = tiling.tokens
    slice_k: Any = product.k
    if product.k > product.chunk or not product.batch_invariant:
        split = round_up(ceil_div(product.k, tiling.splits), K_BLOCK * tiling.k_blocks)
        slice_k = np.minimum(np.where(tiling.reduces_in_cta, product.k, product.chunk), split)
    slices, clusters_n = ceil_div(product.k, slice_k), work.clusters_n(tiling)
    tiles = np.ceil(clusters_m * count) * clusters_n * slices
    slots = max_clusters(tiling.cluster_size, card)
    waves, ctas = np.ceil(tiles / slots), np.minimum(tiles, slots) * tiling.cluster_size
    # The last slice may be short, which evens out over several waves.
    terms = np.where(waves > 1, product.k / slices, np.minimum(slice_k, product.k))

    # In a cluster, each CTA fetches its share of an operand and multicasts it.
    own_weights, own_tokens = tiling.weights / tiling.cluster_m, tiling.tokens / tiling.cluster_n
    shared, unshared, sharers = own_weights, own_tokens, clusters_m
    if work.rasters_along_n:
        shared, unshared, sharers = own_tokens, own_weights, clusters_n
    merged = np.where(tiling.cluster_size > 1, 1, np.minimum(sharers, MERGED_REQUESTS))
    weight_pitch = product.n if work.has_transposed_weights else product.k
    token_pitch = product.m if work.has_transposed_tokens else product.k

    by_tma = work.stores_by_tma(tiling, card) & (slices == 1)
    stages = tiling.stages(card, tiling.pipeline_offset(by_tma), np.minimum)
    accumulators = tiling.tile_atoms * ATOM * tokens
    operands = (all_rows + weight_count * work.weight_matrices * product.n) * product.k
    partials = float(all_rows * product.n) * slices * (slices > 1)
    used = Resources(
        mma=tiling.tile_atoms * tokens,
        smem_rows=tiling.tile_atoms * (ATOM + tokens),
        barriers=(tiling.consumers - tiling.ping_pong == 1) / tiling.k_blocks,
        loaded_rows=tiling.weights + tiling.tokens,
        unaligned_rows=own_weights * _unaligned(weight_pitch)
        + own_tokens * _unaligned(token_pitch),
        l2_rows=ctas * (shared / merged + unshared),
        latencies=1 / (tiling.k_blocks * (stages - 1)),
        epilogues=1,
        accumulators=accumulators * (3 if work.has_long_epilogue else 1),
        stores=np.where(by_tma, 0, accumulators / work.weight_matrices),
        launches=1 + (slices > 1),
        ctas=ctas,
        clustered=tiling.cluster_size > 1,
        dram_bytes=2.0 * operands + 8 * partials,  # Partials are written and read again, in fp32.
    )
    return Load(used, waves, np.ceil(terms / K_BLOCK), tiling.ping_pong)


def _unaligned(pitch: int) -> float:
    """A row counts in full if it starts inside a sector, and half if only inside a cache line."""
    return 1.0 if pitch % 16 else 0.5 if pitch % K_BLOCK else 0.0


def _tiles_in_group(rows: float, deviation: float, height: Any) -> Any:
    """The mean tiles along M, with a logistic curve for the chance that a group needs one more."""

    def exceeds(edge: Any) -> Any:
        return (1 + np.tanh((rows - edge) / deviation)) / 2

    whole = np.maximum(rows // height, 1)
    return whole + exceeds(whole * height) + exceeds((whole + 1) * height)
