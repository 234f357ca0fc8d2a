"""Writes the files that test_saved.py opens. They were made by commit dfae7d9, on torch 2.11.

python tests/released/save_dfae7d9.py tests/data/dfae7d9
"""

import sys
from pathlib import Path

import torch

import pmpp

ROWS = torch.tensor([[1.0, -2, 3, 0], [2, 1, 0, -1], [0, 3, -1, 2]])


class Program(torch.nn.Module):
    """The gated and grouped products, and calls that the mode replaces with its private ops."""

    def forward(self, x, weights, offsets):
        gated = pmpp.gated_matmul(x, weights[0], weights[1], activation="relu")
        grouped = pmpp.grouped_matmul(x, weights, offsets)
        heads = x.repeat(1, 16)[None, None] / 8
        attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return gated, grouped, attended, x.sum(1), x.softmax(1), torch.bmm(weights, weights)


def inputs():
    weights = (torch.arange(32.0) % 5 - 2).view(2, 4, 4)
    return ROWS, weights, torch.tensor([1, 3], dtype=torch.int32)


def blocks():
    """The blocks of `transformers` that `convert` fuses."""
    from transformers import LlamaConfig, MixtralConfig
    from transformers.models.llama.modeling_llama import LlamaMLP
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    sizes = {"hidden_size": 4, "intermediate_size": 8}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    mixtral = MixtralConfig(**sizes, num_local_experts=3, experts_implementation="eager")
    return filled(LlamaMLP(LlamaConfig(**sizes)), MixtralSparseMoeBlock(mixtral))


def filled(*layers):
    model = torch.nn.Sequential(*layers).eval()
    values = torch.arange(sum(each.numel() for each in model.parameters())) * 5 % 11 - 5
    torch.nn.utils.vector_to_parameters(values / 4, model.parameters())
    return model


if __name__ == "__main__":
    from pmpp.invariance import install

    folder = Path(sys.argv[1])
    install.DEVICE_TYPE = "cpu"
    with pmpp.batch_invariant():
        program = torch.export.export(Program(), inputs()).run_decompositions({})
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program.pt2")
    torch.save(pmpp.nn.convert(blocks(), fuse=True), folder / "fused.pt")
    layers = filled(
        torch.nn.Sequential(pmpp.nn.Linear(4, 3, activation="gelu")),
        pmpp.nn.LinearActivation(3, 3, activation="silu"),
        pmpp.nn.Linear(3, 2),
    )
    torch.save(layers, folder / "layers.pt")
    torch.save(layers.state_dict(), folder / "state_dict.pt")
