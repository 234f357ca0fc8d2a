// Sums in fixed point, with units of 2^-39 of the largest term. Integer addition is associative, so
// the order does not matter. A softmax's masked elements then change no bit even in the middle of a
// row, and a mean has the same bits in any kernel that a compiler writes for it.
#pragma once

#include "../ptx/approximate.cuh"
#include "tree.cuh"

namespace pmpp::reduce {

constexpr int kFixedPointBits = 39;

// Adds the sums of `exp(x - maximum)` to `sum`, for rows of up to 2^23 elements. They mean nothing
// where the maximum is not finite.
template <typename Reader, int kRows>
__device__ __forceinline__ void softmax_sum(const Reader& reader, const float (&maximum)[kRows],
                                            int64_t (&sum)[kRows]) {
  // Conversions to 64-bit integers are slow. Adding one of these instead rounds a number to units
  // of 2^-19 or of 2^-39, and leaves the count of those units in the low bits of the sum.
  constexpr float kCoarse = 0x1p4f, kFine = 0x1.8p-16f, kLog2E = 1.44269504f;
  reader.for_each_leaf(true, -kInfinity, [&](const auto& leaf) {
    unsigned coarse[kRows] = {}, fine[kRows] = {};
#pragma unroll
    for (int k = 0; k < Reader::kLoads; ++k) {
      if (Reader::kWidth > 1 && !reader.has_any(leaf, k)) continue;
#pragma unroll
      for (int i = 0; i < Reader::kWidth; ++i) {
        const float weight = ptx::exp2((leaf.value(k, i) - maximum[i % kRows]) * kLog2E);
        const float rounded = weight + kCoarse, rest = weight - (rounded - kCoarse);
        coarse[i % kRows] += __float_as_int(rounded) - __float_as_int(kCoarse);
        fine[i % kRows] += __float_as_int(rest + kFine) - __float_as_int(kFine);
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      sum[r] += int64_t{coarse[r]} * (1 << 20) + static_cast<int>(fine[r]);
  });
  cta_reduce<kRows>(reader.layout.map, Add{}, sum);
}

// The means, as `fixed_point_mean` in ops/reduce/formula.py.
template <typename Reader, int kRows>
__device__ __forceinline__ void fixed_point_mean(const Reader& reader, float length,
                                                 float (&mean)[kRows]) {
  float largest[kRows], scale[kRows];
  row_max<true>(reader, largest);
  // A biased exponent.
  const auto unit = [&](int r) {
    return max((__float_as_int(largest[r]) >> 23) - kFixedPointBits, 1);
  };
  bool are_finite = true;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    scale[r] = __int_as_float((254 - unit(r)) << 23);
    are_finite &= !isinf(largest[r]);
  }

  int64_t sum[kRows] = {};
  const auto add = [&](float value, int r) { sum[r] += __float2ll_rz(value * scale[r]); };
  if (are_finite) {
    reader.for_each_value(true, 0.0f, add);
  } else {
    // The low word counts positive infinities and the high word negative ones. NaN is both.
    reader.for_each_value(true, 0.0f, [&](float value, int r) {
      if (!isinf(largest[r])) return add(value, r);
      sum[r] += int64_t{!(value > -kInfinity)} << 32 | !(value < kInfinity);
    });
  }
  cta_reduce<kRows>(reader.layout.map, Add{}, sum);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float finite = __fmul_rn(__ll2float_rn(sum[r]) / length, __int_as_float(unit(r) << 23));
    const float positive = static_cast<uint32_t>(sum[r]) ? kInfinity : 0.0f;
    mean[r] = isinf(largest[r]) ? positive - (sum[r] >> 32 ? kInfinity : 0.0f) : finite;
  }
}

}  // namespace pmpp::reduce
