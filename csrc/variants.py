"""The one table of CUDA kernel variants.

Planners offer only what is listed here. The build, the sanitizer's cases and the KernelBot files
are all made from it, so a variant is added or dropped by editing its row. It imports nothing of
pmpp, because `setup.py` reads it before pmpp is installed.
"""

import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Family(NamedTuple):
    """The variants of one kernel template."""

    #: Below `kernels/`. It defines the template, and no source file needs to include it.
    header: str
    #: Below `pmpp::`. The expressions are read there.
    namespace: str
    #: By the name that a plan's step gives, a C++ expression of the type `Prepare` in step.h.
    variants: Mapping[str, str]
    #: Fewer to a source file spread over more cores; more share the reading of the headers.
    per_unit: int = 4
    #: The compute capabilities that the header's whole folder is compiled for; None for all.
    architectures: tuple[int, ...] | None = None

    @property
    def folder(self) -> str:
        """Below `csrc/`, with a last slash."""
        return f"kernels/{posixpath.dirname(self.header)}/"

    def unit(self, names: Sequence[str]) -> tuple[str, str]:
        """The path below `csrc/` and the text of a source file that registers these variants."""
        rows = "".join(f'    {{"{name}", {self.variants[name]}}},\n' for name in names)
        return f"{self.folder}{names[0]}.cu", (
            f'#include "{posixpath.basename(self.header)}"\n\n'
            f"namespace pmpp::{self.namespace} {{\n"
            f"static const Registration kVariants[] = {{\n{rows}}};\n"
            "}\n"
        )

    def units(self) -> dict[str, str]:
        """Texts by path. Variants are dealt out in turn, so that the slow ones are spread out."""
        names = list(self.variants)
        count = -(-len(names) // self.per_unit)
        return dict(self.unit(names[first::count]) for first in range(count))


#: C++ types, by torch's names.
_TYPES = {
    "uint8": "uint8_t",
    "uint16": "uint16_t",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
#: GEMM's operand formats in format.cuh, each with the terms of K in one k_block.
_FORMATS = {
    "float16": ("Float16", 64),
    "bfloat16": ("BFloat16", 64),
    "tf32": ("TFloat32", 32),
    "bf16x3": ("BFloat16x3", 64),
}
_SIXTEEN_BIT = ("float16", "bfloat16")
#: The columns of a warp's tile in small_k, and of a CTA's in sm90_skinny_fp32.
SMALL_K_WIDTHS = SKINNY_WIDTHS = (8, 16, 32)
#: The rows of a tile in gemv_fp32.
GEMV_HEIGHTS = (8, 16)
#: The loads in a leaf of a reduction, by dtype and by `Access` of reduce/reader.cuh.
REDUCE_LOADS = {
    dtype: {"scalar": 32, "along": 4, "across": 4 if dtype == "float32" else 8, "spread": 4}
    for dtype in (*_SIXTEEN_BIT, "float32")
}


def _swap_ab(atoms: int, tokens: int, reduces: bool, *kinds: str) -> dict[str, str]:
    """`kinds` name values of `Kind` in its params.cuh."""
    name, shape = f"{atoms}x{tokens}" + "_reducing" * reduces, f"{atoms}, {tokens}, {reduces:d}"
    return {
        f"gemm_sm90_swap_ab_{x}_{name}_{kind}".removesuffix("_dense"): (
            f"prepare<Shape<{_FORMATS[x][0]}, {shape}, Kind::k{kind.title()}>>"
        )
        for x in _SIXTEEN_BIT
        for kind in kinds
    }


def _general(
    formats: Sequence[str], *tiles: tuple[int, int, int], shifted: bool = False
) -> dict[str, str]:
    """Each tile is a consumer's rows and columns, and the terms of K in a stage."""
    found = {}
    for each in formats:
        kind, k_block = _FORMATS[each]
        for rows, width, stage_k in tiles:
            name = f"gemm_sm90_general_{each}_{rows}x{width}x{stage_k}" + "_shifted" * shifted
            shape = f"{kind}, {rows // 64}, {width}, {stage_k // k_block} * {kind}::kComponents"
            start = "kShifted" if shifted else "kAligned"
            found[name] = f"prepare_shape<Shape<{shape}, Rows::{start}>>"
    return found


def _multistage(formats: Sequence[str], side: int, stages: int) -> dict[str, str]:
    return {
        f"gemm_sm80_multistage_{x}_{side}": f"prepare<Shape<{_FORMATS[x][0]}, {side}, {stages}>>"
        for x in formats
    }


def _grayscale(kernel: str, prepare: str, *pairs: tuple[str, str]) -> dict[str, str]:
    return {f"grayscale_{kernel}_{x}_{y}": f"{prepare}<{_TYPES[x]}, {_TYPES[y]}>" for x, y in pairs}


#: The slowest to compile come first, so that the build does not end on one of them.
FAMILIES = {
    # By the atoms of a consumer, its most tokens, and whether it adds up chunks of K in the CTA.
    "gemm_sm90_swap_ab": Family(
        "gemm/sm90/swap_ab/kernel.cuh",
        "gemm::sm90_swap_ab",
        {
            **_swap_ab(2, 192, False, "dense", "grouped", "extended"),
            **_swap_ab(1, 256, False, "dense", "grouped", "extended", "joined"),
            **_swap_ab(1, 128, True, "dense", "grouped"),
        },
        per_unit=1,
        architectures=(90,),
    ),
    "gemm_sm90_general": Family(
        "gemm/sm90/general/kernel.cuh",
        "gemm::sm90_general",
        {
            **_general(_SIXTEEN_BIT, (64, 32, 256), (64, 64, 128), (64, 128, 64)),
            **_general(_SIXTEEN_BIT, (64, 192, 64), (64, 256, 64), (128, 128, 64)),
            **_general(_SIXTEEN_BIT, (64, 192, 64), (64, 256, 64), shifted=True),
            **_general(["bf16x3"], (64, 32, 64), (64, 128, 64)),
            **_general(["tf32"], (64, 64, 32), (64, 256, 32)),
        },
        per_unit=5,
        architectures=(90,),
    ),
    # By whether it is for decode, the dtype and the most columns in a head.
    "attention": Family(
        "attention/kernel.cuh",
        "attention",
        {
            f"attention_{'decode_' * decode}{'biased_' * biased}{dtype}_{width}": (
                f"prepare<Shape<{_TYPES[dtype]}, {width}, {decode}, {biased}>>"
            )
            for decode in (0, 1)
            for biased in (0, 1)
            for width in ((64, 128, 256) if decode else (64, 128, 256, 512))
            for dtype in _SIXTEEN_BIT
        },
        per_unit=4,
        architectures=(90,),
    ),
    # By the gradients that it gives, the dtype, the most columns in a head, and whether it takes a
    # mask and a soft cap.
    "attention_backward": Family(
        "attention/backward/kernel.cuh",
        "attention::backward",
        {
            f"attention_of_{side}_{dtype}_{width}" + "_general" * general: (
                f"prepare<Shape<{_TYPES[dtype]}, {width}, {side == 'keys':d}, {general}>>"
            )
            for side in ("keys", "queries")
            for width in (64, 128, 256)
            for general in (0, 1)
            for dtype in _SIXTEEN_BIT
        },
        architectures=(90,),
    ),
    "attention_records": Family(
        "attention/backward/records.cuh",
        "attention::backward",
        {f"attention_records_{x}": f"prepare_records<{_TYPES[x]}>" for x in _SIXTEEN_BIT},
        architectures=(90,),
    ),
    "attention_reduce": Family(
        "attention/backward/reduce.cuh",
        "attention::backward",
        {f"attention_reduce_{x}": f"prepare_reduce<{_TYPES[x]}>" for x in _SIXTEEN_BIT},
        architectures=(90,),
    ),
    "attention_scan": Family(
        "attention/scan.cuh",
        "attention",
        {
            f"attention_scan_{dtype}": f"prepare_scan<{_TYPES.get(dtype, 'uint8_t')}>"
            for dtype in ("bool", *_SIXTEEN_BIT, "float32")
        },
        architectures=(90,),
    ),
    "attention_combine": Family(
        "attention/combine.cuh",
        "attention",
        {
            f"attention_combine_{dtype}": f"prepare_combine<{_TYPES[dtype]}>"
            for dtype in _SIXTEEN_BIT
        },
        architectures=(90,),
    ),
    "attention_copy": Family(
        "attention/copy.cuh",
        "attention",
        {f"attention_copy_{size}": f"prepare_copy<Unsigned<{size}>>" for size in (1, 2, 4)},
        architectures=(90,),
    ),
    "gemm_sm80_multistage": Family(
        "gemm/sm80/multistage.cuh",
        "gemm::sm80_multistage",
        {
            **_multistage([*_SIXTEEN_BIT, "tf32"], side=64, stages=4),
            **_multistage(_SIXTEEN_BIT, side=128, stages=3),
            **_multistage(["bf16x3"], side=64, stages=2),
        },
        per_unit=3,
    ),
    "gemm_small_k": Family(
        "gemm/sm80/small_k.cuh",
        "gemm::small_k",
        {
            f"gemm_small_k_{x}_{width}": f"prepare<{_FORMATS[x][0]}, {width}>"
            for x in (*_SIXTEEN_BIT, "bf16x3")
            for width in SMALL_K_WIDTHS
        },
        per_unit=5,
    ),
    # By a tile's rows, the values that a lane copies at once, and whether those run across K.
    "gemm_gemv_fp32": Family(
        "gemm/sm80/gemv_fp32/kernel.cuh",
        "gemm::gemv_fp32",
        {
            f"gemm_gemv_fp32_{height}_{vector}" + "_transposed" * transposed: (
                f"prepare<{height}, {vector}, {transposed}>"
            )
            for height in GEMV_HEIGHTS
            for vector in (1, 4)
            for transposed in (0, 1)
        },
    ),
    "gemm_sm90_skinny_fp32": Family(
        "gemm/sm90/skinny_fp32/kernel.cuh",
        "gemm::sm90_skinny_fp32",
        {f"gemm_sm90_skinny_fp32_{width}": f"prepare<{width}>" for width in SKINNY_WIDTHS},
        architectures=(90,),
    ),
    "gemm_small_mn": Family(
        "gemm/sm80/small_mn.cuh",
        "gemm::small_mn",
        {f"gemm_small_mn_{x}": f"prepare<{_FORMATS[x][0]}>" for x in (*_SIXTEEN_BIT, "bf16x3")},
    ),
    "gemm_pack": Family(
        "gemm/common/pack.cuh",
        "gemm",
        {"gemm_pack_2": "prepare<uint16_t>", "gemm_pack_4": "prepare<uint32_t>"},
    ),
    "gemm_reduce": Family(
        "gemm/common/split_k_reduce.cuh",
        "gemm",
        {
            "gemm_reduce_float16": "prepare<Float16>",
            "gemm_reduce_bfloat16": "prepare<BFloat16>",
            "gemm_reduce_float32": "prepare<TFloat32>",
        },
    ),
    "reduce_rows": Family(
        "reduce/reduce.cuh",
        "reduce",
        {
            f"reduce_rows_{access}_{dtype}": (
                f"prepare_reduce<Reader<{_TYPES[dtype]}, Access::k{access.title()}, {loads}>>"
            )
            for dtype, by_access in REDUCE_LOADS.items()
            for access, loads in by_access.items()
        },
        per_unit=2,
    ),
    "reduce_scan": Family(
        "reduce/scan.cuh",
        "reduce",
        {
            f"reduce_scan_{dtype}": f"prepare_scan<{_TYPES[dtype]}>"
            for dtype in (*_SIXTEEN_BIT, "float32")
        },
    ),
    "routing_spread": Family(
        "routing/spread.cuh",
        "routing",
        {
            "routing_sort": "prepare_sort",
            "routing_spread_2": "prepare_spread<uint16_t>",
            "routing_spread_4": "prepare_spread<uint32_t>",
            "routing_spread_16": "prepare_spread<uint4>",
        },
    ),
    "routing_combine": Family(
        "routing/combine.cuh",
        "routing",
        {
            f"routing_combine_{access}_{dtype}": f"prepare_combine<{_TYPES[dtype]}, {width}>"
            for dtype, vector in (("float16", 8), ("bfloat16", 8), ("float32", 4))
            for access, width in (("vector", vector), ("scalar", 1))
        },
        per_unit=6,
    ),
    # By the rule, and the rows and columns of the state that a lane holds.
    "recurrence": Family(
        "recurrence/kernel.cuh",
        "recurrence",
        {
            f"recurrence_{name}_{m}x{n}": f"prepare<Shape<Rule::{rule}, {m}, {n}>>"
            for name, rule in (("add", "kAdd"), ("delta", "kDelta"), ("row_delta", "kRowDelta"))
            for m, n in ((16, 2), (16, 4), (32, 2))
        },
        per_unit=3,
    ),
    "vadd_dense": Family("vadd/dense.cuh", "vadd", {"vadd_dense": "prepare_dense"}),
    "vadd_rows": Family(
        "vadd/rows.cuh",
        "vadd",
        {
            "vadd_rows_aligned": "prepare_rows<Access::kAligned, 1>",
            "vadd_rows_unaligned": "prepare_rows<Access::kUnaligned, 1>",
            "vadd_rows_scalar": "prepare_rows<Access::kScalar, 4>",
        },
    ),
    "vadd_tiles": Family("vadd/tiles.cuh", "vadd", {"vadd_tiles": "prepare_tiles"}),
    # By the dtypes of the image and the result.
    "grayscale_rows": Family(
        "grayscale/rows.cuh",
        "grayscale",
        _grayscale(
            "rows",
            "prepare_rows",
            *(("uint8", out) for out in ("uint8", "float16", "bfloat16", "float32")),
            *((dtype, dtype) for dtype in ("uint16", "float16", "bfloat16", "float32")),
        ),
    ),
    # By the dtype of the image and the precision of the sum.
    "grayscale_strided": Family(
        "grayscale/strided.cuh",
        "grayscale",
        _grayscale(
            "strided",
            "prepare",
            *((image, "float32") for image in _TYPES if image != "float64"),
            ("uint16", "float64"),
            ("float64", "float64"),
        ),
        per_unit=8,
    ),
}
#: The family of each variant.
VARIANTS = {name: family for family in FAMILIES.values() for name in family.variants}
