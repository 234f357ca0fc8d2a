"""Fits sm90_swap_ab's cost model to the recorded timings, and prints its constants.

    python tools/cost_model/fit.py

It needs SciPy, and no GPU. Copy the constants into `gemm/sm90/swap_ab/cost.py`.
"""

import statistics

import numpy as np
from timings import PATHS, Shape, Timings, read

from pmpp.core.card import H100
from pmpp.gemm.sm90.swap_ab import ranked
from pmpp.gemm.sm90.swap_ab.cost import COSTS, Load, Resources, load_of, nanoseconds
from pmpp.gemm.sm90.swap_ab.tiling import Tiling
from pmpp.gemm.sm90.swap_ab.work import Work

#: The fit treats the choice as random: a tiling is 1/e as likely for each such share by which its
#: modelled time is longer. That makes the regret a smooth function of the constants.
TEMPERATURE = 0.01
#: The weight of the model's squared errors, which keep the constants near their physical values.
ERROR_WEIGHT = 0.02


def loads(shape: Shape, tilings: list[Tiling]) -> np.ndarray:
    """A column for each tiling: its `Resources`, and then the rest of its `Load`."""
    product, arrays = shape.product(), Tiling(*np.array(tilings).T)

    def seen(swapped: bool) -> np.ndarray:
        used, *rest = load_of(Work(product, swapped), arrays, H100)
        return np.array(np.broadcast_arrays(*used, *rest), dtype=float)

    return np.where(arrays.swapped, seen(True), seen(False)) if any(arrays.swapped) else seen(False)


def offered(timings: Timings) -> Timings:
    """Only the tilings that the planner compares, which may be fewer than when they were timed."""
    spaces = {shape: {*ranked(shape.product().representative(), H100)} for shape in timings}
    found = {s: {x: t for x, t in each.items() if x in spaces[s]} for s, each in timings.items()}
    return {shape: each for shape, each in found.items() if each}


def modelled(table: np.ndarray, costs: Resources) -> np.ndarray:
    return nanoseconds(Load(Resources(*table[: len(costs)]), *table[len(costs) :]), costs)


def fit(cards: list[Timings]) -> Resources:
    """The constants with the least expected regret, on the shapes that are not held out."""
    from scipy.optimize import minimize

    rows = [row for card in cards for row in offered(card).items() if not row[0].is_held_out]
    table = np.concatenate([loads(shape, [*each]) for shape, each in rows], axis=1)
    measured = np.log([time for _, each in rows for time in each.values()])
    counts = np.array([len(each) for _, each in rows])
    starts = counts.cumsum() - counts

    def over_least(values: np.ndarray) -> np.ndarray:
        return values - np.minimum.reduceat(values, starts).repeat(counts)

    regret = over_least(measured)

    def loss(logarithms: np.ndarray) -> float:
        times = np.log(modelled(table, Resources(*np.exp(logarithms))))
        odds = np.exp(-over_least(times) / TEMPERATURE)
        expected = np.add.reduceat(odds * regret, starts) / np.add.reduceat(odds, starts)
        errors = (times - measured) * np.exp(-regret)  # A slow tiling need only be known as slow.
        return 100 * (expected.mean() + ERROR_WEIGHT * np.mean(errors**2))

    found = minimize(loss, np.log(COSTS), method="L-BFGS-B", options={"maxiter": 40})
    return Resources(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def regrets(timings: Timings, costs: Resources) -> dict[Shape, float]:
    """The time of the recorded tiling that the model prefers, over the best recorded time."""
    return {
        shape: [*each.values()][modelled(loads(shape, [*each]), costs).argmin()]
        / min(timings[shape].values())
        for shape, each in offered(timings).items()
    }


def main() -> None:
    cards = [*map(read, PATHS)]
    costs = fit(cards)
    print(costs)
    for path, timings in zip(PATHS, cards, strict=True):
        found = [value for shape, value in regrets(timings, costs).items() if shape.is_held_out]
        mean = statistics.geometric_mean(found)
        print(f"{path.name}, held out: {mean:.3f} of the best time, at worst {max(found):.2f}")


if __name__ == "__main__":
    main()
