"""The CUDA plan for a matmul, among all the families of kernels."""

from functools import partial

from pmpp.ops.matmul.cuda import (
    ampere,
    fitted,
    gather,
    hopper,
    narrow,
    planner,
    shallow,
    sliver,
    strip,
    tiny,
)

#: The last one accepts everything.
FAMILIES: planner.Families = (
    tiny.FAMILY,
    shallow.FAMILY,
    sliver.FAMILY,
    narrow.FAMILY,
    strip.FAMILY,
    gather.FAMILY,
    fitted.FAMILY,
    hopper.FAMILY,
    ampere.FAMILY,
)

plan = partial(planner.plan, FAMILIES)
