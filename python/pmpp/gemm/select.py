"""The CUDA plan for a matmul, among all the families of kernels."""

from functools import partial

from pmpp.gemm import planner
from pmpp.gemm.sm80 import gemv_fp32 as sliver
from pmpp.gemm.sm80 import multistage as ampere
from pmpp.gemm.sm80 import skinny as strip
from pmpp.gemm.sm80 import small_k as shallow
from pmpp.gemm.sm80 import small_mn as tiny
from pmpp.gemm.sm80 import strided as gather
from pmpp.gemm.sm90 import general as hopper
from pmpp.gemm.sm90 import skinny_fp32 as narrow
from pmpp.gemm.sm90 import swap_ab as fitted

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
