// The forms in which operands reach the tensor cores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cstdint>

#include "../../element.cuh"

namespace pmpp::gemm {

// A main loop steps through K in k_blocks, each as long as one swizzled row of shared memory.
constexpr int kBlockKBytes = 128;
constexpr int kBlockK = kBlockKBytes / 2;  // in 16-bit elements
// K is cut into chunks, each accumulated from zero, so that the bits do not depend on how it is
// split. The chunks' results are added in groups of this many; see split_k_reduce.cuh.
constexpr int kRadix = 32;

// The offset of a 16-byte unit of a row, under the 128-byte swizzle, which keeps ldmatrix free of
// bank conflicts.
__device__ __forceinline__ uint32_t swizzled(uint32_t row, uint32_t unit) {
  return row * kBlockKBytes + (unit ^ row % 8) * 16;
}

struct Float16 {
  using Element = __half;
  static constexpr int kComponents = 1;
  static constexpr bool kIs16Bit = true;  // the call's operands, and so perhaps its result

  static __device__ __forceinline__ uint32_t pack(float low, float high) {
    return pack_pair<Element>(low, high);
  }
  static __device__ __forceinline__ float2 unpack(uint32_t pair) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
};

struct BFloat16 {
  using Element = __nv_bfloat16;
  static constexpr int kComponents = 1;
  static constexpr bool kIs16Bit = true;

  static __device__ __forceinline__ uint32_t pack(float low, float high) {
    return pack_pair<Element>(low, high);
  }
  static __device__ __forceinline__ float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
};

struct TFloat32 {
  using Element = float;
  static constexpr int kComponents = 1;
  static constexpr bool kIs16Bit = false;
};

// The bf16x3 split: fp32 as three bf16 components, x = c0 + c1 / 2^8 + c2 / 2^16, exactly,
// subnormals included.
struct BFloat16x3 {
  using Element = __nv_bfloat16;
  static constexpr int kComponents = 3;
  static constexpr bool kIs16Bit = false;
  static constexpr float kComponentScale = 256.f;

  // Returns the bits of the next component of `x`, and leaves the scaled remainder in `x`.
  static __device__ __forceinline__ uint32_t peel(float& x) {
    const uint32_t truncated = __float_as_uint(x) & 0xffff0000;
    uint32_t component = BFloat16::pack(0.f, x);
    if (isinf(__uint_as_float(component))) component = truncated;
    // A first component of zero would turn inf * x into NaN, so round away from zero.
    if (x != 0.f && __uint_as_float(component) == 0.f) component |= 0x10000;
    x = isfinite(x) ? __fmul_rn(__fsub_rn(x, __uint_as_float(component)), kComponentScale) : 0.f;
    return component >> 16;
  }

  // Splits `2 * kPairs` fp32 values, given as bits, into packed pairs of each component. The fast
  // path handles two values in each instruction, and leaves out the special cases of `peel`. Those
  // are values that are not finite, round to infinity or have bits below bf16's range, and each
  // shows as a last remainder that is not a bf16.
  template <int kPairs>
  static __device__ __forceinline__ void split(const uint32_t* bits,
                                               uint32_t (&components)[3][kPairs]) {
    uint32_t last = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      float low = __uint_as_float(bits[2 * i]), high = __uint_as_float(bits[2 * i + 1]);
      const auto take = [&] {
        const uint32_t pair = BFloat16::pack(low, high);
        const float2 rounded = BFloat16::unpack(pair);
        low = __fsub_rn(low, rounded.x), high = __fsub_rn(high, rounded.y);
        return pair;
      };
      components[0][i] = take();
      components[1][i] = scaled(take(), kComponentScale);
      components[2][i] = scaled(BFloat16::pack(low, high), kComponentScale * kComponentScale);
      last |= __float_as_uint(low) | __float_as_uint(high);
    }
    if (__builtin_expect((last & 0xffff) == 0, true)) return;

    // The slow path is a rolled loop that shifts the pairs through registers, to keep its code
    // small.
    float queue[2 * kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) queue[i] = __uint_as_float(bits[i]);
#pragma unroll
    for (int i = 0; i < kComponents * kPairs; ++i) components[i / kPairs][i % kPairs] = 0;
#pragma unroll 1
    for (int turn = 0; turn < kPairs; ++turn) {
#pragma unroll
      for (auto& component : components) {
#pragma unroll
        for (int i = 1; i < kPairs; ++i) component[i - 1] = component[i];
        component[kPairs - 1] = peel(queue[0]) | peel(queue[1]) << 16;
      }
#pragma unroll
      for (int i = 2; i < 2 * kPairs; ++i) queue[i - 2] = queue[i];
    }
  }

  static __device__ __forceinline__ uint32_t scaled(uint32_t pair, float factor) {
    return bit_cast<uint32_t>(
        __hmul2(bit_cast<__nv_bfloat162>(pair), __float2bfloat162_rn(factor)));
  }

  // A k_block gives three products. That of order n is the sum over rising i of component i of a
  // times component n - i of b, accumulated from zero and 16 elements at a time. Orders past 2 are
  // below fp32's last bit. The products are independent, so any warp can compute one at any time.
  //
  // This adds one product to the total, and is called for order 2, then 1, then 0. Tensor cores
  // truncate as they add, so the total is kept outside them, as a Kahan sum whose compensation is
  // `carry`.
  static __device__ __forceinline__ void add_product(float& total, float& carry, float product,
                                                     int order) {
    if (order == 2) {
      carry = __fmaf_rn(product, 1 / kComponentScale / kComponentScale, carry);
    } else if (order == 1) {
      // An infinite operand leaves NaN or either infinity here, so order 0 alone decides.
      carry = __fmaf_rn(product, 1 / kComponentScale, carry);
      if (!isfinite(carry)) carry = 0.f;
    } else {
      const float term = __fadd_rn(product, carry), sum = __fadd_rn(total, term);
      carry = __fsub_rn(term, __fsub_rn(sum, total));
      total = sum;
    }
  }

  // Adds a k_block, using registers for only one product, which `multiply(product, order)`
  // computes.
  template <int kCount, typename Multiply>
  static __device__ __forceinline__ void add_k_block(float (&total)[kCount], float (&carry)[kCount],
                                                     Multiply multiply) {
#pragma unroll
    for (int order = 2; order >= 0; --order) {
      float product[kCount];
      multiply(product, order);
#pragma unroll
      for (int i = 0; i < kCount; ++i) add_product(total[i], carry[i], product[i], order);
    }
  }

  // Adds the last compensation, exactly as a k_block of zeros would, so padding K changes no bit.
  static __device__ __forceinline__ float finished_sum(float total, float carry) {
    return __fadd_rn(total, isfinite(carry) ? carry : 0.f);
  }

  template <int kCount>
  static __device__ __forceinline__ void finish_sum(float (&total)[kCount],
                                                    const float (&carry)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] = finished_sum(total[i], carry[i]);
  }
};

}  // namespace pmpp::gemm
