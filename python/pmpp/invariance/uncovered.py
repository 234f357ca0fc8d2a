"""Ops whose bits may follow the batch or the run, and for which the mode has only a warning."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from pmpp.invariance.routes import Level, Uncovered, is_exact, route
from pmpp.invariance.warning import warn_of_op
from pmpp.torch_private.overrides import kernels_of

aten = torch.ops.aten

#: Each stands for all of its forms. An op that the installed torch lacks is passed over.
_WITHOUT_KERNEL = """
    prod cumprod cumprod_ _logcumsumexp _masked_softmax _cdist_forward _euclidean_dist
    _softmax_backward_data _log_softmax_backward_data embedding_renorm_
    _scaled_mm _scaled_mm_v2 _scaled_addmm _scaled_addmm_ _scaled_grouped_mm _scaled_grouped_mm_v2
    _weight_int4pack_mm _weight_int8pack_mm _mixed_dtypes_linear _foreach_mm _cslt_sparse_mm
    _sparse_semi_structured_mm _sparse_semi_structured_addmm _sparse_semi_structured_linear
    _cudnn_rnn cudnn_convolution_relu cudnn_convolution_add_relu _fft_r2c _fft_c2r _fft_c2c
    _linalg_solve_ex linalg_solve_triangular triangular_solve cholesky_solve linalg_lu_solve
    linalg_ldl_solve linalg_lstsq linalg_inv_ex cholesky_inverse _linalg_det _linalg_slogdet
    cholesky linalg_cholesky_ex linalg_lu linalg_lu_factor_ex linalg_ldl_factor_ex geqrf
    linalg_qr ormqr linalg_householder_product _linalg_eigh linalg_eig _linalg_svd linalg_matrix_exp
    linalg_eigvals _linalg_eigvals
"""
#: Reached from TorchScript, `vmap`, graphs that were traced with the mode off, and direct calls.
_ATTENTION = """
    _native_multi_head_attention _transformer_encoder_layer_fwd _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _flash_attention_forward _efficient_attention_forward _cudnn_attention_forward
    _flash_attention_forward_no_dropout_inplace _cudnn_attention_forward_no_dropout_inplace
"""
#: What `batch_norm` calls, which is all that a graph holds once it has been decomposed.
_BATCH_NORM = "native_batch_norm _native_batch_norm_legit _batch_norm_with_update cudnn_batch_norm"


def _refuse(reason: str, x: Any, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    if isinstance(x, torch.Tensor) and is_exact(dtype or x.dtype):
        return NotImplemented
    raise Uncovered(reason)


for _names, _reason in (
    (_WITHOUT_KERNEL, "pmpp has no kernel for it"),
    (_ATTENTION, "pmpp's scaled_dot_product_attention did not take the call"),
    (_BATCH_NORM, "pmpp's batch_norm did not take the call"),
):
    route(*kernels_of(_names.split()))(functools.partial(_refuse, _reason))


def _warn_of_order(name: str) -> Any:
    """The products themselves still run on pmpp."""
    warn_of_op(name, "orders its products by their sizes")
    return NotImplemented


def _chain(name: str, matrices: Sequence[torch.Tensor], **_: Any) -> Any:
    return _warn_of_order(name) if len(matrices) > 2 else NotImplemented


for _packet in aten.linalg_multi_dot, aten.chain_matmul:
    route(_packet.default, _packet.out, level=Level.COMPOSITE)(
        functools.partial(_chain, _packet.__name__)
    )


@route(aten.einsum.default, level=Level.COMPOSITE)
def _einsum(equation: str, operands: Any, *, path: Sequence[int] | None = None) -> Any:
    """There is a path only for three operands or more, and only if opt_einsum is installed."""
    return NotImplemented if path is None else _warn_of_order("einsum")


_ATOMICS = "it adds with atomics"


@route(*kernels_of(["index_reduce", "index_reduce_"]))
def _index_reduce(x: torch.Tensor, dim: int, index: Any, source: Any, reduce: str, **_: Any) -> Any:
    return _refuse(_ATOMICS, x) if reduce in ("mean", "prod") else NotImplemented


@route(aten.median.dim, aten.nanmedian.dim, aten.kthvalue.default)
def _selection(*args: Any) -> Any:
    raise Uncovered("its threads race to name one of several equal values")


@route(aten.nll_loss2d_forward.default)
def _loss_of_images(x: torch.Tensor, target: Any, weight: Any, reduction: int, *_: Any) -> Any:
    return _refuse(_ATOMICS, x) if reduction else NotImplemented


@route(aten.put_.default)
def _put(x: torch.Tensor, index: Any, source: Any, accumulate: bool = False) -> Any:
    return _refuse(_ATOMICS, x) if accumulate else NotImplemented


@route(aten.bincount.default)
def _bincount(x: torch.Tensor, weights: torch.Tensor | None = None, *_: Any) -> Any:
    return NotImplemented if weights is None else _refuse(_ATOMICS, weights)
