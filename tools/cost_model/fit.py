"""Fits sm90_swap_ab's cost model to the recorded timings, and prints its constants.

    python tools/cost_model/fit.py

It needs SciPy, and no GPU. Copy the constants into `gemm/sm90/swap_ab/cost.py`.
"""

import statistics

import numpy as np
from timings import Shape, Timings, read

from pmpp.core.card import H100
from pmpp.gemm.sm90.swap_ab.cost import COSTS, Load, Resources, load_of, nanoseconds
from pmpp.gemm.sm90.swap_ab.tiling import Tiling
from pmpp.gemm.sm90.swap_ab.work import Work

#: An error common to all of a shape's tilings changes no choice, so it counts this much less.
COMMON_ERROR = 0.25


def loads(shape: Shape, tilings: list[Tiling]) -> np.ndarray:
    """A column for each tiling: its `Resources`, and then the rest of its `Load`."""
    product, arrays = shape.product(), Tiling(*np.array(tilings).T)

    def seen(swapped: bool) -> np.ndarray:
        used, *rest = load_of(Work(product, swapped), arrays, H100)
        return np.array(np.broadcast_arrays(*used, *rest), dtype=float)

    return np.where(arrays.swapped, seen(True), seen(False)) if any(arrays.swapped) else seen(False)


def modelled(table: np.ndarray, costs: Resources) -> np.ndarray:
    return nanoseconds(Load(Resources(*table[: len(costs)]), *table[len(costs) :]), costs)


def fit(timings: Timings) -> Resources:
    from scipy.optimize import least_squares

    table = np.concatenate([loads(shape, [*each]) for shape, each in timings.items()], axis=1)
    measured = np.log([time for each in timings.values() for time in each.values()])
    counts = np.array([len(each) for each in timings.values()])
    shape_of = np.repeat(np.arange(len(counts)), counts)

    fastest = np.array([min(each.values()) for each in timings.values()])[shape_of]
    weights = (fastest / np.exp(measured)) ** 2  # A slow tiling need only be known to be slow.

    def errors(logarithms: np.ndarray) -> np.ndarray:
        error = np.log(modelled(table, Resources(*np.exp(logarithms)))) - measured
        common = np.bincount(shape_of, error * weights) / np.bincount(shape_of, weights)
        return (error - (1 - COMMON_ERROR) * common[shape_of]) * np.sqrt(weights)

    found = least_squares(errors, np.log(COSTS), loss="soft_l1", f_scale=0.04, max_nfev=60)
    return Resources(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def regrets(timings: Timings, costs: Resources) -> dict[Shape, float]:
    """The time of the recorded tiling that the model prefers, over the best recorded time."""
    return {
        shape: [*each.values()][modelled(loads(shape, [*each]), costs).argmin()]
        / min(each.values())
        for shape, each in timings.items()
    }


def main() -> None:
    timings = read()
    costs = fit({shape: each for shape, each in timings.items() if not shape.is_held_out})
    print(costs)
    found = regrets(timings, costs)
    for title, held_out in ("fitted", False), ("held out", True):
        values = [value for shape, value in found.items() if shape.is_held_out == held_out]
        mean = statistics.geometric_mean(values)
        print(
            f"{len(values)} shapes {title}: {mean:.3f} of the best time, at worst {max(values):.2f}"
        )


if __name__ == "__main__":
    main()
