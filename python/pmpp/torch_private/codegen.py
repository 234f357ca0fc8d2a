"""Changes how Inductor schedules and writes the Triton kernels of chosen graphs."""

import collections
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch.fx import Graph

#: A row of up to this many elements fits in the registers of one CTA.
_MAX_PERSISTENT_ROW = 8192
_SIGNATURE = re.compile(r"^def \S*KERNEL_NAME\(.*\):\n", re.MULTILINE)


class Options(NamedTuple):
    #: Whether the kernels are so small that their latency is all their time.
    is_latency_bound: bool = False
    #: Whether a sum's order may not be chosen by timing, which differs from run to run.
    is_deterministic: bool = False


def adjust(choose: Callable[[Graph], Options]) -> None:
    """From now on, each graph is generated with the options that `choose` gives it."""
    generate, define = GraphLowering.codegen, TritonScheduling.define_kernel
    is_persistent = TritonKernel.should_use_persistent_reduction
    levels = Scheduler._topological_sort_nodes

    def codegen(graph: Any) -> Any:
        graph.pmpp_options = choose(graph.graph)
        with config.patch(_combo_kernels() if graph.pmpp_options.is_latency_bound else {}):
            return generate(graph)

    def define_kernel(scheduling: Any, source: str, *others: Any) -> Any:
        return define(scheduling, _edited(source, _options()), *others)

    def should_use_persistent_reduction(kernel: Any) -> bool:
        return is_persistent(kernel) or (_options().is_latency_bound and _has_short_rows(kernel))

    def topological_sort_nodes(scheduler: Any) -> Any:
        earliest = levels(scheduler)
        return _latest(scheduler, earliest) if _options().is_latency_bound else earliest

    GraphLowering.codegen = codegen  # type: ignore[assignment]
    TritonScheduling.define_kernel = define_kernel  # type: ignore[assignment]
    TritonKernel.should_use_persistent_reduction = should_use_persistent_reduction  # type: ignore[assignment]
    Scheduler._topological_sort_nodes = topological_sort_nodes  # type: ignore[assignment]


def _options() -> Options:
    return getattr(V.graph, "pmpp_options", Options())


def _combo_kernels() -> dict[str, Any]:
    """Independent kernels share a launch. Newer versions weigh their memory, which is tiny here."""
    limit = "combo_kernel_peak_memory_pct_threshold"
    return {"combo_kernels": True} | ({limit: None} if hasattr(config, limit) else {})


def _has_short_rows(kernel: Any) -> bool:
    """A persistent reduction loads such a row once. A looped one waits for L2 in each pass."""
    features = kernel.features
    is_short = V.graph.sizevars.statically_known_leq(features.reduction_numel, _MAX_PERSISTENT_ROW)
    is_by_rows = kernel.inside_reduction and features.get_reduction_hint() == ReductionHint.INNER
    return is_by_rows and is_short and config.triton.persistent_reductions


def _latest(scheduler: Any, earliest: list[list[Any]]) -> list[list[Any]]:
    """Levels of independent kernels, with each as late as its readers allow.

    A write to the cache then joins the kernel just before attention, and the updates of all the
    layers' lengths come together at the end.
    """
    depths, levels = collections.Counter[Any](), collections.defaultdict[int, list[Any]](list)
    for node in reversed([node for level in earliest for node in level]):
        levels[depths[node]].insert(0, node)
        for each in scheduler._get_unmet_dep_nodes(node):
            depths[each] = max(depths[each], depths[node] + 1)
    return [levels[depth] for depth in sorted(levels, reverse=True)]


def _edited(source: str, options: Options) -> str:
    if options.is_deterministic:
        source = source.replace("'deterministic': False", "'deterministic': True")
    if options.is_latency_bound and not config.triton.enable_pdl:
        # By programmatic dependent launch (PDL), pmpp's next kernel then sets itself up while this
        # one runs. This one is launched as usual, so it needs no wait of its own.
        source = _SIGNATURE.sub(r"\g<0>    tl.extra.cuda.gdc_launch_dependents()\n", source)
    return source
