"""The configs that tuning may pick for vadd. An element's arithmetic is the same in all."""

from collections.abc import Iterator
from dataclasses import replace

from pmpp.core.card import Card
from pmpp.problems.vadd import VaddProblem
from pmpp.triton_ops.search import LOAD_HINTS, STORE_HINTS, traffic_class, varied
from pmpp.triton_ops.vadd.configs import Config, choose, has_tiny_planes

_BLOCK_BYTES, _WARPS = (2048, 4096, 8192, 16384, 32768), (4, 8, 16)
#: With fewer bytes per thread a vector is partly empty, and with more the registers spill.
_MIN_THREAD_BYTES, _MAX_THREAD_BYTES = 16, 128

VALUES = {
    "block_bytes": _BLOCK_BYTES,
    "warps": _WARPS,
    "column_bytes": (64, 128, 256),
    "prefetch": (False, True),
    "vectors": (False, True),
    "loads": LOAD_HINTS,
    "stores": STORE_HINTS,
}

default = choose


def bucket(problem: VaddProblem, card: Card) -> str | None:
    """Stored tables say "folded" for tiny planes, and "turned" for a transposed input."""
    if len(list(problem.split_for_32bit_indexing())) > 1:
        return None  # Each launch has a default of its own.
    if has_tiny_planes(problem):
        layout = "folded" if choose(problem, card).vectors else "folded unaligned"
    elif problem.transposed_axis():
        layout = "turned"
    elif not choose(problem, card).vectors:
        layout = "unaligned"
    else:
        layout = "dense" if _is_dense(problem) else "rows"
    moved = problem.elements * sum(each.dtype.itemsize for each in problem.operands)
    return f"{layout} {8 * problem.max_itemsize}-bit {traffic_class(moved)}"


def admits(problem: VaddProblem, card: Card, config: Config) -> bool:
    threads = 32 * config.warps
    # A transposed tile changes layout through shared memory, perhaps widened to fp32.
    staged = 2 * config.block_bytes if problem.transposed_axis() else 0
    return config.block_bytes // threads <= _MAX_THREAD_BYTES and staged <= card.shared_memory


def shapes(problem: VaddProblem, card: Card) -> Iterator[Config]:
    for block_bytes in _BLOCK_BYTES:
        for warps in _WARPS:
            if block_bytes // (32 * warps) >= _MIN_THREAD_BYTES:
                yield replace(choose(problem, card), block_bytes=block_bytes, warps=warps)


def details(problem: VaddProblem, card: Card, config: Config) -> Iterator[Config]:
    yield from varied(config, loads=LOAD_HINTS, stores=STORE_HINTS)
    if problem.transposed_axis():
        yield from varied(config, column_bytes=VALUES["column_bytes"])
    elif not config.vectors:
        yield replace(config, vectors=True)
    elif card.arch >= 90 and _is_dense(problem):
        yield replace(config, prefetch=not config.prefetch)


def _is_dense(problem: VaddProblem) -> bool:
    return [axis.strides for axis in problem.axes] == [(1, 1, 1)]
