"""Runs a function while watching its ops, to learn whether a graph could stand for it."""

import contextlib
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pmpp.graphs.results import Result, tensors_in
from pmpp.graphs.signature import NotCapturable, is_capturable
from pmpp.torch_private import graphs as private
from pmpp.torch_private.dispatch import Overload
from pmpp.torch_private.tracers import never_compile

_aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)
_STANCE = threading.Lock()

_BACKWARD = "calls backward(), whose changes to .grad a graph would not repeat"
_STEP = "steps an optimizer, whose settings a graph would freeze"
#: These end capturing the first time, since under gradient accumulation they skip some calls.
TRAINING = (_BACKWARD, _STEP)


class Watch(private.OpWatcher):
    """What one run of a function did."""

    def __init__(self, given: Sequence[torch.Tensor], is_captured: bool) -> None:
        super().__init__()
        #: The first thing that no graph can repeat. In a capture, it ends the run.
        self.obstacle: str | None = None
        self.device = given[0].device if given else None
        #: Tensors that were used, but neither given nor made, each with its version at first use.
        self.outsiders: list[tuple[torch.Tensor, int]] = []
        self.modules: dict[int, torch.nn.Module] = {}
        #: The ops in order, and apart from them the Python numbers that they were given.
        self.ops: list[Any] = []
        self.numbers: list[str] = []
        #: Whether a seed may have been set unnoticed, since the generator had just been seeded.
        self.may_seed = False
        self._given, self._is_captured = given, is_captured
        #: Whether the function asked if it was being captured, and so may read no value then.
        self._may_adapt = False
        self._thread = threading.get_ident()
        self._known = weakref.WeakValueDictionary({id(tensor): tensor for tensor in given})
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._generator = None if is_captured else _generator_state(self.device)
        self._is_fresh = self._generator is not None and self._generator[1] == 0

    def run(self, function: Callable[[], Any]) -> Any:
        with _uncompiled(), self._hooks(), self:
            value = function()
        self._check_generator()
        return value

    def take_apart(self, value: Any) -> Result:
        return Result(value, self._given, self._is_made)

    def has_kept_tensors(self, result: Result) -> bool:
        """Whether a tensor that the function made lives on, other than in `result`."""

        def is_kept() -> bool:
            returned = {id(tensor.untyped_storage()) for tensor in result.made}
            return bool({*self._made} - returned) or any(map(self._is_made, self._known.values()))

        for release in torch.clear_autocast_cache, gc.collect:
            if not is_kept():
                return False
            release()
        return is_kept()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle is not None:
            return op(*args, **kwargs)
        leaves = private.flatten((args, kwargs))[0]
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if obstacle := self._obstacle_in(op, inputs, kwargs):
            self._refuse(obstacle)
            return op(*args, **kwargs)
        self.ops.append(op)
        self.numbers += [repr(leaf) for leaf in leaves if isinstance(leaf, int | float | complex)]
        if op is _aten.lift_fresh.default:
            self.numbers += [repr(args[0].item())] if args[0].numel() else []
            self._known[id(args[0])] = args[0]
            return args[0]

        for tensor in inputs:
            if id(tensor) not in self._known and not self._is_made(tensor):
                self.outsiders.append((tensor, private.version(tensor)))
                self._known[id(tensor)] = tensor
        if is_random := torch.Tag.nondeterministic_seeded in op.tags:
            self._check_generator()
        may_adapt = self._may_adapt  # An op that asks about a capture must not set the flag.
        value = op(*args, **kwargs)
        self._may_adapt = may_adapt
        if is_random and self._generator is not None:
            self._generator = _generator_state(self.device)
            self.may_seed |= self._is_fresh and self._generator != (torch.cuda.initial_seed(), 0)
        self._note_outputs(op, inputs, tensors_in(value))
        return value

    def _obstacle_in(self, op: Any, inputs: list[torch.Tensor], kwargs: Any) -> str | None:
        if not isinstance(op, Overload):  # A higher-order op, whose work no mode sees.
            return f"calls {op.name()}, whose work cannot be followed"
        if private.is_accumulating_gradients():
            return _BACKWARD
        if op is _aten.lift_fresh.default:  # A literal, from `torch.tensor` or a list of indices.
            is_number = inputs[0].dim() == 0 and inputs[0].is_cpu
            return None if is_number or not inputs[0].numel() else "makes a tensor from Python data"
        for tensor in inputs:
            if not is_capturable(tensor) and id(tensor) not in self._known:
                return f"uses {_kind(tensor)} (in {op})"
        if (
            op is _aten._to_copy.default
            and kwargs.get("device", inputs[0].device) != inputs[0].device
        ):
            return f"copies a tensor from {inputs[0].device} to {kwargs['device']}"
        if not self._may_adapt and _reads_values(op, inputs, kwargs):
            return f"reads a tensor's value on the host (through {op})"
        return None

    def _note_outputs(self, op: Any, inputs: list[torch.Tensor], outputs: list[Any]) -> None:
        # An op on the GPU may have a small result on the CPU too, as attention has its seed.
        on_gpu = [*filter(is_capturable, outputs)]
        if outputs and not on_gpu:
            self._refuse(f"makes {_kind(outputs[0])} (in {op})")
        used = {id(tensor.untyped_storage()) for tensor in inputs}
        self._known.update({id(tensor): tensor for tensor in outputs})
        for tensor in on_gpu:
            self.device = self.device or tensor.device
            if tensor.device != self.device:
                self._refuse(f"works on both {self.device} and {tensor.device}")
            if id(storage := tensor.untyped_storage()) not in used:
                self._made[id(storage)] = storage

    def _is_made(self, tensor: torch.Tensor) -> bool:
        return is_capturable(tensor) and id(tensor.untyped_storage()) in self._made

    def _check_generator(self) -> None:
        if self._generator is not None and self._generator != _generator_state(self.device):
            self._refuse("sets the state of the random generator")

    def _refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        if self._is_captured:
            raise NotCapturable(self.obstacle)

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        def on_module(module: torch.nn.Module, args: Any) -> None:
            if threading.get_ident() == self._thread:
                self.modules[id(module)] = module

        def on_step(*_: Any) -> None:
            if threading.get_ident() == self._thread:
                self._refuse(_STEP)

        def on_question() -> None:
            if threading.get_ident() == self._thread:
                self._may_adapt = not self._is_captured

        on_module.only_observes = True  # type: ignore[attr-defined]
        with (
            torch.nn.modules.module.register_module_forward_pre_hook(on_module),
            register_optimizer_step_pre_hook(on_step),
            private.on_asking_about_capture(on_question),
        ):
            yield


never_compile(Watch.__torch_dispatch__)


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Dynamo would never again compile code that it had once met under a dispatch mode."""
    with contextlib.ExitStack() as stack:
        # The stance is the process's, so only one run at a time may set and restore it.
        if "torch._dynamo" in sys.modules and _STANCE.acquire(blocking=False):
            stack.callback(_STANCE.release)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _reads_values(op: Any, inputs: list[torch.Tensor], kwargs: Any) -> bool:
    """Whether `op` surely reads values on the host. One that is missed fails the capture."""
    if not any(map(is_capturable, inputs)):
        return False
    if op is _aten.index.Tensor:
        return any(index.dtype in _MASKS for index in inputs[1:])
    if op is _aten.one_hot.default or kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _kind(tensor: torch.Tensor) -> str:
    if not tensor.is_cuda:
        return f"a tensor on {tensor.device}"
    return f"a tensor that is not plain dense memory, a {type(tensor).__name__} of {tensor.layout}"


def _generator_state(device: torch.device | None) -> tuple[int, int] | None:
    if not torch.cuda.is_initialized():
        return None
    generator = torch.cuda.default_generators[
        device.index if device else torch.cuda.current_device()
    ]
    return generator.initial_seed(), generator.get_offset()
