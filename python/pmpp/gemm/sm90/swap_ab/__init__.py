"""The family of wgmma kernels whose tiles fit any M, for 16-bit operands read in place."""

from pmpp.gemm.family import Family
from pmpp.gemm.sm90.swap_ab.choice import accepts, candidates
from pmpp.gemm.sm90.swap_ab.launch import steps
from pmpp.gemm.sm90.swap_ab.tiling import Tiling
from pmpp.gemm.sm90.swap_ab.work import Work

FAMILY = Family(
    Tiling,
    lambda product, card: accepts(Work(product), card),
    lambda product, card: candidates(Work(product), card),
    None,
    lambda product, tiling, card, scratch: steps(Work(product), tiling, card, scratch),
)
