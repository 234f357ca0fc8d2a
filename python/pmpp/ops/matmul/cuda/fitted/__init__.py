"""The family of wgmma kernels whose tiles fit any M, for 16-bit operands read in place."""

from pmpp.ops.matmul.cuda.family import Family
from pmpp.ops.matmul.cuda.fitted.choice import accepts, candidates
from pmpp.ops.matmul.cuda.fitted.launch import steps
from pmpp.ops.matmul.cuda.fitted.tiling import Tiling
from pmpp.ops.matmul.cuda.fitted.work import Work

FAMILY = Family(
    Tiling,
    lambda product, card: accepts(Work(product), card),
    lambda product, card: candidates(Work(product), card),
    None,
    lambda product, tiling, card, scratch: steps(Work(product), tiling, card, scratch),
)
