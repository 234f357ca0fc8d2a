"""Fast add, grayscale and matmul ops for PyTorch. Importing this defines `torch.ops.pmpp`."""

import sys as _sys

from pmpp import compiler as _compiler
from pmpp import kernelbot, nn
from pmpp.catalog import ALL as _ALL
from pmpp.catalog import register as _register
from pmpp.graphs.replay import replay
from pmpp.integrations import transformers as _transformers  # noqa: F401
from pmpp.invariance.check import check_invariance
from pmpp.invariance.state import is_batch_invariant_enabled
from pmpp.invariance.switch import batch_invariant
from pmpp.ops.gated.function import gated_matmul
from pmpp.ops.grayscale.op import grayscale
from pmpp.ops.grouped.function import grouped_matmul
from pmpp.ops.matmul.function import matmul
from pmpp.ops.sample.op import sample
from pmpp.ops.vadd.op import vadd
from pmpp.registration.after_import import after_import as _after_import

__all__ = [
    "batch_invariant",
    "check_invariance",
    "gated_matmul",
    "grayscale",
    "grouped_matmul",
    "is_batch_invariant_enabled",
    "kernelbot",
    "matmul",
    "nn",
    "replay",
    "sample",
    "vadd",
]

for _op in _ALL:
    _register(_op)
_after_import("torch._inductor.compile_fx", _compiler.install)

# Pickles from when each op was one module name these as, for example, `pmpp.ops.vadd.vadd`.
for _function in grayscale, matmul, vadd:
    setattr(_sys.modules[f"pmpp.ops.{_function.__name__}"], _function.__name__, _function)
