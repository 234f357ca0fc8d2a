"""Routes for the products that reach cuBLAS. `matmul`, `linear` and `einsum` are made of these."""

from collections.abc import Sequence
from typing import Any

import torch

from pmpp.core.sizes import holds, is_one
from pmpp.invariance.forms import route_in_place, route_out
from pmpp.invariance.routes import Uncovered, is_exact, require_alike, route
from pmpp.problems.matmul import allows_tf32

aten = torch.ops.aten
Tensor = torch.Tensor

#: The widest head, and the most keys, of attention that is written out as products.
MOST_HEAD, MOST_KEYS = 256, 1 << 16


def _product(
    ranks: tuple[int, int],
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    addend: Tensor | None = None,
    beta: Any = 1,
    alpha: Any = 1,
) -> Any:
    """`beta * addend + alpha * (a @ b)` in fp32, rounded once."""
    if is_exact(a.dtype):
        return NotImplemented
    dtype = out_dtype or a.dtype
    is_wide_addend = addend is not None and addend.dtype == dtype and addend.device == a.device
    require_alike(a, b, None if is_wide_addend else addend)
    shape = _shape_of_product(ranks, a, b)
    if (
        dtype not in (a.dtype, torch.float32)
        or (addend is not None and not _broadcasts(addend.shape, shape))
        or isinstance(alpha, complex)
        or isinstance(beta, complex)
    ):
        raise Uncovered("of its arguments")
    if addend is None or holds(beta == 0):  # As in torch, NaN in an unused addend does not spread.
        addend = None
    matmul = _anchored if _may_be_padded(b) else torch.ops.pmpp.matmul.default
    if holds(alpha == 1) and (addend is None or holds(beta == 1)):
        if addend is None and b.dim() > 1 and is_one(a.shape[-1]):
            return (a.to(dtype) * b.to(dtype)).contiguous()  # An outer product has no sums.
        if addend is None or addend.dim() < 2:
            return matmul(a, b, addend, out_dtype=out_dtype)
        return matmul(a, b, None, addend, out_dtype=out_dtype)
    if holds(alpha == 0):
        product, alpha = a.new_zeros(shape, dtype=torch.float32), 1
    else:
        product = matmul(a, b, out_dtype=torch.float32)
    result = product if dtype == torch.float32 else product.new_empty(shape, dtype=dtype)
    if addend is None:
        return torch.mul(product, alpha, out=result)
    scaled = addend if holds(beta == 1) else addend.float() * beta
    return torch.add(scaled, product, alpha=alpha, out=result)


def _may_be_padded(b: Tensor) -> bool:
    """True for both of attention's products at any length, since one side of `b` is a head.

    In fp32 the two kernels round differently even without zeros, so there no size may choose.
    """
    if b.dim() != 3:
        return False
    terms, columns = b.shape[1:]
    has_head = (terms <= MOST_HEAD) | (columns <= MOST_HEAD)
    is_fp32 = b.dtype == torch.float32 and not allows_tf32()
    return (is_fp32 or holds(has_head)) and holds(terms <= MOST_KEYS)


def _anchored(a: Tensor, b: Tensor, *addends: Tensor | None, out_dtype: torch.dtype | None) -> Any:
    dtype, given = out_dtype or a.dtype, [each for each in addends if each is not None]
    result = torch.ops.pmpp._anchored_bmm.default(a, b, widen=bool(given) or dtype != a.dtype)
    return (result + given[0]).to(dtype).contiguous() if given else result


def _shape_of_product(ranks: tuple[int, int], a: Tensor, b: Tensor) -> tuple[int, ...]:
    if (a.dim(), b.dim()) == ranks:
        inner = b.shape[-2] if b.dim() > 1 else b.shape[0]
        if not holds(a.shape[-1] != inner) and not (a.dim() == 3 and holds(a.size(0) != b.size(0))):
            return (*a.shape[:-1], *b.shape[-1:]) if b.dim() > 1 else tuple(a.shape[:-1])
    raise Uncovered("of its shapes")


def _broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(is_one(n) or not holds(n != m) for n, m in pairs)


@route(aten.mm.default, aten.mm.dtype)
def mm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Any:
    return _product((2, 2), a, b, out_dtype)


@route(aten.bmm.default, aten.bmm.dtype)
def bmm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Any:
    return _product((3, 3), a, b, out_dtype)


@route(aten.mv.default)
def mv(a: Tensor, b: Tensor) -> Any:
    return _product((2, 1), a, b)


@route(aten.dot.default, aten.vdot.default)
def dot(a: Tensor, b: Tensor) -> Any:
    return _product((1, 1), a, b)


@route(aten.addmm.default, aten.addmm.dtype)
def addmm(
    addend: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, **scales: Any
) -> Any:
    return _product((2, 2), a, b, out_dtype, addend, **scales)


@route(aten.baddbmm.default, aten.baddbmm.dtype)
def baddbmm(
    addend: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, **scales: Any
) -> Any:
    return _product((3, 3), a, b, out_dtype, addend, **scales)


@route(aten.addmv.default)
def addmv(addend: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Any:
    return _product((2, 1), a, b, None, addend, **scales)


@route(aten.addbmm.default)
def addbmm(addend: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Any:
    _shape_of_product((3, 3), a, b)
    return addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


@route(aten._addmm_activation.default)
def addmm_activation(
    addend: Tensor, a: Tensor, b: Tensor, *, use_gelu: bool = False, **scales: Any
) -> Any:
    result = addmm(addend, a, b, **scales)
    if result is NotImplemented:
        return result
    return torch.nn.functional.gelu(result, approximate="tanh") if use_gelu else result.relu()


for _plain, _outs, _in_place in (
    (mm, (aten.mm.out, aten.mm.dtype_out), None),
    (bmm, (aten.bmm.out, aten.bmm.dtype_out), None),
    (addmm, (aten.addmm.out, aten.addmm.dtype_out), aten.addmm_.default),
    (baddbmm, (aten.baddbmm.out, aten.baddbmm.dtype_out), aten.baddbmm_.default),
    (addmv, (aten.addmv.out,), aten.addmv_.default),
    (addbmm, (aten.addbmm.out,), aten.addbmm_.default),
    (addmm_activation, (aten._addmm_activation.out,), None),
):
    for _out in _outs:
        route_out(_out, _plain)
    if _in_place is not None:
        route_in_place(_in_place, _plain)
