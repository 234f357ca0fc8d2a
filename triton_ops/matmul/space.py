"""The configs that tuning may pick for matmul.

No config changes the order of a sum. The arithmetic and the split-K slices follow from the problem
alone, and every `block_k` cuts K where the others do. bf16x3 rounds once per K block, so it has
only one. fp32 keeps to tiles of 64 rows or more, and so to one kind of instruction.
"""

from collections.abc import Iterator
from dataclasses import replace

from pmpp.core.card import Card
from pmpp.problems.matmul import MatmulProblem
from pmpp.triton_ops.matmul import configs
from pmpp.triton_ops.matmul.configs import Config, method_of, modelled_time, tile_count
from pmpp.triton_ops.matmul.launch import is_vectorized, setup_for, takes_tma
from pmpp.triton_ops.search import LOAD_HINTS, STORE_HINTS, size_class, varied

VALUES = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (32, 64, 128, 192, 256),
    "block_k": (16, 32, 64, 128, 256),
    "warps": (4, 8),
    "stages": (2, 3, 4, 5, 6),
    "ctas_per_sm": (1, 2, 4),
    "store_n": (32, 64, 128),
    "group_m": (4, 8, 16),
    "overlap": (False, True),
    "tma": (False, True),
    "loads": LOAD_HINTS,
    "stores": STORE_HINTS,
}

#: More tiles for other cards. The default picks only from an H100's best.
_MORE_TILES = {
    "half": (
        Config(256, 128, 64, warps=8, stages=4),
        Config(128, 128, 32, warps=4, stages=4, ctas_per_sm=2, store_n=64, overlap=False),
        Config(128, 64, 64, warps=4, stages=5),
        Config(32, 64, 128, warps=4, stages=5, overlap=False),
    ),
    "tf32": (Config(128, 128, 32, warps=8, stages=4), Config(128, 64, 32, warps=4, stages=4)),
    "bf16x3": (),
    "fma": (
        Config(64, 32, 16, warps=4, stages=2, ctas_per_sm=4, overlap=False, tma=False),
        Config(64, 64, 16, warps=8, stages=2, ctas_per_sm=4, overlap=False, tma=False),
    ),
}
#: A tile that the cost model puts this far behind the default is not worth compiling.
_HOPELESS = 2.1
#: The least `block_k` on tensor cores. A shorter row would not fill a swizzle atom.
_SHORTEST_BLOCK_K = 32


def default(problem: MatmulProblem, card: Card) -> Config:
    return setup_for(problem, card).default


def bucket(problem: MatmulProblem, card: Card) -> str | None:
    """Sizes count by the default's tiles, whose number decides how well a tile fills the card."""
    if problem.k == 0 or (problem.activation or "").startswith("_"):
        return None  # A stepwise call runs the plain product, which is tuned by itself.
    a, b, out, start, slice_k = setup_for(problem, card)
    is_fused = (
        problem.activation or problem.residual or (problem.bias and problem.bias.row_stride != 0)
    )
    words = (
        method_of(problem).replace("bf16x3", "split"),  # Its name in stored tables.
        "".join("t" if each.transposed else "n" for each in (a, b)),
        "" if a.has_vectors and b.has_vectors else "ragged" if takes_tma(card, a, b) else "scalar",
        f"{8 * problem.out.dtype.itemsize}-bit",
        "" if out.has_vectors else "scalar-out",
        "fused" if is_fused else "",
        "split-k" if slice_k < problem.k else "folded" if problem.k > problem.chunk else "",
        f"{start.block_m}x{start.block_n}",
        "tiles" + size_class(tile_count(problem, start), (32, 64, 128, 256, 512)),
        "k" + size_class(problem.k, (256, 1024, 4096)),
    )
    return " ".join(filter(None, words))


def admits(problem: MatmulProblem, card: Card, config: Config) -> bool:
    setup, method = setup_for(problem, card), method_of(problem)
    vectorized = is_vectorized(card, setup.a, setup.b, tma=config.tma)
    shape = config.block_m, config.block_n, config.warps
    tiles = _tiles(problem, card, vectorized)
    tile = next((x for x in tiles if (x.block_m, x.block_n, x.warps) == shape), None)
    if tile is None or configs.shared_memory(problem, card, config) > card.shared_memory:
        return False
    if not configs.can_sum(problem, card, config, min(setup.slice_k, problem.k)):
        return False
    if method == "bf16x3":
        return config.block_k == configs.bf16x3_block_k(card) and not config.overlap
    if method == "fma":
        return config.block_k == tile.block_k and not (config.overlap or config.tma)
    longest = 2 * tile.block_k if vectorized else tile.block_k
    may_overlap = card.arch // 10 == 9 and config.block_n % 3 != 0
    return _SHORTEST_BLOCK_K <= config.block_k <= longest and (may_overlap or not config.overlap)


def shapes(problem: MatmulProblem, card: Card) -> Iterator[Config]:
    setup = setup_for(problem, card)
    limit = _HOPELESS * modelled_time(problem, card, setup.default, setup.slice_k)
    for tile in _tiles(problem, card, is_vectorized(card, setup.a, setup.b)):
        if modelled_time(problem, card, tile, setup.slice_k) <= limit:
            yield tile


def details(problem: MatmulProblem, card: Card, config: Config) -> Iterator[Config]:
    setup = setup_for(problem, card)
    has_tma = takes_tma(card, setup.a, setup.b)
    uses_tma = has_tma and config.tma
    yield from varied(config, stages=(config.stages - 1, config.stages + 1))
    # About the same shared memory, in longer or shorter steps.
    yield replace(config, block_k=2 * config.block_k, stages=max(config.stages // 2, 2))
    yield replace(config, block_k=config.block_k // 2, stages=min(config.stages + 2, 6))
    if has_tma:
        yield replace(config, tma=not config.tma)
    if not (uses_tma and setup.out.has_vectors):
        yield from varied(config, stores=STORE_HINTS)
    if not is_vectorized(card, setup.a, setup.b, tma=config.tma):
        yield from varied(config, loads=LOAD_HINTS)  # Vectors go by `cp.async`, which takes none.
    if setup.out.has_vectors and min(config.store_n, config.block_n) > 32:
        yield replace(config, store_n=min(config.store_n, config.block_n) // 2)
    if uses_tma:
        yield replace(config, overlap=not config.overlap)
    if tile_count(problem, config) > card.num_sms:
        yield from varied(config, ctas_per_sm=VALUES["ctas_per_sm"], group_m=VALUES["group_m"])


def _tiles(problem: MatmulProblem, card: Card, vectorized: bool) -> list[Config]:
    more = configs.fit_to_card(problem, card, _MORE_TILES[method_of(problem)], vectorized)
    return configs.candidates(problem, card, vectorized) + more
