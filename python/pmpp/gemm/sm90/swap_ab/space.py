"""All the tilings that can compute a product, as arrays, so that they are compared at once."""

import functools
from typing import Any

import numpy as np

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.gemm.product import K_BLOCK, Product
from pmpp.gemm.sm90.swap_ab.tiling import ATOM, STEP, Tiling
from pmpp.gemm.sm90.swap_ab.work import Work
from pmpp.gemm.split_k import max_splits
from pmpp.problems.matmul import RADIX

#: The size to aim for. Larger stages save barriers and TMA instructions; smaller ones start sooner.
STAGE_BYTES = 36 << 10
#: The CTAs of a cluster along M and N. Four along M never gained 3%.
CLUSTERS = ((1, 1), (2, 1), (1, 2), (1, 4), (2, 2))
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
#: With more waves than this, a smaller tile is never worth its fuller last wave.
FEW_WAVES = 3
#: Over more multiply-adds on each SM than these, CTAs outside clusters drift too far apart to share
#: operands in L2. Those of a grouped product do so sooner, since their tiles differ in size.
MAX_UNCLUSTERED_WORK, MAX_UNCLUSTERED_GROUPED_WORK = 1.2e9, 3e8
#: A swapped tiling takes M in steps of 64, which fit fewer rows than this too badly.
MIN_SWAPPED_ROWS = 112


def orientations(product: Product, card: Card) -> list[Work]:
    """The product as it is, and with its operands swapped where that can be faster."""
    work, m = Work(product), product.m
    # Tokens must be contiguous along K, and a bias must run along the weights.
    can_swap = work.is_dense and not (product.bias or work.has_transposed_weights)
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
    if cta.reduces_in_cta:
        return product.chunk < product.k <= RADIX * product.chunk
    if cta.atoms == 1 and cta.ping_pong and product.k > MAX_SMALL_PING_PONG_K:
        return product.groups > 0 and product.k <= product.chunk
    if cta.atoms == 2 and cta.consumers == 1 and not product.up:  # Two consumers do better.
        return False
    return product.k <= product.chunk or (work.can_split_k and not cta.ping_pong)


def tilings(work: Work, card: Card) -> Any:
    """A `Tiling` of arrays."""
    product = work.product
    every = _every(work, card)
    tiles_m, tiles_n = ceil_div(product.m, every.tokens), ceil_div(product.n, work.columns(every))
    tiles: Any = tiles_m * tiles_n * (1 if product.groups else product.batch_size)
    useful = (tiles_m >= every.cluster_m) & (tiles_n >= every.cluster_n)
    useful &= (tiles > card.num_sms) | (every.ping_pong == 0)
    useful &= _shares_l2(work, every, card) | (tiles_n == 1)
    if not product.groups:
        if product.k < K_BLOCK:  # TMA is slow over rows that it has to pad.
            useful &= (every.ping_pong == 0) | (every.cluster_size > 1)
        is_large = (every.atom_rows == ATOM) & (every.tokens >= min(product.m, 192) // 2)
        useful &= (tiles <= FEW_WAVES * card.num_sms) | is_large | (tiles_n == 1)
    table = np.asarray(every)[:, useful]
    found = Tiling(*table)._replace(swapped=np.full_like(table[0], work.is_swapped))
    if product.k % K_BLOCK == 0:  # A TMA box of several k_blocks cannot clip the last one.
        most = min(product.k // K_BLOCK, 4 if work.has_transposed_weights else 8)
        fitting = np.clip(STAGE_BYTES // found.stage_bytes, 1, most)
        found = found._replace(k_blocks=1 << np.log2(fitting).astype(int))
    if work.can_split_k and (most := max_splits(product)) > 1:
        splits = np.clip(card.num_sms // tiles[useful], 1, most)
        split = np.asarray(found._replace(splits=splits))
        is_new = (splits > 1) & (found.reduces_in_cta == 0)
        found = Tiling(*np.concatenate([found, split[:, is_new]], axis=1))
    return found


def _shares_l2(work: Work, tilings: Any, card: Card) -> Any:
    """Whether the CTAs that read the same weights stay close enough in time to find them in L2."""
    product = work.product
    per_sm = product.m * product.n * product.k * work.weight_matrices / card.num_sms
    if product.groups:  # A long run also loses by clusters of four, which leave SMs unused.
        has_one_tile = work.group_rows[0] <= tilings.tokens
        return (tilings.cluster_size == 2) | has_one_tile | (per_sm < MAX_UNCLUSTERED_GROUPED_WORK)
    is_short = per_sm * product.batch_size < MAX_UNCLUSTERED_WORK
    return (tilings.cluster_size > 1) | (product.m <= tilings.tokens) | is_short


def _every(work: Work, card: Card) -> Any:
    """Each shape of CTA and cluster, with each count of tokens that its registers hold."""
    ctas = tuple(cta for cta in CTAS if can_serve(cta, work))
    shapes = _shapes(ctas, work.has_transposed_weights, card.num_sms)
    tokens: Any = np.array(_token_counts(work))
    shape, count = np.nonzero(np.greater_equal.outer(Tiling(*shapes).tokens, tokens))
    return Tiling(*shapes[:, shape])._replace(tokens=tokens[count])


def _token_counts(work: Work) -> list[int]:
    """Leaves out a count if a smaller one needs no more tiles, or no group is likely to fill it."""
    m, counts = work.product.m, range(STEP, CTAS[0].tokens + 1, STEP)
    if work.product.groups:
        rows, deviation = work.group_rows
        most = min(rows + 4 * deviation, m)
        return [each for each in counts if min(rows, 256) / 4 <= each < most + STEP]
    # A swapped tile's tokens lie along the rows of the result, where 16 make a whole sector.
    step = ATOM if work.has_transposed_tokens else 2 * STEP if work.is_swapped else STEP
    counts = range(step, counts.stop, step)
    return [x for x in counts if x == step or ceil_div(m, x - step) > ceil_div(m, x)]


@functools.lru_cache(maxsize=64)
def _shapes(ctas: tuple[Tiling, ...], whole_atoms: bool, num_sms: int) -> np.ndarray:
    """Partly filled atoms waste tensor cores, but spread few weights over more CTAs."""

    def atom_rows(cta: Tiling) -> range:
        least = STEP if cta.consumers == 1 else ATOM // 2 + STEP
        return range(ATOM if whole_atoms or cta.ping_pong else least, ATOM + 1, STEP)

    return np.array(
        [
            cta._replace(atom_rows=rows, cluster_m=cluster_m, cluster_n=cluster_n)
            for cta in ctas
            for cluster_m, cluster_n in CLUSTERS
            if cluster_m * cluster_n <= num_sms
            for rows in atom_rows(cta)
        ]
    ).T
