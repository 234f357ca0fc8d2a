"""How a matmul call becomes a problem."""

import pytest
import torch
from support.matmul import problem_of

from pmpp.problems.matmul import Matrices

E = torch.empty


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ((E(4), E(4)), (1, 1, 4, ())),
        ((E(2, 3, 5, 4), E(4, 6)), (30, 6, 4, ())),
        ((E(2, 3, 1, 4), E(4, 6)), (6, 6, 4, ())),
        ((E(3, 5, 4), E(4)), (15, 1, 4, ())),
        ((E(4), E(3, 4, 6)), (1, 6, 4, (3,))),
        ((E(3, 8, 4)[:, :5], E(4, 6)), (5, 6, 4, (3,))),
        ((E(2, 3, 5, 4), E(2, 3, 4, 6)), (5, 6, 4, (6,))),
        ((E(2, 3, 5, 4), E(2, 1, 4, 6)), (15, 6, 4, (2,))),
        ((E(2, 1, 5, 4), E(3, 4, 6)), (5, 6, 4, (3, 2))),
        ((E(3, 5, 4), E(4, 6), E(6)), (15, 6, 4, ())),
        ((E(3, 5, 4), E(4, 6), E(5, 6)), (5, 6, 4, (3,))),
        ((E(3, 5, 4), E(4, 6), None, E(3, 1, 6)), (5, 6, 4, (3,))),
    ],
)
def test_sizes_after_folding(tensors, expected):
    problem = problem_of(*tensors)
    assert (problem.m, problem.n, problem.k, problem.batch) == expected


def test_strides_of_a_vector_times_a_transposed_batch():
    problem = problem_of(E(9)[1::2], E(3, 6, 4).mT, E(3, 1))
    assert problem.a == Matrices(torch.float32, 0, 2, (0,), misalignment=4)
    assert problem.b == Matrices(torch.float32, 1, 4, (24,), misalignment=0)
    assert problem.bias == Matrices(torch.float32, 0, 0, (1,), misalignment=0)
    assert problem.out == Matrices(torch.float32, 0, 1, (6,), misalignment=0)
