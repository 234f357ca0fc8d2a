"""Writes the files that test_saved.py opens. They were made by commit f8f5b28, on torch 2.11.

python tests/released/save_f8f5b28.py tests/data/f8f5b28
"""

import pickle
import sys
from pathlib import Path

import torch

import pmpp


class Program(torch.nn.Module):
    def forward(self, a, b, image, out):
        wide = pmpp.matmul(a, b, activation="relu", out_dtype=torch.float32)
        grey = pmpp.grayscale(image, weights=[1.0, 2.0, 4.0], out_dtype=torch.float32)
        return pmpp.vadd(wide, grey, alpha=2, out=out)


def inputs():
    a, b = torch.tensor([[1, 2], [3, -4]]).half(), torch.tensor([[1, 0], [1, 1]]).half()
    return a, b, torch.arange(12, dtype=torch.uint8).view(2, 2, 3), torch.zeros(2, 2)


def model():
    layers = torch.nn.Sequential(pmpp.nn.Linear(2, 2, activation="relu"), torch.nn.Linear(2, 1))
    values = torch.tensor([1.0, -2, 3, 4, 0, 1, 2, 5, 7])
    torch.nn.utils.vector_to_parameters(values, layers.parameters())
    return pmpp.nn.convert(layers)


def functions():
    bot, nn = pmpp.kernelbot, pmpp.nn
    ops = pmpp.vadd, pmpp.grayscale, pmpp.matmul, bot.vadd, bot.grayscale, bot.matmul
    return [*ops, pmpp.replay, nn.convert, nn.Linear]


def schemas():
    """Those that a saved graph may name. The rest only serve the binding."""
    found = (str(each) for each in torch._C._jit_get_all_schemas() if each.name[:6] == "pmpp::")
    return sorted(each for each in found if "_plan" not in each)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    program = torch.export.export(Program(), inputs())
    for name, each in ("program", program), ("decomposed", program.run_decompositions()):
        for node in each.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(each, folder / f"{name}.pt2")
    torch.save(model(), folder / "model.pt")
    (folder / "functions.pickle").write_bytes(pickle.dumps(functions()))
    (folder / "schemas.txt").write_text("\n".join([*schemas(), ""]))
