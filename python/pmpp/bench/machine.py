"""All that the benchmark asks of the GPU and the compiler. Tests substitute a tiny CPU version."""

import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pmpp.bench import timing
from pmpp.catalog import OPS
from pmpp.core import backends
from pmpp.torch_private.measuring import steady_compiler

#: The back ends of pmpp that can be timed. Every other contender is a peer.
OURS = ("cuda", "triton", "auto")


@dataclass(frozen=True)
class Machine:
    backends: tuple[str, ...] = OURS
    #: Whether to time compiled torch.
    compiled: bool = True

    device = "cuda"
    timers = timing

    def size(self, size: int) -> int:
        """The size at which to run a dimension of a case."""
        return size

    def random(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return self.values([self.size(size) for size in shape], dtype)

    def values(self, sizes: list[int], dtype: torch.dtype, device: str = "") -> torch.Tensor:
        """Standard normal floats, or integers uniform over a byte's range, at exact sizes."""
        if dtype.is_floating_point:
            return torch.randn(sizes, dtype=dtype, device=device or self.device)
        return torch.randint(256, sizes, dtype=dtype, device=device or self.device)

    def behind_auto(self, op_name: str) -> str:
        """The back end that "auto" runs."""
        op = OPS[op_name]
        return backends.choose(op, "auto", torch.empty(0, device=self.device).device)

    def compile(self, function: Callable[..., Any], backend: str = "inductor") -> Any:
        """Compiles for exact shapes. A graph break raises, so eager code is never timed."""
        return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)

    @contextmanager
    def fresh(self, compiles: bool = True) -> Iterator[None]:
        """Surrounds a case, so that it inherits no compiled code or random state."""
        timing.release()
        torch.manual_seed(0)
        if not compiles:
            yield
            return
        torch.compiler.reset()
        with steady_compiler():
            yield

    def extra_bytes(self, call: timing.Call) -> int:
        """The peak of what `call` requests from the allocator."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def card(self) -> dict[str, Any]:
        if not torch.cuda.is_available():
            return {"name": f"{platform.machine()} CPU"}
        found = torch.cuda.get_device_properties(torch.cuda.current_device())
        # The clock is in kHz, the width in bits, and both edges of the clock carry data.
        clock, width = (getattr(found, n, 0) for n in ("memory_clock_rate", "memory_bus_width"))
        return {
            "name": found.name,
            "capability": f"{found.major}.{found.minor}",
            "multiprocessors": found.multi_processor_count,
            "peak_bytes_per_second": 2 * 1000 * clock * width // 8 or None,
        }


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")


def versions() -> dict[str, str | None]:
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        **{name: _version(name) for name in ("pmpp", "triton", "torchvision", "transformers")},
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
