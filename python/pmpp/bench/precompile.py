"""Compiles the cases' kernels in parallel, before any timing starts."""

import contextlib
import multiprocessing
import os
import random
import signal
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from pmpp.bench.groups import CASES
from pmpp.bench.machine import Machine
from pmpp.bench.run import note

#: More workers spend longer importing torch than they save.
MAX_WORKERS = 14
#: GPU memory that a worker needs for a typical case.
WORKER_BYTES = 5 << 30
#: Fewer cases than this do not repay a worker's start.
CASES_PER_WORKER = 2


@contextlib.contextmanager
def in_background(names: Iterable[str], machine: Machine) -> Iterator[None]:
    """Workers fill the caches on disk while the body runs; all have exited when it is left.

    A worker's failure is printed, and the case then compiles, or fails, when it is measured.
    """
    # Left unset, Inductor moves Triton's cache part-way through a process.
    triton_home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(triton_home, ".triton", "cache"))

    names = [name for name in names if name in CASES and CASES[name].precompile_job(machine)]
    # Neighbours share kernels, which several workers would then compile at once.
    random.Random(0).shuffle(names)
    workers = min(len(names) // CASES_PER_WORKER, _room_for_workers()) if names else 0
    if workers < 2:
        yield
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        with _sigint_blocked():
            jobs = {name: pool.submit(_precompile, name, machine) for name in names}
        yield
        for name, job in jobs.items():
            if error := job.exception():
                note(f"  could not compile {name} ahead: {error!r}")
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _sigint_blocked() -> Iterator[None]:
    """Workers started in the body inherit the mask, so Ctrl-C prints no traceback for each."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _room_for_workers() -> int:
    free_bytes, _ = torch.cuda.mem_get_info()
    return min(MAX_WORKERS, (os.cpu_count() or 1) - 1, free_bytes // WORKER_BYTES)


def _precompile(name: str, machine: Machine) -> None:
    if job := CASES[name].precompile_job(machine):
        with machine.fresh(CASES[name].compiled):
            job(machine)
