"""Random cases for the sanitizer, each with the features of the code that it would run.

Nothing here knows a kernel, so a new family or op is covered as soon as a planner can choose it.
"""

import contextlib
import enum
import itertools
import random
from dataclasses import replace
from unittest import mock

from pmpp.core.errors import Unsupported
from pmpp.csrc.variants import VARIANTS
from pmpp.gemm import select
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import products
from pmpp.gemm.sm80 import multistage
from pmpp.gemm.sm90 import general
from trust import calls, random_cases
from trust.cases import OPS
from trust.draws import FAMILY

#: The cases that are looked at for each op: rarer variants against the time to plan them all.
_DRAWS = {"cuda": 300, "triton": 40}
#: The elements in a case's largest tensor. The tools slow a kernel down a thousandfold.
_MOST_ELEMENTS = 300_000


def covering(offers):
    """Of pairs of a case and its features, the cases that have a feature that none before had."""
    seen = set()
    for case, features in offers:
        if not seen.issuperset(features):
            seen.update(features)
            yield case


def offers(card, backend, op):
    """First for a card with room for one cluster, where a CTA takes many tiles."""
    cards = [replace(card, num_sms=4), card]
    cards.append(replace(card, arch=80, shared_memory=min(card.shared_memory, 166_912)))
    features = _cuda_features if backend == "cuda" else _triton_features
    cases = [*filter(_is_small, drawn(op, backend, _DRAWS[backend]))]
    for planned, case in itertools.product(cards, cases):
        case = replace(case, name=f"{case} on {planned.num_sms} sm_{planned.arch}")
        for each in _with_tilings(replace(case, card=planned)):
            with contextlib.suppress(Unsupported):
                yield each, features(each)


def drawn(op, backend, count):
    """Those of `count` random cases that launch something, on tensors as they are."""
    for index in range(count):
        case = random_cases.case(index * FAMILY, "cuda", op, backend)
        is_negated = any(each and each.negated for each in case.inputs)
        if not is_negated and OPS[op].unpack(case.meta()[1])[0].numel():
            yield case


def _is_small(case):
    tensors, out = case.meta()
    sizes = (each.numel() for each in (*tensors, *OPS[case.op].unpack(out)) if each is not None)
    return max(sizes) <= _MOST_ELEMENTS


def _with_tilings(case):
    """A dense product also gets a few candidates of each family that `variants.py` leaves out."""
    yield case
    if case.backend != "cuda" or case.op not in ("matmul", "_matmul_activated"):
        return
    with calls.precision_of(case):
        product, *others = products(case.problem())
    product, rng = product._replace(stores_aux=case.op != "matmul"), random.Random(case.seed)
    if others or product.k == 0 or (product.stores_aux and case.card.arch != 90):
        return
    for family, accepts in select.RULES:
        if family not in (general.FAMILY, multistage.FAMILY) and accepts(product, case.card):
            arranged = family.arrange(product, case.card, Scratch())[0]
            found = [*family.candidates(arranged.representative(), case.card)]
            for tiling in rng.sample(found, min(len(found), 4)):
                yield replace(case, name=f"{case} {tiling}", forced=tiling)


def _cuda_features(case):
    """Each variant, and its family's flags, choices and tilings. A number is 0, 1 or more."""
    found = set()
    for step in calls.cuda_plan(case).steps:
        family = VARIANTS[step.kernel].header
        found.add(step.kernel)
        for name, value in step.settings.items():
            if isinstance(value, bool | enum.Enum | str):
                found.add((family, name, value))
            elif isinstance(value, int):
                found.add((family, name, min(value, 2)))
    if case.forced:
        found.update((type(case.forced), *item) for item in case.forced._asdict().items())
    return found


def triton_launches(case):
    """The name and keyword arguments of each kernel that a Triton case launches. None is run."""
    from triton.runtime import KernelInterface

    launches = []

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            named = dict(zip(kernel.arg_names, arguments, strict=False))
            launches.append((kernel.fn.__name__, named | options))
            return mock.MagicMock()

        return launch

    with contextlib.ExitStack() as stack:
        for kind in KernelInterface, *KernelInterface.__subclasses__():
            stack.enter_context(mock.patch.object(kind, "__getitem__", launcher))
        calls.call(case, *case.meta())
    return launches


def _triton_features(case):
    """Each kernel's tiles and flags. Its other constants would cost too many compilations."""
    found = set()
    for kernel, arguments in triton_launches(case):
        for name, value in arguments.items():
            if name.startswith(("BLOCK", "METHOD")):
                found.add((case.op, kernel, name, value))
            else:
                found.add((kernel, name, value if isinstance(value, bool) else value is None))
    return found
