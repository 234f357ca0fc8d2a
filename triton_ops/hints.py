"""Cache hints for loads and stores. A kernel gets one as its index in `HINTS`.

A hint is a cache modifier or an eviction policy, since PTX allows no access to have both.
"""

import triton

HINTS = ("", ".cg", ".cs", "evict_first")


@triton.constexpr_function
def modifier(index):
    return HINTS[index] if HINTS[index].startswith(".") else ""


@triton.constexpr_function
def policy(index):
    return HINTS[index] if HINTS[index].startswith("evict") else ""
