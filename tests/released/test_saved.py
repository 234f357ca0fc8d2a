"""What an earlier version saved still opens, and gives the right values."""

import pickle
from pathlib import Path

import pytest
import torch
from released import save_dfae7d9, save_f8f5b28
from support import run_python
from support.invariance import pmpp_calls

import pmpp

F8F5B28, DFAE7D9 = (Path(__file__).parents[1] / "data" / name for name in ("f8f5b28", "dfae7d9"))


@pytest.mark.parametrize("name", ["program", "decomposed"])
def test_an_exported_program_with_out_and_out_dtype(name):
    program, inputs = torch.export.load(F8F5B28 / f"{name}.pt2"), save_f8f5b28.inputs()
    result = program.module()(*inputs)
    assert result.tolist() == inputs[-1].tolist() == [[23, 64], [104, 146]]


def test_a_pickled_model():
    model = torch.load(F8F5B28 / "model.pt", weights_only=False)
    assert [type(layer) for layer in model] == [pmpp.nn.LinearActivation, pmpp.nn.Linear]
    assert model(torch.tensor([[1.0, 1.0], [2.0, 0.0]])).tolist() == [[47], [46]]


def test_pickled_functions():
    assert pickle.loads((F8F5B28 / "functions.pickle").read_bytes()) == save_f8f5b28.functions()


def test_every_op_that_a_saved_graph_may_name():
    assert set((F8F5B28 / "schemas.txt").read_text().splitlines()) <= set(save_f8f5b28.schemas())


def test_an_exported_program_with_gated_grouped_and_private_ops():
    program, inputs = torch.export.load(DFAE7D9 / "program.pt2"), save_dfae7d9.inputs()
    for name in "gated_matmul", "grouped_matmul", "_attention", "_reduce", "_anchored_bmm":
        assert f"pmpp.{name}." in str(program.graph)
    x, weights, _ = inputs
    gated = (x @ weights[0]).relu() * (x @ weights[1])
    grouped = torch.cat([x[:1] @ weights[0], x[1:] @ weights[1]])
    on_torch = save_dfae7d9.Program()(*inputs)[2:]
    torch.testing.assert_close(program.module()(*inputs), (gated, grouped, *on_torch))


def test_layers_with_activations_and_their_state_dict():
    nn = torch.nn
    plain = nn.Linear(4, 3), nn.GELU(), nn.Linear(3, 3), nn.SiLU(), nn.Linear(3, 2)
    expected = save_dfae7d9.filled(*plain)(save_dfae7d9.ROWS)
    model = torch.load(DFAE7D9 / "layers.pt", weights_only=False)
    assert type(model[0][0]) is pmpp.nn.LinearActivation and not model[0][0].training
    torch.testing.assert_close(model(save_dfae7d9.ROWS), expected)

    for parameter in model.parameters():
        parameter.data.zero_()
    state = torch.load(DFAE7D9 / "state_dict.pt")
    model.load_state_dict(state, strict=True)
    assert "0.0.weight" in state and "0.0.linear.weight" in model.state_dict()
    torch.testing.assert_close(model(save_dfae7d9.ROWS), expected)


def test_fused_blocks():
    pytest.importorskip("transformers")
    model, x = torch.load(DFAE7D9 / "fused.pt", weights_only=False), save_dfae7d9.ROWS[None]
    assert "pmpp::gated_matmul" in pmpp_calls(lambda: model[0](x))
    assert "pmpp::grouped_matmul" in pmpp_calls(lambda: model[1](x))
    torch.testing.assert_close(model(x), save_dfae7d9.blocks()(x))
    assert "pmpp" not in repr(pmpp.nn.revert(model))
    assert model[1].experts.config._experts_implementation == "eager"


@pytest.mark.slow
def test_fused_blocks_open_before_pmpp_is_imported():
    pytest.importorskip("transformers")
    load = f"torch.load({str(DFAE7D9 / 'fused.pt')!r}, weights_only=False)"
    assert "fused LlamaMLP" in run_python(
        f"import torch; (m := {load})(torch.ones(1, 2, 4)); print(m)"
    )
