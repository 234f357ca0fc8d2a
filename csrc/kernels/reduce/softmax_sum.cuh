// The denominator of a softmax, summed in fixed point with units of 2^-39. Integer addition is
// associative, so masked elements change no bit even in the middle of a row, as before an attention
// sink.
#pragma once

#include "tree.cuh"

namespace pmpp::reduce {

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
  constexpr int kLoads = kLoadsPerLeaf<kWidth>;
  const int64_t stride = int64_t{kWidth} << map.log2_lanes;
  uint64_t sum[1] = {};
  bool has_nan = false;
#pragma unroll 1
  for (int64_t first = map.lane() * kWidth; first < row.end; first += kLoads * stride) {
    Vector<T, kWidth> raw[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) raw[k] = row.load(first + k * stride);
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const unsigned valid_mask = row.valid_mask(first + k * stride);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float weight = valid_mask >> i & 1 ? expf(convert<float>(raw[k][i]) - maximum) : 0.0f;
        has_nan |= isnan(weight);
        sum[0] += __float2ull_rn(weight * 0x1p39f);
      }
    }
  }
  if (has_nan) sum[0] = AddFixedPoint::kNan;
  __syncthreads();  // Others may still be reading the maximum from shared memory.
  const uint64_t total = cta_reduce(map, AddFixedPoint{}, sum);
  return total & AddFixedPoint::kNan ? __builtin_nanf("") : __ull2float_rn(total) * 0x1p-39f;
}

}  // namespace pmpp::reduce
