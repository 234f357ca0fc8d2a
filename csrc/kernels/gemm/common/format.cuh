// The forms in which operands reach the tensor cores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cstdint>

#include "../../element.cuh"

namespace pmpp::gemm {

// Tiles step through K in slabs of one swizzled row of shared memory.
constexpr int kSlabBytes = 128;
// The sums of K's chunks are added in groups of this many; see reduce.cuh.
constexpr int kRadix = 32;

// Where a 16-byte unit of a slab's line lies. The permutation keeps ldmatrix free of bank
// conflicts.
__device__ __forceinline__ uint32_t swizzled(uint32_t line, uint32_t unit) {
  return line * kSlabBytes + (unit ^ line % 8) * 16;
}

struct Float16 {
  static constexpr const char* kName = "float16";
  using Element = __half;
  static constexpr int kPlanes = 1;
  static constexpr bool kNarrow = true;  // `out`, `bias` and `residual` may be 16-bit

  static __device__ __forceinline__ uint32_t pack(float low, float high) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
  static __device__ __forceinline__ float2 unpack(uint32_t pair) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
};

struct BFloat16 {
  static constexpr const char* kName = "bfloat16";
  using Element = __nv_bfloat16;
  static constexpr int kPlanes = 1;
  static constexpr bool kNarrow = true;

  static __device__ __forceinline__ uint32_t pack(float low, float high) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
  static __device__ __forceinline__ float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
};

struct TFloat32 {
  static constexpr const char* kName = "tf32";
  using Element = float;
  static constexpr int kPlanes = 1;
  static constexpr bool kNarrow = false;
};

// fp32 as three bf16 planes: x = p0 + p1 / 2^8 + p2 / 2^16, exactly, subnormals included.
struct BFloat16x3 {
  static constexpr const char* kName = "pieces";
  using Element = __nv_bfloat16;
  static constexpr int kPlanes = 3;
  static constexpr bool kNarrow = false;
  static constexpr float kPlaneScale = 256.f;

  // The bits of the next plane's share of `x`, which becomes what is left for the plane after.
  static __device__ __forceinline__ uint32_t peel(float& x) {
    const uint32_t truncated = __float_as_uint(x) & 0xffff0000;
    uint32_t piece = BFloat16::pack(0.f, x);
    if (isinf(__uint_as_float(piece))) piece = truncated;
    // A first plane of zero would turn inf * x into NaN, so round away from it.
    if (x != 0.f && __uint_as_float(piece) == 0.f) piece |= 0x10000;
    x = isfinite(x) ? __fmul_rn(__fsub_rn(x, __uint_as_float(piece)), kPlaneScale) : 0.f;
    return piece >> 16;
  }

  // Cuts `2 * kPairs` values, given as bits, into planes of pairs, as `peel` does. Nearly all need
  // none of its precautions, so two share each rounding and each scaling. The others, which are not
  // finite, round to infinity or have bits below bf16's range, leave a last piece that is no bf16.
  template <int kPairs>
  static __device__ __forceinline__ void split(const uint32_t* bits,
                                               uint32_t (&planes)[3][kPairs]) {
    uint32_t last = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      float low = __uint_as_float(bits[2 * i]), high = __uint_as_float(bits[2 * i + 1]);
      const auto take = [&] {
        const uint32_t pair = BFloat16::pack(low, high);
        const float2 pieces = BFloat16::unpack(pair);
        low = __fsub_rn(low, pieces.x), high = __fsub_rn(high, pieces.y);
        return pair;
      };
      planes[0][i] = take();
      planes[1][i] = scaled(take(), kPlaneScale);
      planes[2][i] = scaled(BFloat16::pack(low, high), kPlaneScale * kPlaneScale);
      last |= __float_as_uint(low) | __float_as_uint(high);
    }
    if (__builtin_expect((last & 0xffff) == 0, true)) return;

    // The pairs queue up, so that this rare code is there once.
    float queue[2 * kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) queue[i] = __uint_as_float(bits[i]);
#pragma unroll
    for (int i = 0; i < kPlanes * kPairs; ++i) planes[i / kPairs][i % kPairs] = 0;
#pragma unroll 1
    for (int turn = 0; turn < kPairs; ++turn) {
#pragma unroll
      for (auto& plane : planes) {
#pragma unroll
        for (int i = 1; i < kPairs; ++i) plane[i - 1] = plane[i];
        plane[kPairs - 1] = peel(queue[0]) | peel(queue[1]) << 16;
      }
#pragma unroll
      for (int i = 2; i < 2 * kPairs; ++i) queue[i - 2] = queue[i];
    }
  }

  static __device__ __forceinline__ uint32_t scaled(uint32_t pair, float factor) {
    return bit_cast<uint32_t>(
        __hmul2(bit_cast<__nv_bfloat162>(pair), __float2bfloat162_rn(factor)));
  }

  // A slab's product has three parts. That of order n is the sum, from zero and 16 terms at a
  // time, of the products of plane i of a and plane n - i of b, by rising i. Those past order 2 are
  // below fp32's last bit. No part depends on another, so any warp can compute it at any time.
  //
  // This adds one part; orders come in falling sequence. Tensor cores truncate as they add, so the
  // total stays out of them, and `carry` keeps what it loses to rounding.
  static __device__ __forceinline__ void add_part(float& total, float& carry, float part,
                                                  int order) {
    if (order == 2) {
      carry = __fmaf_rn(part, 1 / kPlaneScale / kPlaneScale, carry);
    } else if (order == 1) {
      // An infinite operand leaves NaN or either infinity here; the leading part alone decides.
      carry = __fmaf_rn(part, 1 / kPlaneScale, carry);
      if (!isfinite(carry)) carry = 0.f;
    } else {
      const float term = __fadd_rn(part, carry), sum = __fadd_rn(total, term);
      carry = __fsub_rn(term, __fsub_rn(sum, total));
      total = sum;
    }
  }

  // Adds a slab with registers for only one part. `multiply(part, order)` sets that.
  template <int kCount, typename Multiply>
  static __device__ __forceinline__ void add_slab(float (&total)[kCount], float (&carry)[kCount],
                                                  Multiply multiply) {
#pragma unroll
    for (int order = 2; order >= 0; --order) {
      float part[kCount];
      multiply(part, order);
#pragma unroll
      for (int i = 0; i < kCount; ++i) add_part(total[i], carry[i], part[i], order);
    }
  }

  // Ends a sum as a slab of zeros would, so that any number of those changes nothing.
  static __device__ __forceinline__ float settled(float total, float carry) {
    return __fadd_rn(total, isfinite(carry) ? carry : 0.f);
  }

  template <int kCount>
  static __device__ __forceinline__ void settle(float (&total)[kCount],
                                                const float (&carry)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] = settled(total[i], carry[i]);
  }
};

}  // namespace pmpp::gemm
