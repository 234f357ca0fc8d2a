"""All the tilings that can compute a product, as arrays, so that they are compared at once."""

import functools
from typing import Any

import numpy as np

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div, round_up
from pmpp.gemm.product import K_BLOCK, Product
from pmpp.gemm.sm90.swap_ab.tiling import ATOM, STEP, Tiling
from pmpp.gemm.sm90.swap_ab.work import Work
from pmpp.gemm.split_k import max_splits
from pmpp.problems.matmul import RADIX

#: The size to aim for. Larger stages save barriers and TMA instructions; smaller ones start sooner.
STAGE_BYTES = 36 << 10
#: By the k_blocks that fit in that size, those that a stage takes.
_POWERS_OF_TWO = np.array([1, 1, 2, 2, 4, 4, 4, 4, 8])
#: The CTAs of a cluster along M and N. Four along one side seldom gained.
CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
#: Each kind of CTA, with the most tokens that its registers hold.
CTAS = (
    Tiling(256),
    Tiling(256, consumers=2),
    Tiling(192, atoms=2),
    Tiling(192, atoms=2, consumers=2),
    Tiling(256, consumers=2, ping_pong=True),
    Tiling(192, atoms=2, consumers=2, ping_pong=True),
    Tiling(128, reduces_in_cta=True),
    Tiling(128, consumers=2, reduces_in_cta=True),
)
#: Past this K, ping-pong on tiles of one atom adds more in loads than it hides of the epilogue.
MAX_SMALL_PING_PONG_K = 1024
#: Over more multiply-adds on each SM than these, CTAs outside clusters drift too far apart to share
#: operands in L2. Those of a grouped product do so sooner, since their tiles differ in size.
MAX_UNCLUSTERED_WORK, MAX_UNCLUSTERED_GROUPED_WORK = 1.2e9, 3e8
#: A swapped tiling takes M in steps of 64, which fit fewer rows than this too badly.
MIN_SWAPPED_ROWS = 112


class Tilings(Tiling):
    """A `Tiling` of arrays, which keeps its derived arrays, since each NumPy call takes 1 µs."""

    tile_atoms = functools.cached_property(Tiling.tile_atoms.fget)  # type: ignore[attr-defined]
    weights = functools.cached_property(Tiling.weights.fget)  # type: ignore[attr-defined]
    cluster_size = functools.cached_property(Tiling.cluster_size.fget)  # type: ignore[attr-defined]
    stage_bytes = functools.cached_property(Tiling.stage_bytes.fget)  # type: ignore[attr-defined]


def orientations(product: Product, card: Card) -> list[Work]:
    """The product as it is, and with its operands swapped where that can be faster."""
    work, m = Work(product), product.m
    # Tokens must be contiguous along K, and a bias or a residual along the weights.
    has_addend = product.bias or product.residual
    can_swap = work.is_dense and not (has_addend or work.has_transposed_weights)
    # With M ≤ N, every wave of swapped tiles reads all of `a` again, so L2 has to keep it.
    is_cached = m > product.n or 2 * m * product.k <= card.l2_bytes // 2
    if can_swap and work.writes_vectors and m >= MIN_SWAPPED_ROWS and is_cached:
        return [work, Work(product, is_swapped=True)]
    return [work]


def can_serve(cta: Tiling, work: Work) -> bool:
    """Whether a kind of CTA can load the operands, and add up the chunks of K in their order."""
    product = work.product
    # Transposed weights that end inside an atom take a producer warp for each atom, of only four.
    has_warps = not (cta.tile_atoms == 4 and work.has_transposed_weights and product.n % ATOM)
    if cta.atoms < work.weight_matrices or not has_warps:
        return False
    if cta.atoms == 2 and (product.residual or product.joined):  # Only one atom has code for those.
        return False
    if cta.reduces_in_cta:
        return product.chunk < product.k <= RADIX * product.chunk and not work.is_extended
    if cta.atoms == 1 and cta.ping_pong and product.k > MAX_SMALL_PING_PONG_K:
        return product.groups > 0 and product.k <= product.chunk
    if cta.atoms == 2 and cta.consumers == 1 and not product.up:  # Two consumers do better.
        return False
    return product.k <= product.chunk or (work.can_split_k and not cta.ping_pong)


def tilings(work: Work, card: Card) -> np.ndarray:
    """A row for each field of `Tiling`, and a column for each tiling that is worth comparing."""
    product = work.product
    ctas = tuple(cta for cta in CTAS if can_serve(cta, work))
    # A TMA box of several k_blocks cannot clip the last one.
    k_blocks = 1 if product.k % K_BLOCK else min(product.k // K_BLOCK, 8)
    layout = work.has_transposed_weights, work.is_swapped
    table, every = _every(ctas, _token_counts(work), k_blocks, *layout, card.num_sms)
    tiles_m, tiles_n = ceil_div(product.m, every.tokens), work.tiles_n(every)
    tiles: Any = tiles_m * tiles_n * (1 if product.groups else product.batch_size)
    useful = (tiles_m >= every.cluster_m) & (tiles_n >= every.cluster_n)
    is_one_wave, is_one_column = tiles <= card.num_sms, tiles_n == 1
    useful &= ~is_one_wave | (every.ping_pong == 0)
    useful &= _shares_l2(work, every, card) | is_one_column
    if not product.groups:
        if product.k < K_BLOCK:  # TMA is slow over rows that it has to pad.
            useful &= (every.ping_pong == 0) | (every.cluster_size > 1)
        # A small tile pays only by spreading a single wave over more SMs.
        is_large = (every.atom_rows == ATOM) & (every.tokens >= min(product.m, 192) // 2)
        useful &= is_one_wave | is_large | is_one_column
    table = table.compress(useful, axis=1)
    if work.can_split_k and (most := max_splits(product)) > 1:
        splits = np.clip(card.num_sms // tiles[useful], 1, most)
        split = Tiling(*table)._replace(splits=splits)
        is_new = (splits > 1) & (split.reduces_in_cta == 0)
        table = np.concatenate([table, np.asarray(split)[:, is_new]], axis=1)
    return table


def _shares_l2(work: Work, tilings: Any, card: Card) -> Any:
    """Whether the CTAs that read the same weights stay close enough in time to find them in L2."""
    product = work.product
    per_sm = product.m * product.n * product.k * work.weight_matrices / card.num_sms
    if product.groups:  # A long run also loses by clusters of four, which leave SMs unused.
        has_one_tile = work.group_rows[0] <= tilings.tokens
        return (tilings.cluster_size == 2) | has_one_tile | (per_sm < MAX_UNCLUSTERED_GROUPED_WORK)
    is_short = per_sm * product.batch_size < MAX_UNCLUSTERED_WORK
    return (tilings.cluster_size > 1) | (product.m <= tilings.tokens) | is_short


def _token_counts(work: Work) -> tuple[int, ...]:
    """Leaves out a count if a smaller one needs no more tiles, or no group is likely to fill it."""
    m, counts = work.product.m, range(STEP, CTAS[0].tokens + 1, STEP)
    if work.product.groups:
        rows, deviation = work.group_rows
        most = min(rows + 4 * deviation, m)
        return tuple(each for each in counts if min(rows, 256) / 4 <= each < most + STEP)
    # A swapped tile's tokens lie along the rows of the result, where 16 make a whole sector.
    step = ATOM if work.has_transposed_tokens else 2 * STEP if work.is_swapped else STEP
    even = {round_up(ceil_div(m, ceil_div(m, x)), step) for x in range(step, counts.stop, step)}
    return tuple(sorted(even))


@functools.lru_cache(maxsize=256)
def _every(
    ctas: tuple[Tiling, ...],
    token_counts: tuple[int, ...],
    max_k_blocks: int,
    has_transposed_weights: bool,
    is_swapped: bool,
    num_sms: int,
) -> tuple[np.ndarray, Any]:
    """Each shape with each count of tokens that its registers hold, as a table and as `Tilings`."""
    shapes, tokens = _shapes(ctas, has_transposed_weights, num_sms), np.array(token_counts)
    shape, count = np.nonzero(np.greater_equal.outer(Tiling(*shapes).tokens, tokens))
    table = shapes.take(shape, axis=1)
    every: Any = Tiling(*table)
    every.tokens[:], every.swapped[:] = tokens[count], is_swapped
    most = min(max_k_blocks, 4) if has_transposed_weights else max_k_blocks
    fitting = np.minimum(STAGE_BYTES // every.stage_bytes, most)
    every.k_blocks[:] = _POWERS_OF_TWO[fitting]
    return table, Tilings(*table)


@functools.lru_cache(maxsize=64)
def _shapes(ctas: tuple[Tiling, ...], whole_atoms: bool, num_sms: int) -> np.ndarray:
    """Partly filled atoms waste tensor cores, but spread few weights over more CTAs."""

    def atom_rows(cta: Tiling, cluster_size: int) -> range:
        least = STEP if cta.consumers == 1 else ATOM // 2 + STEP
        is_whole = whole_atoms or cta.ping_pong or cluster_size > 2
        return range(ATOM if is_whole else least, ATOM + 1, STEP)

    return np.array(
        [
            cta._replace(atom_rows=rows, cluster_m=cluster_m, cluster_n=cluster_n)
            for cta in ctas
            for cluster_m, cluster_n in CLUSTERS
            if cluster_m * cluster_n <= num_sms
            for rows in atom_rows(cta, cluster_m * cluster_n)
        ]
    ).T.copy()
