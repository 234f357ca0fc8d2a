"""The cost model's choices against the recorded timings, on shapes that its fit never saw."""

import importlib
import statistics
from pathlib import Path

import pytest

from pmpp.gemm.sm90.swap_ab.cost import COSTS

MEAN_REGRET, WORST_REGRET = 1.03, 1.3


@pytest.fixture
def fit(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools" / "cost_model")
    return importlib.import_module("fit")


def held_out_regrets(fit, costs, card="h100"):
    (path,) = (each for each in fit.PATHS if each.name.startswith(card))
    timings = {shape: each for shape, each in fit.read(path).items() if shape.is_held_out}
    return [*fit.regrets(timings, costs).values()]


@pytest.mark.parametrize(("card", "shapes"), [("h100", 150), ("h200", 100)])
def test_the_choice_is_near_the_best_recorded_time(fit, card, shapes):
    regrets = held_out_regrets(fit, COSTS, card)
    assert len(regrets) > shapes
    assert statistics.geometric_mean(regrets) < MEAN_REGRET and max(regrets) < WORST_REGRET


def test_a_model_without_memory_traffic_fails_that_check(fit):
    traffic = "smem_rows", "loaded_rows", "unaligned_rows", "l2_rows", "latencies", "dram_bytes"
    blind = COSTS._replace(**dict.fromkeys(traffic, 0))
    assert statistics.geometric_mean(held_out_regrets(fit, blind)) > MEAN_REGRET
