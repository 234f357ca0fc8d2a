"""Every dispatch rule: which family of CUDA kernels runs a product, and why.

A product goes to the first family in `RULES` whose rule accepts it. All families give it the same
bits, so a rule is only about what a kernel can do and where it is fastest.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Plan, Step
from pmpp.gemm.family import Family
from pmpp.gemm.grouped import product_of
from pmpp.gemm.packing import Scratch, needs_packing
from pmpp.gemm.product import K_BLOCK, MAX_EXTENT, Product, products
from pmpp.gemm.sm80 import gemv_fp32, grouped, multistage, small_k, small_mn
from pmpp.gemm.sm90 import general, skinny_fp32, swap_ab
from pmpp.gemm.split_k import epilogue_only, max_splits
from pmpp.problems.grouped import GroupedProblem
from pmpp.problems.matmul import MatmulProblem


def _has_small_result(product: Product, card: Card) -> bool:
    """Dots, long thin sums and batches of tiny matrices, which would leave a large tile empty."""
    side = max(product.m, product.n)
    if side > 32 or product.stores_aux or product.tf32:
        return False
    # A warp sums a chunk of K alone, so it takes short chunks, or enough of them to fill the card.
    is_busy = product.batch_size * ceil_div(product.k, product.chunk) >= card.num_sms
    if side <= 4:
        return is_busy or min(product.k, product.chunk) * side <= 8 * K_BLOCK
    # Each 8×8 tile reads its operands again, so several pay only where they save packing.
    gains = side <= 8 or needs_packing(product, card)
    return gains and product.k > 32 and (is_busy or product.k <= 2 * K_BLOCK)


def _has_small_k(product: Product, card: Card) -> bool:
    """With K up to 32 there is nothing to pipeline. Only large aligned tiles gain from TMA."""
    if product.k > small_k.MAX_K or product.stores_aux:
        return False
    return min(product.m, product.n) <= 32 or needs_packing(product, card)


def _is_small_fp32(product: Product, card: Card) -> bool:
    """fp32 with so little work that a launch to split an operand into bf16x3 would not pay."""
    if product.format != "bf16x3":
        return False
    tall = product.tall()
    if tall.n > 8:  # Every tile splits its operands again, so this is only for the least work.
        in_chunk = ceil_div(min(product.k, product.chunk), K_BLOCK)
        limit = min(8, 3 * in_chunk) + in_chunk
    else:  # It reads a transposed operand more slowly.
        limit = 32 if tall.n > 4 else 96 if gemv_fp32.reads_across_k(tall) else 256
    return tall.tiles((16, 8)) * ceil_div(product.k, K_BLOCK) <= limit * card.num_sms


def _is_skinny_fp32(product: Product, card: Card) -> bool:
    """fp32 with one short side, where splitting the large operand would cost more than the rest."""
    if card.arch != 90 or product.format != "bf16x3":
        return False
    tall, k = product.tall(), product.k
    if min(tall.m, k) < 64 or max(tall.m, k) >= MAX_EXTENT // 2:
        return False
    rows = tall.m * math.prod(tall.a.stored(tall.batch))
    columns = tall.n * math.prod(tall.b.stored(tall.batch))
    # Large tiles would leave much of the card idle here, which is worth copying an operand.
    is_small = rows <= 2048 and tall.n > 8
    if is_small and k > product.chunk and rows * columns <= 1 << 17:
        return True
    # Each tile splits the large operand again, so the short side must be much the shorter.
    if tall.n > 192 or rows < 4 * columns or not (is_small or skinny_fp32.reads_in_place(tall)):
        return False
    if tall.n > 8:
        return rows * k >= 1 << 19
    ctas = tall.tiles((32, 8)) * max(ceil_div(k, product.chunk), max_splits(product))
    return rows * k >= 1 << 21 and 2 * ctas >= card.num_sms


def _is_thin_fp32(product: Product, card: Card) -> bool:
    """fp32 with up to 16 rows or columns, at any size and strides, is still read only once."""
    return product.format == "bf16x3" and min(product.m, product.n) <= 16


def _suits_swap_ab(product: Product, card: Card) -> bool:
    """It writes a result that is not whole 16-bit vectors element by element, so only few rows."""
    writes_vectors = product.out.itemsize == 2 and product.out.has_whole_vectors(product.n)
    return (writes_vectors or product.m <= 128) and swap_ab.supports(product, card)


def _is_aligned_16_bit(product: Product, card: Card) -> bool:
    """fp16 and bf16 that TMA reads in place, unless the epilogue would take most of the time.

    This kernel does not overlap a consumer's epilogue with its own next tile.
    """
    if product.residual:  # sm90_general loads it during the mainloop, which pays for many rows.
        is_slow = product.batch_size * product.m > 256
    else:
        has_many_tiles = product.batch_size * product.m * product.n > 128 * 192 * card.num_sms
        is_short = product.m >= 256 and product.k <= 4096
        is_slow = bool(product.activation) and has_many_tiles and is_short
    return not is_slow and _suits_swap_ab(product, card)


RULES: tuple[tuple[Family[Any], Callable[[Product, Card], bool]], ...] = (
    (small_mn.FAMILY, _has_small_result),
    (small_k.FAMILY, _has_small_k),
    (gemv_fp32.FAMILY, _is_small_fp32),
    (skinny_fp32.FAMILY, _is_skinny_fp32),
    (gemv_fp32.FAMILY, _is_thin_fp32),
    (swap_ab.FAMILY, _is_aligned_16_bit),
    # These two take anything, and first pack an operand that they cannot read.
    (general.FAMILY, lambda product, card: card.arch == 90),
    (multistage.FAMILY, lambda product, card: True),
)


def family_for(product: Product, card: Card, tiling: object = None) -> Family[Any]:
    """The family that the rules give `product` to, or else the one that `tiling` belongs to."""
    if tiling is not None:
        return next(family for family, _ in RULES if family.tiling is type(tiling))
    return next(family for family, accepts in RULES if accepts(product, card))


def _in_turn(parts: Iterable[Product], card: Card, tiling: object = None) -> Plan:
    steps: list[Step] = []
    scratch_bytes = 0
    for product in parts:
        scratch = Scratch()  # Each is done before the next begins, so they use the same memory.
        if product.k == 0:
            steps.append(epilogue_only(product))
        else:
            steps += family_for(product, card, tiling).plan(product, card, scratch, tiling)
        scratch_bytes = max(scratch_bytes, scratch.bytes)
    return Plan(steps, scratch_bytes)


def plan(
    problem: MatmulProblem, card: Card, tiling: object = None, *, stores_aux: bool = False
) -> Plan:
    """The launches for a matmul, with `tiling` in place of the planner's own choice if given.

    `stores_aux` also writes the activation's input, for 16-bit operands on Hopper.
    """
    found = (each._replace(stores_aux=True) if stores_aux else each for each in products(problem))
    return _in_turn(found, card, tiling)


def plan_joined(parts: Sequence[Product], card: Card) -> Plan:
    """Plain products of the same `a` share one launch of sm90_swap_ab, where that is faster.

    With few rows, each launch of their own would leave SMs idle and wait for memory anew. With
    many, the cost model may prefer the larger tiles and the TMA stores that only those have.
    """
    whole = swap_ab.join(parts, card)
    if whole and swap_ab.estimate(whole, card) < sum(swap_ab.estimate(x, card) for x in parts):
        return Plan(swap_ab.FAMILY.plan(whole, card, Scratch()))
    return _in_turn(parts, card)


def plan_grouped(problem: GroupedProblem, card: Card) -> Plan:
    """A grouped or gated product runs on wgmma if that kernel can take it in one launch."""
    if len(problem.batch) <= 2 and problem.k > 0 and problem.groups > 0:
        product, scratch = product_of(problem), Scratch()
        fits = max(product.n, product.tiles((8, 8)) // problem.groups) <= MAX_EXTENT // 2
        if fits and _suits_swap_ab(product, card):
            return Plan(swap_ab.FAMILY.plan(product, card, scratch), scratch.bytes)
    return grouped.plan(problem, card)


#: Only the mma.sync kernel can divide K among groups, as a grouped weight's gradient needs.
plan_grouped_over_k = grouped.plan_over_k
