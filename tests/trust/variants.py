"""Small cases that between them reach every kernel variant, drawn from the planners' own lists."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import torch
from support import grayscale as grayscale_cases
from support import vadd as vadd_cases
from support.matmul import BFLOAT, FLOAT, HALF

from pmpp.core.geometry import ceil_div
from pmpp.csrc.variants import GEMV_HEIGHTS, SMALL_K_WIDTHS
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import ACTIVATIONS, K_BLOCK, products
from pmpp.gemm.sm80 import gemv_fp32, multistage, small_k, small_mn
from pmpp.gemm.sm90 import general, skinny_fp32, swap_ab
from pmpp.gemm.sm90.general.tiling import SHIFTED, TILINGS
from trust import drawn
from trust.calls import cuda_plan, precision_of
from trust.cases import OPS, Case, Layout

#: The dtype, and whether TF32 is allowed, for each operand format.
FORMATS = {
    "float16": (HALF, False),
    "bfloat16": (BFLOAT, False),
    "bf16x3": (FLOAT, False),
    "tf32": (FLOAT, True),
}


def cases(card):
    """Every case for a GPU like `card`. They are planned for few SMs."""
    found = [*_cuda_matmul(card), *_odd_matmul(card), *_triton_matmul(card), *_reduce(card)]
    for backend in "cuda", "triton":
        found += drawn.covering(_vadd(replace(card, num_sms=1), backend))
        found += drawn.covering(_grayscale(card, backend))
    others = [op for op in OPS.values() if op.name not in ("vadd", "grayscale")]
    offers = (drawn.offers(card, "cuda", op.name) for op in others if op.cuda)
    found += drawn.covering(itertools.chain(*offers))
    others = [op for op in others if op.triton and not op.name.lstrip("_").startswith("matmul")]
    offers = (drawn.offers(card, "triton", op.name) for op in others)
    return [*found, *drawn.covering(itertools.chain(*offers))]


def triton_config(case):
    """The config that a Triton case runs."""
    from pmpp.triton_ops.grayscale import configs as grayscale
    from pmpp.triton_ops.vadd import configs as vadd

    if case.forced:
        return case.forced
    return {"vadd": vadd, "grayscale": grayscale}[case.op].choose(case.problem(), case.card)


def instances(case):
    """The CUDA kernels that a case launches, each with the settings that pick its code."""
    names = ("word_bytes", "mixed", "planes", "step", "store")
    steps = cuda_plan(case).steps
    return {
        (step.kernel, *(step.settings[n] for n in names if n in step.settings)) for step in steps
    }


def wraps_its_pipeline(settings):
    """Whether a launch of sm90_general has several tiles, and more steps in all than stages."""
    (height, width), batch = settings["tile"], settings["batch"]
    tiles = ceil_div(settings["m"], height) * ceil_div(settings["n"], width) * batch[0]
    return tiles > 1 and tiles * settings["k_steps"] > settings["stages"]


def _meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def _short(dtype):
    return str(dtype).removeprefix("torch.")


def _vadd(card, backend):
    pairs = [(dtype, dtype) for dtype in (HALF, torch.int8, FLOAT, torch.float64)]
    pairs += [(BFLOAT, FLOAT), (torch.int16, torch.int64)]
    for dtypes, side, name in itertools.product(pairs, (80, 144, 272, 16), vadd_cases.LAYOUTS):
        tensors = vadd_cases.LAYOUTS[name](lambda *shape: _meta(*shape, dtype=HALF), side)
        if name == "mixed":  # The pairs see to that.
            continue
        inputs = [Layout.of(x)._replace(dtype=d) for x, d in zip(tensors, dtypes, strict=True)]
        out = Layout.of(_meta(*tensors[0].shape, dtype=dtypes[1]))
        out = out._replace(offset=inputs[0].offset if name == "misaligned alike" else 0)
        title = f"{backend} vadd {name} {side} {'+'.join(map(_short, dtypes))}"
        case = Case(title, "vadd", backend, tuple(inputs), out, {"alpha": 1}, card=card)
        if backend == "cuda":
            (step,) = cuda_plan(case).steps
            shape = step.kernel, step.settings["threads"]
            yield case, {*instances(case), shape, (name, dtypes)}
        else:  # Each is a compilation, so only the first dtype takes every layout.
            yield case, {name, (triton_config(case), dtypes)}


def _grayscale(card, backend):
    dtypes = grayscale_cases.DTYPES
    pairs = [(dtype, dtype, None) for dtype in dtypes] + [(dtypes[1], dtypes[1], "opencv")]
    pairs += [(dtypes[0], dtype, None) for dtype in dtypes[1:]]
    widths = (1104, 2320, 592, 304, 144, 80, 72, 68, 64) if backend == "triton" else (304,)
    for width, (dtype, out_dtype, standard), name in itertools.product(
        widths, pairs, grayscale_cases.LAYOUTS
    ):
        for rows in 3, 1:
            image = grayscale_cases.LAYOUTS[name](_meta(2, rows, width, 4, dtype=dtype))
            if image.numel() == 0 or (rows == 1 and image.shape[-2] == 1):
                continue
            image = Layout.of(image if rows > 1 else image[0, 0, :-1])
            out = Layout.of(_meta(*image.shape[:-1], dtype=out_dtype))
            title = f"{backend} grayscale {name} {image.shape} {_short(dtype)} {_short(out_dtype)}"
            options = {"out_dtype": out_dtype, "standard": standard}
            case = Case(title, "grayscale", backend, (image,), out, options, card=card)
            if backend == "cuda":
                yield case, {*instances(case), (name, rows, dtype.itemsize, out_dtype.itemsize)}
            else:
                kinds = (name, rows, dtype == FLOAT), (dtype, out_dtype, standard, rows)
                yield case, {triton_config(case), *kinds}


def _reduce(card):
    """Every way to read rows, and the launches that only long rows take."""
    shapes = [((9, 515), 1), ((70, 12), 0), ((7, 45), 0), ((300, 3), 0)]
    dtypes, kinds = (HALF, BFLOAT, FLOAT), ("var", "mean", "softmax")
    long = [("softmax", (60_001,), 0), ("softmax", (40_000, 3), 0), ("logsumexp", (70_000,), 0)]
    long += [("var", (30_000, 3), 0), ("cumsum", (2, 20_000), 1), ("cumsum", (33_000, 9), 0)]
    calls = [(kind, *each, dtype) for kind in kinds for each in shapes for dtype in dtypes]
    for kind, shape, dim, dtype in calls + [(*each, FLOAT) for each in long]:
        x, options = Layout.of(_meta(*shape, dtype=dtype)), {"kind": kind, "dim": dim}
        title = f"cuda _reduce {kind} {shape} {_short(dtype)}"
        yield Case(title, "_reduce", "cuda", (x,), None, options | {"parameter": 1.0}, card=card)


class Scene(NamedTuple):
    """A kind of product. By default it overhangs one tile each way, and ends inside a stage."""

    #: Of a, b and out: n for row-major, t for transposed, o for an odd offset, and p for rows
    #: padded to whole vectors.
    layouts: str = "nnn"
    epilogue: str = ""
    #: Gives M, N and K from those of a tile.
    sizes: object = lambda m, n, k: (m + 8, n + 8, 3 * k + 8)
    batch: tuple = ()


SCENES = {
    "plain": Scene(),
    "transposed": Scene("ttn"),
    "whole chunks": Scene("tnn", sizes=lambda m, n, k: (2 * m, 2 * n, 4 * k)),
    "few rows": Scene("ntn", "bias", lambda m, n, k: (5, 2 * n + 8, 4 * k), batch=(2,)),
    "odd": Scene("ppn", "bias silu", lambda m, n, k: (m + 3, n + 21, 3 * k + 7)),
    "packed": Scene("ooo", "relu", lambda m, n, k: (m + 1, n + 3, 2 * k + 45)),
    "residual": Scene("ntn", "bias gelu residual in_place"),
    "odd residual": Scene("nnp", "residual", lambda m, n, k: (m + 3, n + 5, 3 * k + 8)),
    "fp32 result": Scene("nnn", "bias gelu_tanh residual fp32"),
    "split K": Scene("nnn", "bias relu split", lambda m, n, k: (m - 3, n + 8, 4 * k + 8)),
    "skewed out": Scene("nto", "bias", lambda m, n, k: (248, n + 12, 3 * k + 8)),
    "shifted a": Scene("onn", "", lambda m, n, k: (248, n + 8, 3 * k + 4)),
    "shifted a, fp32 result": Scene("onn", "fp32", lambda m, n, k: (248, n + 8, 3 * k + 4)),
    "shifted a, odd": Scene("opn", "", lambda m, n, k: (248, n + 5, 3 * k + 4)),
    "shifted and skewed": Scene("ntn", "", lambda m, n, k: (1000, 22, k + 7)),
    "kept sums": Scene("ntn", "bias relu keep"),
    "kept sums, odd": Scene("ntn", "relu keep", lambda m, n, k: (m + 3, n + 5, 3 * k + 8)),
    "stepwise": Scene("ntn", "bias _gelu residual"),
    "no K": Scene("nnn", "bias", lambda m, n, k: (19, 21, 0)),
}


def _matrix(letter, batch, rows, columns, dtype):
    if letter == "t":
        return Layout.of(_meta(*batch, columns, rows, dtype=dtype).mT)
    pitch = columns + -columns % 8 if letter == "p" else columns
    layout = Layout.of(_meta(*batch, rows, pitch, dtype=dtype)[..., :columns])
    return layout._replace(offset=int(letter == "o"))


def _matmul(backend, form, name, scene, tile, card, forced):
    (dtype, tf32), (m, n, k), words = FORMATS[form], scene.sizes(*tile), scene.epilogue.split()
    out_dtype = FLOAT if "fp32" in words else dtype
    inputs = (
        _matrix(scene.layouts[0], scene.batch, m, k, dtype),
        _matrix(scene.layouts[1], scene.batch, k, n, dtype),
        Layout.of(_meta(n, dtype=dtype)) if "bias" in words else None,
        _matrix(scene.layouts[2], scene.batch, m, n, dtype) if "residual" in words else None,
    )
    out = 3 if "in_place" in words else _matrix(scene.layouts[2], scene.batch, m, n, out_dtype)
    options = {
        "activation": next((word for word in words if word in ACTIVATIONS), None),
        "out_dtype": out_dtype,
        "batch_invariant": "split" not in words,
    }
    title = f"{backend} matmul {form} {name} {m}x{n}x{k} {forced}"
    fields = {"tf32": tf32, "card": card, "forced": forced}
    if "keep" in words:
        options = {"activation": options["activation"]}
        return Case(title, "_matmul_activated", backend, inputs[:3], None, options, **fields)
    return Case(title, "matmul", backend, inputs, out, options, "whole", **fields)


def _may_take(case):
    """Whether the planner would weigh the case's sm90_general tiling, given more K and more SMs."""
    with precision_of(case):
        product, _ = general.arrange(next(products(case.problem())), case.card, Scratch())
    deep = product._replace(
        k=product.k + 4096, chunk=1 << 17 if product.k <= product.chunk else 256
    )
    found = general.candidates(deep, replace(case.card, num_sms=1000))
    splits = case.forced.splits
    return product.k > 0 and any(
        each._replace(splits=splits) == case.forced for each in found if each.splits >= splits
    )


def _cuda_matmul(card):
    tilings = [
        (form, multistage.Tiling(side)) for form in ("float16", "bfloat16") for side in (64, 128)
    ]
    tilings.append(("bf16x3", multistage.Tiling(64)))
    if card.arch == 90:
        tilings += [(form, tiling) for form in TILINGS for tiling in TILINGS[form]]
        tilings += [(form, tiling) for form in ("float16", "bfloat16") for tiling in SHIFTED]

    def offers():
        # Each tiling meets the scenes in its own order, which spreads those that are kept.
        for turn, (index, (form, tiling)) in itertools.product(
            range(len(SCENES)), enumerate(tilings)
        ):
            name = list(SCENES)[(index + turn) % len(SCENES)]
            if name == "stepwise" and FORMATS[form][0] == FLOAT:
                continue
            forced = tiling._replace(splits=2) if name == "split K" else tiling
            if isinstance(tiling, multistage.Tiling):
                tile, few = (tiling.side, tiling.side, K_BLOCK), card
            else:  # One cluster takes all the tiles, so its pipeline wraps.
                tile = (*tiling.cluster_tile, tiling.stage_k)
                few = replace(card, num_sms=tiling.cluster_size)
            case = _matmul("cuda", form, name, SCENES[name], tile, few, forced)
            is_fp32 = FORMATS[form][0] == FLOAT
            if case.op != "matmul" and (isinstance(tiling, multistage.Tiling) or is_fp32):
                continue
            if isinstance(tiling, multistage.Tiling):
                if "shifted" not in name and "skewed" not in name:
                    yield case, {*instances(case), (FORMATS[form][0].itemsize, tiling, name)}
            elif _may_take(case):
                (step,) = (each for each in cuda_plan(case).steps if "sm90_general" in each.kernel)
                # fp16 and bf16 differ only in arithmetic, so they share the scenes between them.
                features = {*instances(case), (step.kernel.replace("bfloat", "float"), name)}
                if wraps_its_pipeline(step.settings):
                    features.add((form, forced, step.kernel))
                yield case, features

    return drawn.covering(offers())


def _odd_matmul(card):
    """The kernels for odd products, and each way in which chunks meet."""
    few = replace(card, num_sms=1)  # One CTA takes all tiles, and reuses every stage.
    for form in "float16", "bfloat16", "bf16x3":
        for width, (layouts, k) in itertools.product(SMALL_K_WIDTHS, [("ntn", 14), ("ooo", 27)]):
            scene = Scene(layouts, "bias relu residual", lambda *given: given, batch=(2,))
            tiling = small_k.Tiling(32, width)
            yield _matmul("cuda", form, "small K", scene, (53, width + 6, k), card, tiling)
        for layouts, sizes, tiling in [
            ("ntn", (1, 1, 601), small_mn.Tiling()),
            ("ooo", (3, 2, 3), small_mn.Tiling()),
            ("ntn", (4, 1, 32), small_mn.Tiling()),
            ("tnt", (5, 19, 277), small_mn.Tiling()),
            ("ono", (2, 2, 17001), small_mn.Tiling()),
        ]:
            scene = Scene(layouts, "bias relu residual", lambda *given: given, batch=(3, 3))
            yield _matmul("cuda", form, "small result", scene, sizes, card, tiling)
    for (height, layouts, sizes), (workers, reduces) in zip(
        itertools.product(
            GEMV_HEIGHTS,
            ["ntn", "nnn", "ttn", "ooo"],
            [(5, 20, 4172), (3, 21, 4173), (36, 11, 4172), (37, 1, 4173)],
        ),
        itertools.cycle([(1, True), (2, False), (4, True), (1, False), (4, False)]),
    ):
        scene = Scene(layouts, "bias relu residual", lambda *given: given, batch=(2,))
        tiling = gemv_fp32.Tiling(height, height // 2, workers, reduces)
        yield _matmul("cuda", "bf16x3", "gemv", scene, sizes, card, tiling)
    chunked = Scene("ntn", "bias relu", lambda *given: given)
    for chunks in 33, 1025, 4097:
        yield _matmul(
            "cuda", "float16", "chunks", chunked, (1, 2, 2048 * chunks), card, small_mn.Tiling()
        )
    if card.arch == 90:
        wide = [("ptn", (70, 11, 4172)), ("top", (72, 35, 4172))]
        wide += [("otn", (5, 130, 4172)), ("nnn", (37, 132, 4172)), ("tnn", (3, 132, 4173))]
        wide.append(("non", (19, 131, 4172)))
        for index, (tiling, (layouts, sizes)) in enumerate(
            itertools.product(skinny_fp32.TILINGS, wide)
        ):
            scene = Scene(layouts, "bias relu residual", lambda *given: given, batch=(2,))
            tiling = tiling._replace(reduces_in_cta=index % 3 > 0)
            yield _matmul("cuda", "bf16x3", "skinny", scene, sizes, few, tiling)
        for layouts, sizes, tiling in [
            ("ntn", (251, 200, 136), swap_ab.Tiling(104, consumers=2)),
            ("nnn", (301, 264, 72), swap_ab.Tiling(152, atoms=2, consumers=2, ping_pong=True)),
            ("tnn", (320, 192, 200), swap_ab.Tiling(128, atoms=2, consumers=2)),
            ("tnn", (320, 192, 256), swap_ab.Tiling(192, k_blocks=2)),
            ("ntn", (100, 72, 4104), swap_ab.Tiling(104, reduces_in_cta=True)),
        ]:
            scene = Scene(layouts, "bias", lambda *given: given, batch=(2,))
            yield _matmul("cuda", "bfloat16", "stored by TMA", scene, sizes, few, tiling)
        for epilogue, sizes, tiling in [
            ("residual", (45, 104, 136), swap_ab.Tiling(24, atom_rows=40)),
            ("bias _silu residual in_place", (75, 200, 72), swap_ab.Tiling(40, consumers=2)),
            ("residual in_place", (9, 24, 2056), swap_ab.Tiling(16)),
        ]:
            scene = Scene("ntn", epilogue, lambda *given: given, batch=(2,))
            yield _matmul("cuda", "bfloat16", "residual", scene, sizes, few, tiling)
        for form, atoms in itertools.product(("float16", "bfloat16"), (1, 2)):
            scene = Scene("nnn", "bias _gelu_tanh", lambda *given: given)
            tiling = swap_ab.Tiling(40, atoms=atoms, consumers=2)
            yield _matmul("cuda", form, "stepwise", scene, (75, 320, 72), few, tiling)
        kept, shifted = chunked._replace(epilogue="relu keep"), chunked._replace(layouts="onn")
        few = replace(card, num_sms=SHIFTED[0].cluster_size)
        yield _matmul("cuda", "bfloat16", "kept chunks", kept, (9, 21, 2056), few, None)
        yield _matmul(
            "cuda", "float16", "shifted chunks", shifted, (248, 24, 2056), few, SHIFTED[0]
        )


def _triton_matmul(card):
    from pmpp.triton_ops.matmul import configs

    few = replace(card, num_sms=1)
    before_hopper = replace(few, arch=80, shared_memory=min(card.shared_memory, 166_912))
    short = Scene(sizes=lambda m, n, k: (2 * m + 8, n + 8, 40))
    # Up to K = 128, fp32 takes plain multiply-adds.
    long = {name: scene._replace(sizes=_past_128(scene.sizes)) for name, scene in SCENES.items()}
    kinds = [("float16", name, few) for name in ("plain", "residual", "packed")]
    kinds += [("bfloat16", "transposed", few), ("tf32", "plain", few), ("tf32", "odd", few)]
    kinds += [("bfloat16", "odd", few), ("bfloat16", "odd", before_hopper)]
    kinds += [("bf16x3", "plain", few), ("bf16x3", "packed", few)]
    kinds += [("bf16x3", "plain", before_hopper)]
    kinds = [(form, name, long[name], planned) for form, name, planned in kinds]
    kinds += [
        ("bf16x3", "short", short, few),
        ("bf16x3", "short", short._replace(layouts="oto"), few),
    ]
    kinds += [("float16", "short", short, few)]
    for form, name, scene, planned in kinds:
        sample = _matmul("triton", form, name, scene, (64, 64, 64), planned, None)
        with precision_of(sample):
            found = configs.candidates(
                sample.problem(), planned, (form, name) != ("float16", "packed")
            )
        if (form, name) == ("float16", "short"):  # As `choose` runs small tiles on a short K.
            found = [replace(c, tma=False) for c in found if c.block_m * c.block_n <= 64 * 64]
        for config in found:
            tile = config.block_m, config.block_n, config.block_k
            yield _matmul("triton", form, name, scene, tile, planned, config)
    # The launcher decides these by itself.
    for form, name, sizes in (
        ("float16", "split K", (13, 24, 8200)),
        ("bf16x3", "split K", (13, 24, 2056)),
        ("bfloat16", "packed", (257, 259, 1013)),
        ("bfloat16", "few rows", (5, 72, 520)),
        ("float16", "fp32 result", (72, 72, 136)),
        ("float16", "no K", (19, 21, 0)),
        ("float16", "plain", (9, 8, 33 * 2048 + 8)),
    ):
        scene = SCENES[name]._replace(sizes=lambda *tile: tile)
        yield _matmul("triton", form, name, scene, sizes, card, None)


def _past_128(sizes):
    return lambda m, n, k: sizes(m, n, max(k, 64))
