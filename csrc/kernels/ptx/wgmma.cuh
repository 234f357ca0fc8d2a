// wgmma: Hopper's asynchronous MMA, issued by a warpgroup of four warps (sm_90a).
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "pin.cuh"

namespace pmpp::ptx {

// Describes a matrix in shared memory that is swizzled in rows of `row_bytes`. Groups of eight rows
// follow each other. The next columns of an MN-major matrix lie `panel_bytes` further on.
__device__ __forceinline__ uint64_t matrix_descriptor(uint32_t address, uint32_t row_bytes,
                                                      uint32_t panel_bytes) {
  const uint32_t swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
  const uint32_t low = (address & 0x3ffff) >> 4 | (panel_bytes >> 4) << 16;
  const uint32_t high = (8 * row_bytes) >> 4 | swizzle << 30;
  return uint64_t{high} << 32 | low;
}

// The same matrix, `bytes` further on. Nothing carries out of the address field.
__device__ __forceinline__ uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & 0xffffffff00000000) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
}

// Comes before the first wgmma of a group.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns once all but the newest `kPending` groups are complete.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Moves registers between warpgroups: each thread of this one now has `kCount`.
template <int kCount>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// The instruction lists its accumulators one by one. The descriptors and the flag come first, as
// operands %0 to %2, so that each width's list extends the one before it.
// clang-format off
#define PMPP_NAMES_8 "%3, %4, %5, %6"
#define PMPP_NAMES_16 PMPP_NAMES_8 ", %7, %8, %9, %10"
#define PMPP_NAMES_24 PMPP_NAMES_16 ", %11, %12, %13, %14"
#define PMPP_NAMES_32 PMPP_NAMES_24 ", %15, %16, %17, %18"
#define PMPP_NAMES_40 PMPP_NAMES_32 ", %19, %20, %21, %22"
#define PMPP_NAMES_48 PMPP_NAMES_40 ", %23, %24, %25, %26"
#define PMPP_NAMES_56 PMPP_NAMES_48 ", %27, %28, %29, %30"
#define PMPP_NAMES_64 PMPP_NAMES_56 ", %31, %32, %33, %34"
#define PMPP_NAMES_72 PMPP_NAMES_64 ", %35, %36, %37, %38"
#define PMPP_NAMES_80 PMPP_NAMES_72 ", %39, %40, %41, %42"
#define PMPP_NAMES_88 PMPP_NAMES_80 ", %43, %44, %45, %46"
#define PMPP_NAMES_96 PMPP_NAMES_88 ", %47, %48, %49, %50"
#define PMPP_NAMES_104 PMPP_NAMES_96 ", %51, %52, %53, %54"
#define PMPP_NAMES_112 PMPP_NAMES_104 ", %55, %56, %57, %58"
#define PMPP_NAMES_120 PMPP_NAMES_112 ", %59, %60, %61, %62"
#define PMPP_NAMES_128 PMPP_NAMES_120 ", %63, %64, %65, %66"
#define PMPP_NAMES_136 PMPP_NAMES_128 ", %67, %68, %69, %70"
#define PMPP_NAMES_144 PMPP_NAMES_136 ", %71, %72, %73, %74"
#define PMPP_NAMES_152 PMPP_NAMES_144 ", %75, %76, %77, %78"
#define PMPP_NAMES_160 PMPP_NAMES_152 ", %79, %80, %81, %82"
#define PMPP_NAMES_168 PMPP_NAMES_160 ", %83, %84, %85, %86"
#define PMPP_NAMES_176 PMPP_NAMES_168 ", %87, %88, %89, %90"
#define PMPP_NAMES_184 PMPP_NAMES_176 ", %91, %92, %93, %94"
#define PMPP_NAMES_192 PMPP_NAMES_184 ", %95, %96, %97, %98"
#define PMPP_NAMES_200 PMPP_NAMES_192 ", %99, %100, %101, %102"
#define PMPP_NAMES_208 PMPP_NAMES_200 ", %103, %104, %105, %106"
#define PMPP_NAMES_216 PMPP_NAMES_208 ", %107, %108, %109, %110"
#define PMPP_NAMES_224 PMPP_NAMES_216 ", %111, %112, %113, %114"
#define PMPP_NAMES_232 PMPP_NAMES_224 ", %115, %116, %117, %118"
#define PMPP_NAMES_240 PMPP_NAMES_232 ", %119, %120, %121, %122"
#define PMPP_NAMES_248 PMPP_NAMES_240 ", %123, %124, %125, %126"
#define PMPP_NAMES_256 PMPP_NAMES_248 ", %127, %128, %129, %130"
#define PMPP_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define PMPP_VALUES_8 PMPP_FOUR(0)
#define PMPP_VALUES_16 PMPP_VALUES_8, PMPP_FOUR(4)
#define PMPP_VALUES_24 PMPP_VALUES_16, PMPP_FOUR(8)
#define PMPP_VALUES_32 PMPP_VALUES_24, PMPP_FOUR(12)
#define PMPP_VALUES_40 PMPP_VALUES_32, PMPP_FOUR(16)
#define PMPP_VALUES_48 PMPP_VALUES_40, PMPP_FOUR(20)
#define PMPP_VALUES_56 PMPP_VALUES_48, PMPP_FOUR(24)
#define PMPP_VALUES_64 PMPP_VALUES_56, PMPP_FOUR(28)
#define PMPP_VALUES_72 PMPP_VALUES_64, PMPP_FOUR(32)
#define PMPP_VALUES_80 PMPP_VALUES_72, PMPP_FOUR(36)
#define PMPP_VALUES_88 PMPP_VALUES_80, PMPP_FOUR(40)
#define PMPP_VALUES_96 PMPP_VALUES_88, PMPP_FOUR(44)
#define PMPP_VALUES_104 PMPP_VALUES_96, PMPP_FOUR(48)
#define PMPP_VALUES_112 PMPP_VALUES_104, PMPP_FOUR(52)
#define PMPP_VALUES_120 PMPP_VALUES_112, PMPP_FOUR(56)
#define PMPP_VALUES_128 PMPP_VALUES_120, PMPP_FOUR(60)
#define PMPP_VALUES_136 PMPP_VALUES_128, PMPP_FOUR(64)
#define PMPP_VALUES_144 PMPP_VALUES_136, PMPP_FOUR(68)
#define PMPP_VALUES_152 PMPP_VALUES_144, PMPP_FOUR(72)
#define PMPP_VALUES_160 PMPP_VALUES_152, PMPP_FOUR(76)
#define PMPP_VALUES_168 PMPP_VALUES_160, PMPP_FOUR(80)
#define PMPP_VALUES_176 PMPP_VALUES_168, PMPP_FOUR(84)
#define PMPP_VALUES_184 PMPP_VALUES_176, PMPP_FOUR(88)
#define PMPP_VALUES_192 PMPP_VALUES_184, PMPP_FOUR(92)
#define PMPP_VALUES_200 PMPP_VALUES_192, PMPP_FOUR(96)
#define PMPP_VALUES_208 PMPP_VALUES_200, PMPP_FOUR(100)
#define PMPP_VALUES_216 PMPP_VALUES_208, PMPP_FOUR(104)
#define PMPP_VALUES_224 PMPP_VALUES_216, PMPP_FOUR(108)
#define PMPP_VALUES_232 PMPP_VALUES_224, PMPP_FOUR(112)
#define PMPP_VALUES_240 PMPP_VALUES_232, PMPP_FOUR(116)
#define PMPP_VALUES_248 PMPP_VALUES_240, PMPP_FOUR(120)
#define PMPP_VALUES_256 PMPP_VALUES_248, PMPP_FOUR(124)

// Calls `X` with every width that the instruction has.
#define PMPP_EACH_WIDTH(X) \
  X(8) X(16) X(24) X(32) X(40) X(48) X(56) X(64) X(72) X(80) X(88) \
  X(96) X(104) X(112) X(120) X(128) X(136) X(144) X(152) X(160) X(168) X(176) \
  X(184) X(192) X(200) X(208) X(216) X(224) X(232) X(240) X(248) X(256)

#define PMPP_ISSUE(n, shape_and_types, transposes)                                  \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.u32 keep, %2, 0;\n"                    \
               "wgmma.mma_async.sync.aligned.m64n" #n shape_and_types               \
               " {" PMPP_NAMES_##n "}, %0, %1, keep, 1, 1" transposes ";\n}"        \
               : "+l"(a), "+l"(b), "+r"(accumulate), PMPP_VALUES_##n)

#define PMPP_ISSUE_16_BIT(n, shape_and_types)                                       \
  if constexpr (kTransposeA && kTransposeB) PMPP_ISSUE(n, shape_and_types, ", 1, 1"); \
  else if constexpr (kTransposeA) PMPP_ISSUE(n, shape_and_types, ", 1, 0");         \
  else if constexpr (kTransposeB) PMPP_ISSUE(n, shape_and_types, ", 0, 1");         \
  else PMPP_ISSUE(n, shape_and_types, ", 0, 0")

// d (64×n) = a b, or += with `accumulate`, over 32 bytes of K. A transposed operand is MN-major,
// which TF32 operands cannot be.
#define PMPP_DEFINE_WGMMA(n)                                                        \
  template <typename Element, bool kTransposeA, bool kTransposeB>                   \
  __device__ __forceinline__ void wgmma(float (&d)[n / 2], uint64_t a, uint64_t b,  \
                                        uint32_t accumulate) {                      \
    if constexpr (std::is_same_v<Element, __half>) {                                \
      PMPP_ISSUE_16_BIT(n, "k16.f32.f16.f16");                                      \
    } else if constexpr (std::is_same_v<Element, __nv_bfloat16>) {                  \
      PMPP_ISSUE_16_BIT(n, "k16.f32.bf16.bf16");                                    \
    } else {                                                                        \
      PMPP_ISSUE(n, "k8.f32.tf32.tf32", "");                                        \
    }                                                                               \
  }

// `flag` names the operand that follows the accumulators, whose number depends on the width.
#define PMPP_ISSUE_RS(n, types, transpose, flag)                                    \
  asm volatile("{\n.reg .b32 a<4>;\nmov.b64 {a0, a1}, %0;\nmov.b64 {a2, a3}, %1;\n" \
               ".reg .pred keep;\nsetp.ne.u32 keep, " flag ", 0;\n"                 \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32" types               \
               " {" PMPP_NAMES_##n "}, {a0, a1, a2, a3}, %2, keep, 1, 1, " transpose ";\n}" \
               : "+l"(a_low), "+l"(a_high), "+l"(b), PMPP_VALUES_##n : "r"(accumulate))

// The same with a in registers (RS), where a warp's 16 rows are laid out as for mma.sync.
#define PMPP_DEFINE_WGMMA_RS(n, flag)                                               \
  template <typename Element, bool kTransposeB>                                     \
  __device__ __forceinline__ void wgmma(float (&d)[n / 2], const uint32_t (&a)[4],  \
                                        uint64_t b, uint32_t accumulate) {          \
    uint64_t a_low = uint64_t{a[1]} << 32 | a[0], a_high = uint64_t{a[3]} << 32 | a[2]; \
    constexpr bool kHalf = std::is_same_v<Element, __half>;                         \
    if constexpr (kHalf && kTransposeB) PMPP_ISSUE_RS(n, ".f16.f16", "1", flag);    \
    else if constexpr (kHalf) PMPP_ISSUE_RS(n, ".f16.f16", "0", flag);              \
    else if constexpr (kTransposeB) PMPP_ISSUE_RS(n, ".bf16.bf16", "1", flag);      \
    else PMPP_ISSUE_RS(n, ".bf16.bf16", "0", flag);                                 \
  }

PMPP_DEFINE_WGMMA_RS(8, "%7")
PMPP_DEFINE_WGMMA_RS(16, "%11")
PMPP_DEFINE_WGMMA_RS(32, "%19")
PMPP_DEFINE_WGMMA_RS(64, "%35")
PMPP_DEFINE_WGMMA_RS(128, "%67")
PMPP_DEFINE_WGMMA_RS(192, "%99")
PMPP_DEFINE_WGMMA_RS(256, "%131")
PMPP_EACH_WIDTH(PMPP_DEFINE_WGMMA)
// clang-format on

}  // namespace pmpp::ptx
