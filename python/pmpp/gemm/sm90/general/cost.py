"""A model of the kernel's time, by which a tiling is chosen. No tiling changes a result's bits."""

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.gemm.family import overlapped
from pmpp.gemm.product import K_BLOCK_BYTES, Product
from pmpp.gemm.sm90.general.tiling import Tiling
from pmpp.gemm.sm90.hardware import max_clusters

# Nanoseconds on Hopper. A row is 128 bytes: one k_block of one row of an operand.
MMA = 0.0153  # for each accumulator of a tile, in each k_block
L2_ROW = 1.47  # for each row that a CTA fetches, while all SMs fetch
LOADED_ROW = 0.131  # for each row that arrives in shared memory, which wgmma reads too
FIRST_ROW = 2.05  # for each row of the first stage, whose load nothing overlaps
BARRIER = 30.0  # for each stage, unless a second consumer hides the wait
EPILOGUE = 0.07  # for each accumulator, again for an activation, and twice more for a residual
DRAM_BYTE = 0.000273
REDUCE, PARTIALS_BYTE = 480.0, 0.00083  # for split-K
#: CTAs outside clusters drift apart while they wait for DRAM, and L2 then merges fewer requests.
DRIFT = 1.02


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    slice_k = min(tiling.slice_k(product), product.k)
    slices = ceil_div(product.k, slice_k)
    tiles = product.tiles(tiling.cluster_tile) * slices
    slots = max(max_clusters(tiling.cluster_size, card), 1)
    waves, busy = ceil_div(tiles, slots), min(tiles, slots) * tiling.cluster_size / card.num_sms
    # The last slice may be short, which evens out over several waves.
    stages = ceil_div(slice_k if waves == 1 else ceil_div(product.k, slices), tiling.stage_k)
    k_blocks = tiling.stage_k * product.a.itemsize // K_BLOCK_BYTES

    mmas, components = (6, 3) if product.format == "bf16x3" else (1, 1)
    a, b = components * min(tiling.height, product.m), components * tiling.width
    # Without a cluster, L2 still merges two neighbours' requests for the operand that they share.
    neighbours = (2, 1) if product.m > tiling.height else (1, 2)
    share_b, share_a = tiling.cluster if tiling.cluster_size > 1 else neighbours
    accumulators = tiling.height * tiling.width
    k_block = overlapped(8, MMA * mmas * accumulators, L2_ROW * busy * (a / share_a + b / share_b))
    is_alone = tiling.consumers == 1 or tiling.ping_pong
    stage = k_blocks * (k_block + LOADED_ROW * (a + b)) + BARRIER * is_alone
    epilogue = EPILOGUE * accumulators * (1 + bool(product.activation) + 2 * bool(product.residual))
    on_chip = waves * stages * stage + (0 if tiling.ping_pong else waves - 1) * epilogue
    if tiling.cluster_size == 1 and product.operand_bytes > card.l2_bytes:
        on_chip *= DRIFT

    out_bytes = product.batch_size * product.m * product.n * product.out.itemsize
    dram = DRAM_BYTE * (product.operand_bytes + out_bytes)
    reduce = REDUCE + PARTIALS_BYTE * slices * product.partials_bytes if slices > 1 else 0
    return FIRST_ROW * (a + b) * k_blocks + overlapped(8, on_chip, dram) + epilogue + reduce
