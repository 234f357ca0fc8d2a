"""Which config a call gets: the default, a saved one, or one that is searched for now."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from pmpp.core.backends import warn_once
from pmpp.core.card import Card, card_of
from pmpp.core.op import Op
from pmpp.core.triton import Config, Kernel
from pmpp.tuning import timers
from pmpp.tuning.scratch import Scratch
from pmpp.tuning.search import Search
from pmpp.tuning.space import admitted, prepare, space_of
from pmpp.tuning.table import Entries, Table, Unusable

#: Each op's entries as they were first read, with what this process has tuned or given up on since.
_known: dict[tuple[Table, str], Entries] = {}
_reading = threading.RLock()
# One search at a time, or each would spoil the other's timings.
_searching = threading.Lock()


def setting() -> bool | None:
    """PMPP_AUTOTUNE: True tunes new buckets, False ignores tables, and None only reads them."""
    value = os.environ.get("PMPP_AUTOTUNE", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"pmpp: PMPP_AUTOTUNE is {value!r}; it must be 0, 1 or unset")
    return value == "1" if value else None


def kernel_for(
    op: Op,
    problem: object,
    out: torch.Tensor,
    inputs: Sequence[torch.Tensor | None],
    options: Mapping[str, Any],
) -> tuple[Kernel, bool]:
    """A call's kernel, and whether to keep it: not if a capture has put off its tuning."""
    tunes, device = setting(), out.device
    card = card_of(device)
    default = prepare(op, problem, card)  # Refuses what no config can serve.
    if tunes is False:
        return default, True
    table = Table.of(device)
    entries = _entries(table, op)
    bucket = space_of(op).bucket(problem, card) if tunes or entries else None
    if bucket is None:
        return default, True
    if tunes and bucket not in entries and _can_time():
        if _is_capturing(device):
            return default, False
        with _searching:
            if bucket not in entries:
                scratch = partial(Scratch, out, inputs, options, device)
                entries[bucket] = _tune(table, op, bucket, problem, card, scratch)
    config = entries.get(bucket)
    if config is None or not admitted(op, problem, card, [config]):
        return default, True
    return _with_fallback(prepare(op, problem, card, config), default, table), True


def summary() -> str:
    """One line on the table that the Triton back end would use on the current card."""
    try:
        tunes = setting()
    except ValueError as error:
        return str(error).removeprefix("pmpp: ")
    if tunes is False:
        return "default configs, since PMPP_AUTOTUNE is 0"
    try:
        table = Table.of(torch.device("cuda", torch.cuda.current_device()))
    except (ImportError, RuntimeError, AssertionError):  # The last is torch's for a CPU build.
        return "no table, since that needs a GPU and Triton"
    later = "new buckets are tuned at first use" if tunes else "`pmpp tune` makes one"
    try:
        entries = [each for section in table.sections().values() for each in section.values()]
    except Unusable as error:
        return f"default configs; {table.path} is ignored, since {error}"
    if not entries:
        return f"default configs, since this card and Triton have no table; {later}"
    faster = sum(config is not None for config in entries)
    line = f"{table.path}, with a faster config for {faster} of {len(entries)} buckets"
    return f"{line}; {later}" if tunes else line


def _entries(table: Table, op: Op) -> Entries:
    with _reading:
        if (table, op.name) not in _known:
            _known[table, op.name] = {}
            try:
                _known[table, op.name].update(table.read(op))
            except Unusable as error:
                warn_once(f"ignoring the tuning table {table.path}, since {error}")
        return _known[table, op.name]


def _can_time() -> bool:
    from triton import knobs

    return not knobs.runtime.interpret


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _tune(
    table: Table, op: Op, bucket: str, problem: object, card: Card, scratch: Callable[[], Scratch]
) -> Config:
    with contextlib.suppress(Unusable, KeyError):
        return table.read(op)[bucket]  # Another process has tuned it meanwhile.
    print(f"pmpp: tuning {op.name} for {bucket}, once", file=sys.stderr)
    try:
        config = Search(op, problem, card, scratch()).run(timers.in_bursts).config
    except torch.OutOfMemoryError:
        warn_once(f"too little GPU memory to tune {op.name} for {bucket}; using the default config")
        return None
    try:
        table.add(op, bucket, config)
    except Unusable as error:
        warn_once(f"tuning lasts only for this process: {table.path} is not saved, since {error}")
    return config


def _with_fallback(tuned: Kernel, default: Kernel, table: Table) -> Kernel:
    """A saved config was proven on another problem of its bucket, and may not compile for this."""
    from triton.errors import TritonError

    kernel = tuned

    def launch(*tensors: object, **options: object) -> None:
        nonlocal kernel
        try:
            kernel(*tensors, **options)
        except torch.OutOfMemoryError:
            raise  # It says nothing about the config.
        # A failed compiler pass raises a plain RuntimeError. Both come before `out` is written.
        except (TritonError, RuntimeError) as error:
            kernel = default
            reason = type(error).__name__
            warn_once(f"a config in {table.path} fails ({reason}); using the default")
            default(*tensors, **options)

    return launch
