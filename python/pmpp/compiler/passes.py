"""The order of pmpp's graph passes, and how they join Inductor."""

import functools
import hashlib
from pathlib import Path

from torch.fx import Graph

from pmpp.compiler import (
    backward,
    copies,
    decode,
    eager_bits,
    epilogues,
    inlining,
    masks,
    means,
    shared_inputs,
)
from pmpp.invariance.state import is_batch_invariant_enabled
from pmpp.torch_private import codegen, inductor


def install() -> None:
    inductor.add_pass(rewrite)
    inductor.add_lowerings(
        lambda node: inlining.lowering(node) or means.lowering(node) or eager_bits.lowering(node)
    )
    codegen.adjust(_codegen_options)
    inductor.keep_whole(is_batch_invariant_enabled, eager_bits.keeps_whole)
    # A graph on disk is found by what was traced, which the routes and the passes come after.
    inductor.add_to_cache_keys(lambda: (_digest_of_sources(), is_batch_invariant_enabled()))


def rewrite(graph: Graph) -> None:
    copies.share_key_heads(graph)
    masks.scan_once(graph)
    backward.release_sums(graph)
    copies.skip_widening(graph)
    inlining.open_out(graph)
    epilogues.fuse(graph)
    shared_inputs.join(graph)
    inductor.stable_topological_sort(graph)


def _codegen_options(graph: Graph) -> codegen.Options:
    return codegen.Options(decode.is_decode_step(graph), backward.is_backward_in_mode(graph))


@functools.cache
def _digest_of_sources() -> str:
    package = Path(__file__).parents[1]
    folders = "compiler", "invariance", "ops", "registration", "torch_private"
    sources = sorted(path for folder in folders for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
