"""Turns PyTorch's own samples of an op into batches, and finds the rows whose bits follow them.

The samples are tiny, and do not say which axis is a batch. So each is stretched in a few ways, and
tried on the CPU, where a bad index only raises. An op treats rows apart if a row has about the same
result alone as in a batch there.
"""

import contextlib
import functools
import itertools
import sys
import types
import unittest
import warnings
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from pmpp.core.unrouted import unrouted

#: The length of a stretched axis, by how many of a tensor's axes are stretched.
LENGTHS = {1: 1028, 2: 48, 3: 12}
BATCHES = 2, 17, 300
MOST_ROW_ELEMENTS = 1 << 16
_REFUSALS = RuntimeError, TypeError, ValueError, IndexError


@functools.cache
def op_infos():
    # The samples' module imports this package for a base class that they do not use.
    sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))
    # The import would forbid the rest of the process to set `torch.backends` flags.
    with warnings.catch_warnings(), torch.backends.__allow_nonbracketed_mutation():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db}


def _misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


LAYOUTS = {
    "dense": lambda x: x,
    "misaligned": _misaligned,
    "sliced": lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] + 1)[..., 1:].copy_(x),
    "second axis last": lambda x: (
        x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x
    ),
    "first axis last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
}


class Trial(NamedTuple):
    """A call, as the flat list of its arguments."""

    function: object
    leaves: list
    spec: object
    #: The places in `leaves` of the tensors whose first axis is the batch.
    batched: tuple = ()

    def __call__(self, rows=1, layout="dense"):
        """The results. The first row of the arguments is last in the batch."""
        leaves = [x.clone() if _is_dense(x) else x for x in self.leaves]  # Some ops write to them.
        for at in self.batched:
            x = leaves[at]
            leaves[at] = LAYOUTS[layout](
                x[torch.arange(rows - 1, -1, -1, device=x.device) % len(x)]
            )
        x, args, kwargs = self.spec.unflatten(leaves)
        return [t for t in tree_leaves(self.function(x, *args, **kwargs)) if _is_dense(t)]

    def to(self, device, dtype):
        def move(x):
            if isinstance(x, torch.Tensor):
                return x.to(device, dtype if x.dtype == torch.float32 else None)
            return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x

        return self._replace(leaves=[*map(move, self.leaves)])

    def __str__(self):
        return str([[*x.shape] if isinstance(x, torch.Tensor) else x for x in self.leaves])


def _is_dense(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def _stretched(trial, size, axes):
    """Each of `axes` that has `size` gets longer, and so does that number among the arguments."""

    def chosen(at, x):
        wanted = (
            range(x.dim())
            if axes is None
            else [a % x.dim() for a in axes if -x.dim() <= a < x.dim()]
        )
        return [a for a in wanted if x.shape[a] == size and (a or at not in trial.batched)]

    tensors = {at: x for at, x in enumerate(trial.leaves) if _is_dense(x)}
    length = LENGTHS.get(max(len(chosen(*each)) for each in tensors.items()), size)
    leaves = [length if type(x) is int and x == size and axes is None else x for x in trial.leaves]
    for at, x in tensors.items():
        for axis in chosen(at, x):
            x = x.index_select(axis, torch.arange(length) % size)
        leaves[at] = x * (1 - torch.rand(x.shape) / 8).to(x.dtype) if x.is_floating_point() else x
    return trial._replace(leaves=leaves)


def _on_cpu(trial, rows=1):
    """The results, or None if the op refuses the call."""
    if any(_is_dense(x) and x.numel() > 8 * MOST_ROW_ELEMENTS for x in trial.leaves):
        return None
    try:
        results = trial(rows)
    except (*_REFUSALS, AssertionError):
        return None
    sizes = [x.numel() for x in results] + [trial.leaves[at][0].numel() for at in trial.batched]
    return results if max(sizes, default=0) <= rows * MOST_ROW_ELEMENTS else None


def _last_rows(results, alone, rows):
    """The part of each result that belongs to the last row, or None if its shape does not say."""
    fits = len(results) == len(alone) and all(
        one.dim() and x.shape == (rows * len(one), *one.shape[1:])
        for x, one in zip(results, alone, strict=True)
    )
    return [x[-len(one) :] for x, one in zip(results, alone, strict=True)] if fits else None


def _treats_rows_apart(trial):
    alone, together = _on_cpu(trial), _on_cpu(trial, 3)
    if not alone or not together or not (rows := _last_rows(together, alone, 3)):
        return False
    return all(
        torch.allclose(x, one, rtol=1e-3, atol=1e-3, equal_nan=True)
        for x, one in zip(rows, alone, strict=True)
    )


def trial_of(function, sample):
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    return Trial(function, leaves, spec).to("cpu", torch.float32)


def trials(function, samples, name=""):
    """A few forms of each sample: with a batch axis if it has one, and else without."""
    for sample in samples:
        plain = trial_of(function, sample)
        tensors = {at: x for at, x in enumerate(plain.leaves) if _is_dense(x) and x.dim()}
        x = next(iter(tensors.values()))
        alike = tuple(at for at, other in tensors.items() if len(other) == len(x))
        same_rank = tuple(at for at in alike if tensors[at].dim() == x.dim())
        forms = [
            plain._replace(batched=each)
            for each in dict.fromkeys(
                [alike, same_rank, *zip(tensors)][: 3 if "conv" in name else 4]
            )
        ]
        ways = (x.shape[-1], [-1]), (x.shape[min(1, x.dim() - 1)], [1]), (x.shape[-1], None)
        batches = filter(_treats_rows_apart, forms) if x.dim() > 1 else ()
        base = next(iter(batches), plain)
        is_fit = _treats_rows_apart if base.batched else _on_cpu
        longer = {str(each): each for each in (_stretched(base, *way) for way in ways)}
        yield from [*filter(is_fit, longer.values())] or filter(is_fit, [base])


def samples_of(info, most):
    """Some of the op's samples that have the most axes, spread evenly."""

    def rank(sample):
        tensors = [
            x for x in tree_leaves((sample.input, sample.args)) if isinstance(x, torch.Tensor)
        ]
        is_fit = tensors and all(_is_dense(x) and 0 < x.numel() < 20_000 for x in tensors)
        return min(tensors[0].dim(), 3) if is_fit else 0

    every = sorted(itertools.islice(info.sample_inputs("cpu", torch.float32), 200), key=rank)[::-1]
    every = [each for each in every if rank(each) >= max(min(rank(every[0]), 2), 1)]
    return every[:: -(-len(every) // most) or 1]


def _agree(results, expected):
    return all(
        x.shape == y.shape and (torch.equal(x, y) or torch.allclose(x, y, 0, 0, equal_nan=True))
        for x, y in zip(results, expected, strict=True)
    )


def on_gpu(trial, rows=1, layout="dense"):
    """The results, or None if torch refuses this dtype, size or layout also outside the mode."""
    try:
        return trial(rows, layout)
    except _REFUSALS:
        with contextlib.suppress(*_REFUSALS), unrouted():
            trial(rows, layout)
            raise AssertionError(f"only the mode refuses {trial}") from None
    return None


def difference(trial):
    """What changes the bits of `trial`, or None."""
    first, alone = on_gpu(trial, BATCHES[-1]), on_gpu(trial)
    if first and not _agree(trial(BATCHES[-1]), first):
        return "a second run"
    ways = [*itertools.product(BATCHES, ["dense"]), *itertools.product((1, 17), [*LAYOUTS][1:])]
    for rows, layout in ways if alone and trial.batched else ():
        found = _last_rows(on_gpu(trial, rows, layout) or [], alone, rows)
        if found and not _agree(found, alone):
            return f"a batch of {rows}, {layout}"
    return None
