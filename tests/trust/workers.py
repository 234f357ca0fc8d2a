"""Runs checks in fresh processes, and carries on after one fails, crashes or hangs."""

import argparse
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch

_HERE = Path(__file__).resolve().parent


def parser_for(command, description, seconds, jobs=True):
    parser = argparse.ArgumentParser(f"python tests/trust {command}", description=description)
    if jobs:
        parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--logs", type=Path, default=Path("build", command), metavar="FOLDER")
    parser.add_argument("--timeout", type=float, default=seconds, help="seconds, for the whole run")
    return parser


def build_once(backends):
    """Builds the CUDA back end here, so that no worker's time limit has to cover it."""
    if "cuda" in backends:
        from pmpp.native import build

        build.load()


class Shard:
    """Calls `check(item)` for each of `items`, in a process that is restarted if it dies."""

    def __init__(self, log, check, items, wrapper=(), **environment):
        self.log, self.check, self.items = Path(log), check, list(items)
        #: For each item done: None or what went wrong, and the seconds that it took.
        self.outcomes = []
        #: The exit status of each process.
        self.statuses = []
        self.seconds = 0
        self._job, self._results = (self.log.with_suffix(end) for end in (".job", ".results"))
        self._command = [*wrapper, sys.executable, str(_HERE), "workers", str(self._job)]
        self._environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
        self._process = None
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")

    @property
    def errors(self):
        return [error for error, _ in self.outcomes]

    def problems(self):
        done = zip(self.items, self.errors, strict=False)
        found = [f"{self.log.stem}: {item}: {error}" for item, error in done if error]
        if left := self.items[len(self.errors) :]:
            found.append(f"{self.log}: timed out or gave up with {len(left)} left, at {left[0]}")
        elif self.errors and self.statuses[-1] and not self.errors[-1]:
            found.append(f"{self.log}: exit status {self.statuses[-1]}")
        return found

    def start(self):
        self._job.write_bytes(pickle.dumps((self.check, self.items[len(self.errors) :])))
        self._results.write_text("")
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )

    def is_running(self, patience):
        """Restarts the process after the item that it died on, or spent `patience` seconds on."""
        if self._process is None:
            return False
        hung = time.time() - self._results.stat().st_mtime > patience
        if not hung and self._process.poll() is None:
            return True
        done = self.stop()
        if len(self.errors) < len(self.items) and (
            hung or not done or self.statuses[-1] != _SPOILT
        ):
            cause = f"hung for {patience:g} s" if hung else f"exit status {self.statuses[-1]}"
            self.outcomes.append((f"{cause}; see {self.log}", 0))
        if len(self.errors) < len(self.items) and len(self.statuses) < _MOST_STARTS:
            self.start()
        return self._process is not None

    def stop(self):
        """Ends the process if there is one, and gives the number of items that it finished."""
        if self._process is None:
            return 0
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self.statuses.append(self._process.wait())
        self._process = None
        lines = self._results.read_text().split("\n")[:-1]
        self.outcomes += map(json.loads, lines)
        self._job.unlink()
        self._results.unlink()
        return len(lines)


#: A worker's exit status after an error that leaves its CUDA context unusable.
_SPOILT = 75
#: A shard that dies more often than this has shown enough.
_MOST_STARTS = 8


def run(shards, deadline, patience=90, watch=lambda: None):
    """Runs `shards` side by side until `time.monotonic()` is `deadline`; gives what went wrong.

    `watch` is called again and again meanwhile.
    """
    shards, began = [shard for shard in shards if shard.items], time.monotonic()
    try:
        for shard in shards:
            shard.start()
        running = shards
        while running and time.monotonic() < deadline:
            time.sleep(0.1)
            watch()
            for shard in running:
                shard.seconds = time.monotonic() - began
            running = [shard for shard in running if shard.is_running(patience)]
    finally:
        for shard in shards:
            shard.stop()
    return [problem for shard in shards for problem in shard.problems()]


def report(problems, folder):
    """Prints the first of `problems`, saves them all, and gives the command's exit status."""
    path = Path(folder, "failures.txt")
    path.write_text("".join(f"{problem}\n" for problem in problems))
    for problem in problems[:30]:
        print(problem[:400])
    print(f"FAILED: {len(problems)} problems, listed in {path}" if problems else "passed")
    return int(bool(problems))


def _context_works():
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def main(arguments):
    """The worker's side."""
    job = Path(arguments[0])
    check, items = pickle.loads(job.read_bytes())
    with job.with_suffix(".results").open("w") as results:
        for item in items:
            error, began = None, time.monotonic()
            try:
                check(item)
            except Exception as failure:
                print(f"{item} failed:\n{traceback.format_exc()}", flush=True)
                error = f"{type(failure).__name__}: {failure}"
            print(json.dumps([error, time.monotonic() - began]), file=results, flush=True)
            if error and not _context_works():
                return _SPOILT
    return 0
