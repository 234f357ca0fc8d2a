"""What `pmpp.replay` has to see of torch's state, and of the ops that a function runs."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch._C._dynamo import guards
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

#: Nested containers, those that libraries register included, to leaves and back.
flatten, unflatten = pytree.tree_flatten, pytree.tree_unflatten

#: Tells autograd that tensors were written. The public function adds a Python frame to a replay.
mark_written = torch._C._increment_version

#: Where a module keeps what is not in its `__dict__`. Public iterators are a hundred times slower.
MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")

#: A number that changes with each write to a dict. Python itself does not expose one.
dict_version = guards.dict_version

_function_modes: Callable[[], Sequence[Any]] = torch.overrides._get_current_function_mode_stack


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Says if its arguments are laid out as `tensors` are now, in one call to C++.

    It keeps none of them alive. It also says no in another dispatch state, or to a repeated tensor.
    """
    sizes: Any = [[*tensor.shape] for tensor in tensors]
    strides: Any = [[*tensor.stride()] for tensor in tensors]
    guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guard.check


class OpWatcher(TorchDispatchMode):
    """Sees every op. A subclass guards its own `__torch_dispatch__` with `never_compile`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's guard imports Dynamo, which takes seconds.


def version(tensor: torch.Tensor) -> int:
    """Grows with each write. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_accumulating_gradients() -> bool:
    node: Any = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


@contextlib.contextmanager
def on_asking_about_capture(note: Callable[[], None]) -> Iterator[None]:
    """`torch.cuda.is_current_stream_capturing` has no hook, and callers import it by name."""
    module: Any = torch.cuda.graphs
    ask = torch._C._cuda_isCurrentStreamCapturing

    def noting() -> bool:
        note()
        return ask()

    module._cuda_isCurrentStreamCapturing = noting
    try:
        yield
    finally:
        module._cuda_isCurrentStreamCapturing = ask


def is_intercepted() -> bool:
    """Whether a mode, tracer or transform has to see each op."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or (
            torch._C._is_torch_function_mode_enabled()
            and not all(type(mode) is DeviceContext for mode in _function_modes())
        )
    )


def settings() -> Hashable:
    """All of torch's state that changes an op's result. The public getters take microseconds."""
    state = torch._C
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        state._is_torch_function_mode_enabled() and _function_modes()[-1].device,
        state._get_fp32_precision_getter("cuda", "matmul"),
        state._get_fp32_precision_getter("cuda", "conv"),
        state._get_cublas_allow_fp16_reduced_precision_reduction(),
        state._get_cublas_allow_bf16_reduced_precision_reduction(),
        state._get_cublas_allow_fp16_accumulation(),
        state._get_deterministic_algorithms(),
        state._get_cudnn_enabled(),
        state._get_cudnn_deterministic(),
        state._get_flash_sdp_enabled(),
        state._get_mem_efficient_sdp_enabled(),
        state._get_cudnn_sdp_enabled(),
    )
