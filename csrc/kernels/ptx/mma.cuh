// mma.sync, and the ldmatrix, stmatrix and cp.async instructions that move its operands.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace pmpp::ptx {

// Rounds as TMA does on Hopper, the only card whose kernels use TF32.
__device__ __forceinline__ uint32_t to_tf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// d (16×8) += a (16×16) b (16×8), or for `float` half as deep and in TF32.
template <typename Element>
__device__ __forceinline__ void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define PMPP_MMA(depth, type, in)                                            \
  asm("mma.sync.aligned.m16n8k" depth ".row.col.f32." type "." type          \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(in(a[0])), "r"(in(a[1])), "r"(in(a[2])), "r"(in(a[3])), "r"(in(b0)), "r"(in(b1)))
  if constexpr (std::is_same_v<Element, float>) {
    PMPP_MMA("8", "tf32", to_tf32);
  } else if constexpr (std::is_same_v<Element, __half>) {
    PMPP_MMA("16", "f16", );
  } else {
    PMPP_MMA("16", "bf16", );
  }
#undef PMPP_MMA
}

// Transposes an 8×8 matrix of 16-bit elements, of which each lane holds a pair.
__device__ __forceinline__ uint32_t movmatrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four 8×8 matrices of 16-bit elements. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTranspose>
__device__ __forceinline__ void ldmatrix(uint32_t (&to)[4], uint32_t row) {
#define PMPP_LDMATRIX(option)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                         \
               : "r"(row)                                                                   \
               : "memory")
  if constexpr (kTranspose) {
    PMPP_LDMATRIX(".trans");
  } else {
    PMPP_LDMATRIX("");
  }
#undef PMPP_LDMATRIX
}

// The reverse of `ldmatrix`, from Hopper on. `enabled` is the same across the warp.
template <bool kTranspose>
__device__ __forceinline__ void stmatrix(uint32_t row, const uint32_t* from, bool enabled) {
#define PMPP_STMATRIX(option)                                                        \
  asm volatile(                                                                      \
      "{\n.reg .pred on;\nsetp.ne.u32 on, %5, 0;\n"                                  \
      "@on stmatrix.sync.aligned.m8n8.x4" option                                     \
      ".shared.b16 [%0], {%1, %2, %3, %4};\n}" ::"r"(row),                           \
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(uint32_t{enabled}) \
      : "memory")
  if constexpr (kTranspose) {
    PMPP_STMATRIX(".trans");
  } else {
    PMPP_STMATRIX("");
  }
#undef PMPP_STMATRIX
}

// Starts a copy of 16 bytes, of which the first `bytes` are read and the rest are zeros.
__device__ __forceinline__ void cp_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

// Starts a copy of 4 or 16 bytes, or of as many zeros unless `reads`. Only 4 go through L1.
template <int kBytes>
__device__ __forceinline__ void cp_async_or_zero(uint32_t to, const void* from, bool reads) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
            to),
        "l"(from), "r"(uint32_t{reads})
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" ::"r"(
            to),
        "l"(from), "r"(uint32_t{reads})
        : "memory");
  }
}

// Arrives at the mbarrier once this thread's copies so far have landed.
__device__ __forceinline__ void cp_async_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Returns once all but the newest `kPending` of this thread's committed groups have landed.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace pmpp::ptx
