"""Checks seeded random calls against torch or fp64, with guard bytes around every tensor."""

import collections
import functools
import random
import time
from dataclasses import replace

import torch
from support import assert_same_bits

from trust import calls, oracles, random_cases, workers


def check(case, device):
    memory = calls.memory_for(case)
    result = calls.run(case, memory, device)
    # vadd promises torch's bits on the same GPU; the other oracles are exact on the CPU.
    inputs = memory.place(device)[0] if case.op == "vadd" else memory.originals()
    getattr(oracles, case.op)(case, result, *inputs)
    if case.op == "matmul" and device != "cpu" and case.values != "whole":
        check_promises(case, memory, result, device)


def check_promises(case, memory, result, device):
    """The bits that docs/numerics.md promises of a matmul, where the oracle allows some error."""
    if not case.options["batch_invariant"]:
        assert_same_bits(calls.run(case, memory, device), result)
        return
    (a, b, *addends), out = memory.place(device)
    plain = case.inputs[2:] == (None, None) and not case.options["activation"]
    if case.backend == "triton" and a.dtype != torch.float32 and plain:
        assert_same_bits(result, calls.call(replace(case, backend="cuda"), (a, b), None))
    if min(a.dim(), b.dim()) < 2 or a.shape[-2] < 2:
        return
    # Another layout would cost Triton another compilation, so it only loses some rows.
    m = a.shape[-2]
    rows = slice(*sorted(random.Random(case.seed).sample(range(m + 1), 2)))
    rows = slice(16, None) if case.backend == "triton" else rows

    def cut(x):
        return x if x is None or x.dim() < 2 or x.shape[-2] != m else x[..., rows, :]

    tensors, out = [cut(a), b, *map(cut, addends)], cut(out)
    if case.backend != "triton":
        tensors, out = [x if x is None else x.contiguous() for x in tensors], None
    assert_same_bits(cut(result), calls.call(case, tensors, out))


def check_number(number, device, backend):
    case = random_cases.case(number, device, backend=backend)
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
        cycle, turn = divmod(number // random_cases.FAMILY, len(random_cases.TURNS))
        shares[(cycle + turn) % options.jobs].append(number)
    shards = [workers.Shard(options.logs / f"{i}.log", check, own) for i, own in enumerate(shares)]
    problems = workers.run(shards, began + options.timeout)

    counts = collections.defaultdict(collections.Counter)
    for shard in shards:
        for number, error in zip(shard.items, shard.errors, strict=False):
            op, usual = random_cases.turn_of(number)
            counts[op, backend or usual].update(ran=1, failed=bool(error))
    for (op, name), count in sorted(counts.items()):
        print(f"{op:10}{name:7}{count['ran']:6} ran{count['failed']:6} failed")
    ran, seconds = sum(count["ran"] for count in counts.values()), time.monotonic() - began
    print(f"{ran} of {options.count} cases on {device} in {seconds:.0f} s; --case N repeats one")
    return workers.report(problems, options.logs)
