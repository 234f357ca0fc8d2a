// Sums in fixed point, with units of 2^-39 of the largest term. Integer addition is associative, so
// the order does not matter. A softmax's masked elements then change no bit even in the middle of a
// row, and a mean has the same bits in any kernel that a compiler writes for it.
#pragma once

#include "tree.cuh"

namespace pmpp::reduce {

constexpr int kFixedPointBits = 39;

// Calls `visit(value, is_valid)` for this thread's elements. An invalid one lies outside the row,
// and its value is zero.
template <typename T, int kWidth, typename Visit>
__device__ __forceinline__ void for_each_element(const Row<T, kWidth>& row, const ThreadMap& map,
                                                 Visit visit) {
  constexpr int kLoads = kLoadsPerLeaf<kWidth>;
  const int64_t stride = int64_t{kWidth} << map.log2_lanes;
#pragma unroll 1
  for (int64_t first = map.lane() * kWidth; first < row.end; first += kLoads * stride) {
    Vector<T, kWidth> raw[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) raw[k] = row.load(first + k * stride);
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const unsigned valid_mask = row.valid_mask(first + k * stride);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) visit(convert<float>(raw[k][i]), valid_mask >> i & 1);
    }
  }
}

// The top bit stands for NaN. The sum of up to 2^23 exponentials stays below it.
struct AddFixedPoint {
  static constexpr uint64_t kNan = uint64_t{1} << 63;
  __device__ __forceinline__ uint64_t operator()(uint64_t a, uint64_t b) const {
    return (a + b) | ((a | b) & kNan);
  }
};

template <typename T, int kWidth>
__device__ __forceinline__ float softmax_sum(const Row<T, kWidth>& row, const ThreadMap& map,
                                             float maximum) {
  constexpr float kOne = uint64_t{1} << kFixedPointBits;
  uint64_t sum[1] = {};
  bool has_nan = false;
  for_each_element(row, map, [&](float value, bool is_valid) {
    const float weight = is_valid ? expf(value - maximum) : 0.0f;
    has_nan |= isnan(weight);
    sum[0] += __float2ull_rn(weight * kOne);
  });
  if (has_nan) sum[0] = AddFixedPoint::kNan;
  __syncthreads();  // Others may still be reading the maximum from shared memory.
  const uint64_t total = cta_reduce(map, AddFixedPoint{}, sum);
  return total & AddFixedPoint::kNan ? __builtin_nanf("") : __ull2float_rn(total) / kOne;
}

// The mean, as `fixed_point_mean` in ops/reduce/formula.py.
template <typename T, int kWidth>
__device__ __forceinline__ float fixed_point_mean(const Row<T, kWidth>& row, const ThreadMap& map,
                                                  float length) {
  constexpr float kInfinity = __builtin_huge_valf();
  float largest[1] = {};
  // `fminf` makes NaN infinite.
  for_each_element(row, map, [&](float value, bool) {
    largest[0] = fmaxf(largest[0], fminf(fabsf(value), kInfinity));
  });
  const int exponent = __float_as_int(cta_reduce(map, Max{}, largest)) >> 23;
  const int unit = max(exponent - kFixedPointBits, 1);  // Both are biased.
  const bool is_finite = exponent < 255;

  int64_t sum[1] = {};
  if (is_finite) {
    const float scale = __int_as_float((254 - unit) << 23);
    for_each_element(row, map, [&](float value, bool) { sum[0] += __float2ll_rz(value * scale); });
  } else {
    // The low word counts positive infinities and the high word negative ones. NaN is both.
    for_each_element(row, map, [&](float value, bool) {
      sum[0] += int64_t{!(value > -kInfinity)} << 32 | !(value < kInfinity);
    });
  }
  __syncthreads();  // Others may still be reading the maximum from shared memory.
  const int64_t total = cta_reduce(map, [](int64_t a, int64_t b) { return a + b; }, sum);
  if (is_finite) return __fmul_rn(__ll2float_rn(total) / length, __int_as_float(unit << 23));
  return (static_cast<uint32_t>(total) ? kInfinity : 0.0f) - (total >> 32 ? kInfinity : 0.0f);
}

}  // namespace pmpp::reduce
