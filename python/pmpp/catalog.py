"""The one list of ops. It joins `ops`, which defines them, to all that serves them."""

from typing import Any

from pmpp.core.op import Op
from pmpp.core.triton import Kernel
from pmpp.ops.attention import backward, extents
from pmpp.ops.attention import op as attention
from pmpp.ops.batch_norm import op as batch_norm
from pmpp.ops.convolution import op as convolution
from pmpp.ops.gated import op as gated
from pmpp.ops.grayscale import op as grayscale
from pmpp.ops.grouped import op as grouped
from pmpp.ops.grouped import over_k
from pmpp.ops.matmul import activated, joined
from pmpp.ops.matmul import op as matmul
from pmpp.ops.padding_invariant_bmm import op as padding_invariant_bmm
from pmpp.ops.recurrence import causal_convolution, linear_attention
from pmpp.ops.reduce import op as reduce
from pmpp.ops.routing import combine, spread
from pmpp.ops.sample import op as sample
from pmpp.ops.scatter import op as scatter
from pmpp.ops.vadd import op as vadd
from pmpp.registration import library

#: One op to a line.
ALL = (
    vadd.OP,
    grayscale.OP,
    matmul.OP,
    activated.OP,
    joined.OP,
    grouped.OP,
    over_k.OP,
    gated.OP,
    gated.WITH_SUMS,
    sample.OP,
    spread.OP,
    combine.OP,
    reduce.OP,
    scatter.OP,
    attention.OP,
    extents.OP,
    backward.OP,
    backward.MASK_OP,
    padding_invariant_bmm.OP,
    convolution.OP,
    batch_norm.OP,
    causal_convolution.OP,
    linear_attention.OP,
)

#: The public ops, by name.
OPS = {op.name: op for op in ALL if op.is_public}


def register(op: Op) -> None:
    """Defines `torch.ops.pmpp.<op>`, whose Triton back end then uses the tuning tables."""
    library.register(op, _tuned_kernel)


def _tuned_kernel(*arguments: Any) -> tuple[Kernel, bool]:
    from pmpp.tuning.policy import kernel_for  # Only Triton calls need it.

    return kernel_for(*arguments)
