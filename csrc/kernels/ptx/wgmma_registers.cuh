// Products whose left operand is in registers, and which may start a sum afresh (sm_90a).
#pragma once

#include "wgmma.cuh"

namespace pmpp::ptx {

// clang-format off
// The flag follows the accumulators, so its number is given with the width.
#define PMPP_ISSUE_OR_START(n, types, transpose, flag)                              \
  asm volatile("{\n.reg .b32 a<4>;\nmov.b64 {a0, a1}, %0;\nmov.b64 {a2, a3}, %1;\n" \
               ".reg .pred keep;\nsetp.ne.u32 keep, " flag ", 0;\n"                 \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32" types               \
               " {" PMPP_NAMES_##n "}, {a0, a1, a2, a3}, %2, keep, 1, 1, " transpose ";\n}" \
               : "+l"(a_low), "+l"(a_high), "+l"(b), PMPP_VALUES_##n : "r"(accumulate))

// d (64×n) = a b, or += with `accumulate`. A warp's 16 rows of a are laid out as for mma.sync.
#define PMPP_DEFINE_WGMMA_OR_START(n, flag)                                         \
  template <typename Element, bool kTransposeB>                                     \
  __device__ __forceinline__ void wgmma(float (&d)[n / 2], const uint32_t (&a)[4],  \
                                        uint64_t b, uint32_t accumulate) {          \
    uint64_t a_low = uint64_t{a[1]} << 32 | a[0], a_high = uint64_t{a[3]} << 32 | a[2]; \
    constexpr bool kHalf = std::is_same_v<Element, __half>;                         \
    if constexpr (kHalf && kTransposeB) PMPP_ISSUE_OR_START(n, ".f16.f16", "1", flag); \
    else if constexpr (kHalf) PMPP_ISSUE_OR_START(n, ".f16.f16", "0", flag);        \
    else if constexpr (kTransposeB) PMPP_ISSUE_OR_START(n, ".bf16.bf16", "1", flag); \
    else PMPP_ISSUE_OR_START(n, ".bf16.bf16", "0", flag);                           \
  }

PMPP_DEFINE_WGMMA_OR_START(8, "%7")
PMPP_DEFINE_WGMMA_OR_START(16, "%11")
PMPP_DEFINE_WGMMA_OR_START(32, "%19")
PMPP_DEFINE_WGMMA_OR_START(64, "%35")
PMPP_DEFINE_WGMMA_OR_START(128, "%67")
// clang-format on

}  // namespace pmpp::ptx
