"""All the tilings that can compute some work, as arrays, so that they are compared at once."""

import functools
from typing import Any

import numpy as np

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.gemm.sm90.swap_ab.tiling import PIECE, SLAB_DEPTH, STEP, Tiling
from pmpp.gemm.sm90.swap_ab.work import Work
from pmpp.gemm.split_k import most_splits
from pmpp.problems.matmul import RADIX

#: Deeper stages save barriers and copy instructions, and shallower ones start sooner.
STAGE_BYTES = 36 << 10
#: Blocks that share weights, and that share tokens. Four that share weights never gain 3%.
CLUSTERS = ((1, 1), (2, 1), (1, 2), (1, 4), (2, 2))
#: Each kind of block, with the most tokens that its registers hold.
BLOCKS = (
    Tiling(256),
    Tiling(256, consumers=2),
    Tiling(192, stack=2),
    Tiling(192, stack=2, consumers=2),
    Tiling(256, consumers=2, ping_pong=True),
    Tiling(192, stack=2, consumers=2, ping_pong=True),
    Tiling(128, folds=True),
    Tiling(128, consumers=2, folds=True),
)
#: Past this K, what turns at one piece hide of the epilogue is less than they add in loads.
MOST_LONE_DEPTH = 1024
#: With more waves than this, a smaller tile is never worth the fuller last wave.
FEW_WAVES = 3
#: Over more multiply-adds than these on each multiprocessor, blocks outside clusters drift too far
#: apart to share operands in L2. Those of groups do so sooner, since their tiles differ in size.
MOST_WORK_APART, MOST_GROUPED_WORK_APART = 1.2e9, 3e8


def blocks_for(work: Work) -> tuple[Tiling, ...]:
    """Those that can load the operands, and add up the chunks of K in their fixed order."""
    product = work.product

    def is_able(block: Tiling) -> bool:
        if block.stack < work.matrices or (block.pieces == 4 and work.is_loaded_by_pieces):
            return False
        if block.folds:
            return product.chunk < product.k <= RADIX * product.chunk
        if block.stack == 1 and block.ping_pong and product.k > MOST_LONE_DEPTH and not work.groups:
            return False
        if block.stack == 2 and block.consumers == 1 and not work.up:  # Two consumers do better.
            return False
        return product.k <= product.chunk or (work.takes_spans and not block.ping_pong)

    return tuple(filter(is_able, BLOCKS))


def tilings(work: Work, card: Card) -> Any:
    """A `Tiling` of arrays."""
    product = work.product
    every = _every(blocks_for(work), work.transposed, card.num_sms, _widths(work))
    columns, down = work.columns(every), ceil_div(product.m, every.tokens)
    across = ceil_div(product.n, columns)
    tiles: Any = down * across * (1 if work.groups else product.count)
    few = tiles <= FEW_WAVES * card.num_sms
    useful = (down >= every.down) & (across >= every.across)
    useful &= (tiles > card.num_sms) | (every.ping_pong == 0)
    if product.k < SLAB_DEPTH and not work.groups:  # TMA is slow over rows that it has to pad.
        useful &= (every.ping_pong == 0) | (every.blocks > 1)
    useful &= _stays_in_step(work, every, card) | (across == 1)
    if not work.groups:
        is_large = (every.piece == PIECE) & (every.tokens >= min(product.m, 192) // 2)
        useful &= few | is_large | (across == 1)
    table = np.asarray(every)[:, useful]
    found = Tiling(*table)._replace(swapped=np.full_like(table[0], work.is_swapped))
    if product.k % SLAB_DEPTH == 0:  # A box that takes several slabs cannot clip the last.
        deepest = min(product.k // SLAB_DEPTH, 4 if work.transposed else 8)
        fitting = np.clip(STAGE_BYTES // found.stage_bytes, 1, deepest)
        found = found._replace(slabs=1 << np.log2(fitting).astype(int))
    if work.takes_spans and (most := most_splits(product)) > 1:
        splits = np.clip(card.num_sms // tiles[useful], 1, most)
        both = np.concatenate([found, found._replace(splits=splits)], axis=1)
        is_new = (splits > 1) & (found.folds == 0)
        found = Tiling(*both[:, np.concatenate([splits > 0, is_new])])
    return found


def _stays_in_step(work: Work, tilings: Any, card: Card) -> Any:
    """Long grouped runs also lose by clusters of four, which leave num_sms out."""
    product = work.product
    share = product.m * product.n * product.k * work.matrices / card.num_sms
    if work.groups:
        has_one_tile = work.group_rows[0] <= tilings.tokens
        return (tilings.blocks == 2) | has_one_tile | (share < MOST_GROUPED_WORK_APART)
    is_short = share * product.count < MOST_WORK_APART
    return (tilings.blocks > 1) | (product.m <= tilings.tokens) | is_short


def _widths(work: Work) -> tuple[int, ...]:
    """Of tiles: none that a narrower one would match in number, or wider than a group needs."""
    m, widths = work.product.m, range(STEP, BLOCKS[0].tokens + 1, STEP)
    if work.groups:
        rows, spread = work.group_rows
        most = min(rows + 4 * spread, m)
        return tuple(each for each in widths if min(rows, 256) / 4 <= each < most + STEP)
    step = 2 * STEP if work.is_swapped else STEP  # Its lines of the result are then whole sectors.
    step = PIECE if work.has_transposed_tokens else step
    widths = range(step, widths.stop, step)
    return tuple(x for x in widths if x == step or ceil_div(m, x - step) > ceil_div(m, x))


@functools.lru_cache(maxsize=64)
def _shapes(blocks: tuple[Tiling, ...], transposed: bool, num_sms: int) -> np.ndarray:
    """Narrow pieces waste tensor cores, but spread few weights over more blocks."""

    def pieces(block: Tiling) -> range:
        least = STEP if block.consumers == 1 else PIECE // 2 + STEP
        return range(PIECE if transposed or block.ping_pong else least, PIECE + 1, STEP)

    return np.array(
        [
            block._replace(piece=piece, down=down, across=across)
            for block in blocks
            for down, across in CLUSTERS
            if down * across <= num_sms
            for piece in pieces(block)
        ]
    ).T


def _every(
    blocks: tuple[Tiling, ...], transposed: bool, num_sms: int, widths: tuple[int, ...]
) -> Any:
    shapes = _shapes(blocks, transposed, num_sms)
    tokens: Any = np.array(widths)
    shape, width = np.nonzero(np.greater_equal.outer(Tiling(*shapes).tokens, tokens))
    return Tiling(*shapes[:, shape])._replace(tokens=tokens[width])
