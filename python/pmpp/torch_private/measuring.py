"""What the benchmark needs in order to measure fairly. The compiler is imported only on demand."""

import contextlib
from collections.abc import Iterator

import torch

#: Keeps the GPU busy for a number of cycles, and touches no memory. No public op does that.
spin = torch.cuda._sleep


@contextlib.contextmanager
def steady_compiler() -> Iterator[None]:
    """These settings have no public form.

    The autograd cache can serve aligned inputs with code for misaligned ones, or the reverse. A
    pool of compile workers would compete with the host timer.
    """
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    with autograd.patch(enable_autograd_cache=False), inductor.patch(compile_threads=1):
        yield
