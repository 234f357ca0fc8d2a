"""The choice of a Hopper tiling, by a model of its time. No choice changes a result's bits."""

from collections.abc import Iterator

from pmpp.native.plans.matmul.hopper import Store, lay_out, store_for
from pmpp.native.plans.matmul.product import Product
from pmpp.native.plans.matmul.tiling import KERNELS, MAX_FREE_SUMS, SHIFTED_KERNELS, Tiling
from pmpp.problems.card import Card
from pmpp.problems.geometry import ceil_div


def candidates(product: Product, form: str, card: Card, may_split: bool) -> Iterator[Tiling]:
    """Every tiling that can compute `product`."""
    general = store_for(product) == Store.DIRECT
    for rows, width, depth in SHIFTED_KERNELS if product.a.boundary else KERNELS[form]:
        if general and rows * width > MAX_FREE_SUMS:
            continue
        for consumers, alternate in ((1, False), (2, False), (2, True)):
            if alternate and (product.a.boundary or form == "split"):
                continue
            for cluster in ((1, 1), (2, 1), (1, 2)):
                tiling = Tiling(rows, width, depth, consumers, alternate, cluster)
                if lay_out(product, tiling, card).stages < 2:
                    continue
                yield tiling
                tiles = ceil_div(product.m, tiling.height * cluster[0]) * ceil_div(product.n, width * cluster[1]) * product.count * cluster[0] * cluster[1]
                splits = min(card.multiprocessors // tiles, product.k // 512)
                if may_split and splits > 1 and rows * width <= 128 * 128:
                    yield tiling._replace(splits=splits)


def cycles(product: Product, tiling: Tiling, card: Card) -> float:
    down, across = tiling.cluster
    tiles = ceil_div(product.m, tiling.height * down) * ceil_div(product.n, tiling.width * across) * product.count * down * across * tiling.splits
    waves = ceil_div(tiles, card.multiprocessors)
    h, w = tiling.height, tiling.width
    slab = max(h * w / 32 * (1.1 if tiling.consumers == 1 else 1), h / 64 * (64 + w), (min(h, product.m) + w) * 128 / 55) + (h + w) * .1
    epilogue = h * w / 20
    return waves * slab * ceil_div(product.k // tiling.splits, tiling.depth) * tiling.depth / 64 + epilogue * (waves * 3 if product.fused and not tiling.alternate else 1) + 400 * (down * across > 1) + 4000 * (tiling.splits > 1)


def choose(product: Product, form: str, card: Card, may_split: bool) -> Tiling:
    return min(candidates(product, form, card, may_split), key=lambda t: cycles(product, t, card))
