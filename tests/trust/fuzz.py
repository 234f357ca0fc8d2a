"""Checks seeded random calls against torch or fp64, with guard bytes around every tensor."""

import collections
import functools
import random
import time
from dataclasses import replace

import torch

from pmpp.core.card import card_of
from trust import calls, random_cases, workers
from trust.draws import FAMILY
from trust.ops import TRIALS


def check(case, device, guarded=True):
    """Runs `case`, and judges its result and the memory around it."""
    trial = TRIALS[case.op]
    memory = calls.memory_for(case, trial.values, guarded)
    if trial.derive:
        trial.derive(case, *memory.originals())
    result = calls.run(case, memory, device)
    # vadd promises torch's bits on the same GPU, and a large oracle is quicker there.
    is_large = guarded and memory.bytes > 1 << 19
    inputs = memory.place(device)[0] if case.op == "vadd" or is_large else memory.originals()
    trial.judge(case, result, *inputs)
    if trial.promises and guarded and device != "cpu" and case.values != "whole":
        trial.promises(replace(case, card=None), memory, result, device)


def on_any_card(case):
    """A third of the CUDA cases are planned for a few SMs.

    A small problem then takes the tiles and the many waves of a large one, and must keep its bits.
    """
    if case.backend != "cuda" or not case.options.get("batch_invariant", True) or case.seed % 3:
        return case
    few = random.Random(case.seed).choice([4, 6, 12, 30])
    return replace(case, card=replace(card_of(torch.device("cuda", 0)), num_sms=few))


def check_number(number, device, backend):
    case = on_any_card(random_cases.case(number, device, backend=backend))
    try:
        check(case, device)
    except Exception:
        print(repr(case))
        raise


def main(arguments):
    parser = workers.parser_for("fuzz", __doc__, seconds=3600)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--case", type=int, action="append", help="run only this, in this process")
    options = parser.parse_args(arguments)
    device, backend = ("cuda", None) if torch.cuda.is_available() else ("cpu", "torch")
    check = functools.partial(check_number, device=device, backend=backend)
    if options.case:
        for number in options.case:
            check(number)
        print("passed")
        return 0

    workers.build_once([backend or "cuda"])
    shares, began = [[] for _ in range(options.jobs)], time.monotonic()
    for number in range(options.first, options.first + options.count):
        # A family stays in one process, and each process gets as many of each op and back end.
        cycle, turn = divmod(number // FAMILY, len(random_cases.TURNS))
        shares[(cycle + turn) % options.jobs].append(number)
    shards = [workers.Shard(options.logs / f"{i}.log", check, own) for i, own in enumerate(shares)]
    problems = workers.run(shards, began + options.timeout)

    counts = collections.defaultdict(collections.Counter)
    for shard in shards:
        for number, (error, seconds) in zip(shard.items, shard.outcomes, strict=False):
            op, usual = random_cases.turn_of(number)
            counts[op, backend or usual].update(ran=1, failed=bool(error), seconds=seconds)
    for (op, name), count in sorted(counts.items()):
        figures = "{ran:6} ran{failed:6} failed{seconds:6.0f} s".format_map(count)
        print(f"{op:24}{name:7}{figures}")
    ran, seconds = sum(count["ran"] for count in counts.values()), time.monotonic() - began
    print(f"{ran} of {options.count} cases on {device} in {seconds:.0f} s; --case N repeats one")
    return workers.report(problems, options.logs)
