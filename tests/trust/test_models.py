"""A slice of the table of models, and planted faults that it must tell apart."""

import argparse
import json
import os

import pytest
from support.invariance import DEVICE, device, invariant_device  # noqa: F401

import pmpp

transformers = pytest.importorskip("transformers")

from trust import models  # noqa: E402
from trust.models import checks, configs, inputs, table  # noqa: E402


def endings(result):
    return {name: ending for name, (ending, _) in result["checks"].items()}


@pytest.fixture
def small(invariant_device, monkeypatch):  # noqa: F811
    """The CPU's stand-ins are slow."""
    if DEVICE == "cpu":
        monkeypatch.setattr(inputs, "LENGTHS", (3, 4, 2))
        monkeypatch.setattr(checks, "NEW_TOKENS", 2)
        monkeypatch.setitem(configs._SIZES, configs._LAYER_COUNT, 1)


_ON_GPU = [
    ("causal", "gemma3_text"),
    ("causal", "deepseek_v3"),
    ("vision", "vit"),
    ("speech", "whisper"),
    ("vision-language", "qwen3_vl"),
]


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("causal", "llama"),
        ("encoder", "bert"),
        *(pytest.param(*each, marks=pytest.mark.gpu) for each in _ON_GPU),
    ],
)
def test_a_model_keeps_every_bit(kind, name):
    result = checks.check(kind, name)
    assert set(endings(result).values()) == {checks.SAME} and not result["warnings"], result
    assert ("packing" in result["checks"]) == (kind == "causal")


@pytest.mark.usefixtures("small")
def test_positions_that_count_the_padding_are_the_models_own():
    result = checks.check("causal", "bart")
    assert table.verdict(result) == endings(result)["left padding"] == checks.OWN
    assert endings(result)["decode"] == checks.SAME


def _follows_the_batch(x):
    return x * (1 + 0.02 * (len(x) > 1))


def _raises(x):
    raise RuntimeError("planted")


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    ("fault", "check", "detail"),
    [
        (_follows_the_batch, "batch", "from embeddings (BertEmbeddings)"),
        (_raises, "batch", "raises RuntimeError: planted"),
        (lambda x: x.flip(2), "answer", "off fp32 by"),
    ],
)
def test_a_fault_of_the_mode_is_found(monkeypatch, fault, check, detail):
    kind = transformers.models.bert.modeling_bert.BertEmbeddings
    right = kind.forward

    def forward(*args, **kwargs):
        x = right(*args, **kwargs)
        return fault(x) if pmpp.is_batch_invariant_enabled() else x

    monkeypatch.setattr(kind, "forward", forward)
    result = checks.check("encoder", "bert")
    assert endings(result)[check] == checks.FAILS and result["checks"][check][1].startswith(detail)
    assert table.is_unexpected({"name": "bert", **result})


@pytest.mark.parametrize(("check", "is_unexpected"), [("decode", False), ("batch", True)])
def test_a_known_cause_excuses_only_its_own_check(check, is_unexpected):
    result = {"name": "codegen", "warnings": [], "checks": {check: (checks.FAILS, "from h.0")}}
    assert table.is_unexpected(result) == is_unexpected


def _die_on_bert(model, folder):
    if model[1] == "bert":
        os._exit(3)
    models.check_if_free(model, folder)


@pytest.mark.slow
def test_a_crash_costs_one_model_and_the_page_names_it(tmp_path):
    options = argparse.Namespace(logs=tmp_path, jobs=1, timeout=600)
    results = models.run([("encoder", "albert"), ("encoder", "bert")], options, _die_on_bert)
    assert [table.line(each).count("exit status 3") for each in results] == [0, 1]
    assert "batch" in results[0]["checks"]

    saved, page = tmp_path / "results.json", tmp_path / "page.md"
    saved.write_text(json.dumps({"card": "H9", "versions": {"torch": "7"}, "models": results[1:]}))
    assert models.main(["--load", str(saved), "--page", str(page)]) == 0
    for part in "one H9, with torch 7.", "| Encoder | 1 | 0 | 0 | 1 | 0 |", "| bert (encoder) |":
        assert part in page.read_text()


def test_each_kind_of_layer_is_kept():
    config = configs.build(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, "gemma3_text").config
    assert config.layer_types == ["sliding_attention", "full_attention"] * 2
    assert config.sliding_window < max(inputs.LENGTHS) and config.hidden_size == configs.WIDTH


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit):
        models.main(["llama", "lama"])
    assert "no model or kind is named lama" in capsys.readouterr().err
