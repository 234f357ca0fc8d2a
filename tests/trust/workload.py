"""The stress checks' calls: every op, on corners of fixed tensors of whole numbers."""

import collections
import functools
import itertools
import random

import torch

import pmpp
from pmpp.core.geometry import size_class

OPS = ("vadd", "grayscale", "matmul", "grouped_matmul", "gated_matmul")
WEIGHTS = (1.0, 2.0, 4.0)
_OPTIONS = {"grayscale": {"weights": WEIGHTS}, "gated_matmul": {"activation": "relu"}}
_DEPTH = 136
#: Where the first two of three groups end. The second is empty.
_END = 24


class Workload:
    """Its results are known exactly."""

    def __init__(self, backend, device, seed=0):
        # Over twice as many shapes as any plan cache holds, yet few kernels for Triton to compile.
        rows, columns = (2112, 128) if device != "cpu" else (320, 128)
        self.shapes = [*itertools.product(range(64, rows, 2), range(64, columns + 1, 8))]
        largest = self.shapes.pop()  # It goes first, so that no later call needs more memory.
        random.Random(seed).shuffle(self.shapes)
        # Each class of sizes comes once before any comes again, so the bounded caches of planners'
        # programs are full early, and their filling is not taken for a leak.
        turns = collections.defaultdict(itertools.count)
        self.shapes.sort(
            key=lambda shape: next(turns[size_class(shape[0]), shape[0] % 4, shape[1]])
        )
        self.shapes.insert(0, largest)
        generator = torch.Generator().manual_seed(seed)
        shapes = (rows, columns, 3), (rows, _DEPTH), (3, _DEPTH, columns)
        image, a, b = (torch.randint(4, s, generator=generator).float() for s in shapes)
        x, y, up = image[..., 0], image[..., 1], torch.eye(_DEPTH, columns)
        tensors = {
            "vadd": (x, y, x + y),
            "grayscale": (image, image @ torch.tensor(WEIGHTS)),
            "matmul": (a, b[0], a @ b[0]),
            "grouped_matmul": (a, b, torch.cat([a[:_END] @ b[0], a[_END:] @ b[2]])),
            "gated_matmul": (a, b[0], up, (a @ b[0]) * (a @ up)),
        }
        self._tensors = {
            (op, dtype): [each.contiguous().to(device, dtype) for each in tensors[op]]
            for op in OPS
            for dtype in (torch.float16, torch.float32)
        }
        ends = [[_END, _END, m, 0] for m in range(rows)]
        self._offsets = torch.tensor(ends, dtype=torch.int32, device=device)[:, :3]
        self._backend, self._wrong = backend, torch.zeros((), dtype=torch.int64, device=device)

    def step(self, op, index, repeats=1):
        """Makes `2 * repeats` calls on shape `index`, half with `out=`. It waits for no GPU."""
        m, n = self.shapes[index % len(self.shapes)]
        # An fp32 product needs scratch memory.
        dtype = torch.float32 if op == "matmul" and m % 4 else torch.float16
        *whole, expected = self._tensors[op, dtype]
        options = {**_OPTIONS.get(op, {}), "backend": self._backend}
        function = functools.partial(getattr(pmpp, op), *self._cut(op, whole, m, n), **options)
        results = expected.new_full((2, m, n), torch.nan)
        for _ in range(repeats):
            result = function()
            function(out=results[0])
        results[1] = result
        self._wrong += (results != expected[:m, :n]).sum()

    def verify(self):
        assert not self._wrong, f"{int(self._wrong)} elements were wrong"

    def _cut(self, op, whole, m, n):
        """The inputs that give the result's first `m` rows and `n` columns."""
        if "matmul" not in op:
            return [x[:m, :n] for x in whole]
        inputs = [whole[0][:m], *(x[..., :n] for x in whole[1:])]
        return [*inputs, self._offsets[m]] if op == "grouped_matmul" else inputs
