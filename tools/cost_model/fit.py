"""Fits the fitted kernel's cost model to the recorded timings, and prints its constants.

    python tools/cost_model/fit.py

It needs SciPy, and no GPU. Copy the constants into `ops/matmul/cuda/fitted/cost.py`.
"""

import statistics

import numpy as np
from timings import Shape, Timings, read

from pmpp.core.card import H100
from pmpp.gemm.sm90.swap_ab.cost import COSTS, Costs, Load, load_of, time_of
from pmpp.gemm.sm90.swap_ab.tiling import Tiling

#: An error common to all of a shape's tilings changes no choice, so it counts this much less.
COMMON_ERROR = 0.25


def loads(shape: Shape, tilings: list[Tiling]) -> np.ndarray:
    arrays = Tiling(*np.array(tilings).T)

    def seen(swapped: bool) -> np.ndarray:
        load = load_of(shape.work().under(swapped), arrays, H100)
        return np.array(np.broadcast_arrays(*load), dtype=float)

    return np.where(arrays.swapped, seen(True), seen(False)) if any(arrays.swapped) else seen(False)


def fit(timings: Timings) -> Costs:
    from scipy.optimize import least_squares

    load = Load(*np.concatenate([loads(shape, [*each]) for shape, each in timings.items()], axis=1))
    measured = np.log([time for each in timings.values() for time in each.values()])
    counts = np.array([len(each) for each in timings.values()])
    shape_of = np.repeat(np.arange(len(counts)), counts)

    fastest = np.array([min(each.values()) for each in timings.values()])[shape_of]
    weights = (fastest / np.exp(measured)) ** 2  # A slow tiling need only be known to be slow.

    def errors(logarithms: np.ndarray) -> np.ndarray:
        error = np.log(time_of(load, Costs(*np.exp(logarithms)))) - measured
        common = np.bincount(shape_of, error * weights) / np.bincount(shape_of, weights)
        return (error - (1 - COMMON_ERROR) * common[shape_of]) * np.sqrt(weights)

    found = least_squares(errors, np.log(COSTS), loss="soft_l1", f_scale=0.04, max_nfev=60)
    return Costs(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def regrets(timings: Timings, costs: Costs) -> dict[Shape, float]:
    """The time of the recorded tiling that the model prefers, over the best recorded time."""
    return {
        shape: [*each.values()][time_of(Load(*loads(shape, [*each])), costs).argmin()]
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
