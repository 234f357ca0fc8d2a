"""The kernels that run on real tensors.

Once `csrc/bindings` serves an op, it takes every call on CUDA tensors. It asks `planning` about
each new signature, and hands a call back to the kernels here if no plan can serve it.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from pmpp.core import backends
from pmpp.core.call import Call
from pmpp.core.op import Op
from pmpp.core.triton import Chooser
from pmpp.registration import autocast, launches, planning
from pmpp.torch_private.dispatch import call_at_key
from pmpp.torch_private.tensors import is_differentiated, mark_written

_Tensors = Sequence[torch.Tensor | None]

#: The dispatch key at which `csrc/bindings` registers its kernel.
BINDING_KEY = torch.DispatchKey.CUDA

_binding_lock = threading.Lock()
#: The ops that `csrc/bindings` serves. Once there is one, its library is loaded.
_bound: set[str] = set()


class Kernels:
    """The kernels of one op's overloads. `choose` picks among a Triton back end's configs."""

    def __init__(self, op: Op, choose: Chooser | None = None) -> None:
        self._op, self._choose = op, choose
        self._packet = getattr(torch.ops.pmpp, op.name)
        self._launches: OrderedDict[Hashable, launches.Launch] = OrderedDict()

    def default(self, *args: torch.Tensor | None, **kwargs: Any) -> Any:
        return self._run(args, kwargs, None)

    def out(self, *args: torch.Tensor | None, out: torch.Tensor | None, **kwargs: Any) -> Any:
        if out is None:
            return self._packet.default(*args, **kwargs)
        for tensor in (*args, out):
            if tensor is not None and is_differentiated(tensor):
                Call.bind(self._op, args, kwargs).refuse_gradients(out)
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                f"pmpp.{self._op.name}: out is an inference tensor, "
                "which can be written only in inference mode"
            )
        return self._run(args, kwargs, out)

    def into(self, *args: torch.Tensor | None, out: torch.Tensor, **kwargs: Any) -> None:
        self._run(args, kwargs, out, traced=True)

    def refuse(
        self, *args: torch.Tensor | None, out: torch.Tensor | None = None, **kwargs: Any
    ) -> None:
        """For dispatch keys whose tensors never pass the checks."""
        Call.bind(self._op, args, kwargs).check(out)

    def _run(
        self,
        args: _Tensors,
        kwargs: Mapping[str, Any],
        out: torch.Tensor | None,
        traced: bool = False,
    ) -> Any:
        try:
            key = launches.signature(args, kwargs, out)
        except RuntimeError:  # A tensor with no strides or no address, which `check` can name.
            Call.bind(self._op, args, kwargs).check(out)
            raise
        launch = self._launches.get(key)
        if launch and out is not None and (overlaps := launch.overlaps(args, out)):
            launch = self._launches.get((key, overlaps))
        if launch is None:
            return self._check_and_run(key, args, kwargs, out, traced)
        if type(launch) is launches.TritonLaunch and _bound:
            self._bind()  # Another op has loaded the bindings since this launch was prepared.
        return launch(args, kwargs, out if out is None else mark_written(out))

    def _check_and_run(
        self,
        key: Hashable,
        args: _Tensors,
        kwargs: Mapping[str, Any],
        out: torch.Tensor | None,
        traced: bool,
    ) -> Any:
        op, call = self._op, Call.bind(self._op, args, kwargs)
        results = call.results(out)
        if out is not None and not traced:
            call.refuse_clash(out)
        elif out is not None and call.clash(out):
            # A compiler may give `out` the memory of an input that it no longer needs. The traced
            # call means "read, then write", so that is no error.
            return mark_written(out).copy_(self._run(args, kwargs, None))
        device, backend = results[0].device, call.choose_backend(results)
        if backend is None:
            return op.target(results) if out is None else mark_written(out)

        def prepare(name: str) -> launches.Launch | None:
            if name == "torch":
                return launches.FormulaLaunch(call, results, out)
            if name == "triton":
                return launches.TritonLaunch(call, results, out, self._choose)
            if op.name in _bound:  # The bindings handed the call back; the planner raises why.
                planning.cuda_plan(call, op.target(results, out), device)
            return None

        launch = self._launches.get(key)
        launch = launch or backends.first_that_serves(op, call.backend, backend, device, prepare)
        if launch is None:
            return self._run_in_binding(args, kwargs, out, traced)
        if launch.is_final:
            self._keep(key, launch)
            if out is not None and (overlaps := launch.overlaps(args, out)):
                self._keep((key, overlaps), launch)  # This overlap with `out` is allowed too.
        is_triton = isinstance(launch, launches.TritonLaunch)
        if is_triton and (_bound or backends.load_bindings(call.backend, device)):
            self._bind()  # From the next call on, C++ launches the kernels.
        return launch(args, kwargs, out if out is None else mark_written(out))

    def _keep(self, key: Hashable, launch: launches.Launch) -> None:
        self._launches[key] = launch
        while len(self._launches) > launches.CAPACITY:
            self._launches.popitem(last=False)

    def _bind(self) -> None:
        """Gives this op's CUDA dispatch keys to `csrc/bindings`."""
        if self._op.name in _bound:
            return
        with _binding_lock:
            if self._op.name not in _bound:
                torch.ops.pmpp._serve(self._op.name, autocast.table(self._op))
                _bound.add(self._op.name)

    def _run_in_binding(
        self, args: _Tensors, kwargs: Mapping[str, Any], out: torch.Tensor | None, traced: bool
    ) -> Any:
        self._bind()
        if out is None:
            return call_at_key(self._packet.default, BINDING_KEY, *args, **kwargs)
        into = getattr(torch.ops.pmpp, f"_{self._op.name}_into").default
        call_at_key(into if traced else self._packet.out, BINDING_KEY, *args, **kwargs, out=out)
        return out
