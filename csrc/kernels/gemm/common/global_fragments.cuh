// Fragments for mma.sync that lanes read straight from global memory, at any strides.
#pragma once

#include "../../element.cuh"
#include "format.cuh"
#include "tensor_ref.cuh"

namespace pmpp::gemm {

// A lane's elements of one row of `a`, or one column of `b`, for `kSteps` MMAs: two neighbours of
// every eight. Loads are only issued here, and `get` is the first to wait for them.
template <typename Format, int kSteps>
class GlobalFragments {
  using Source = Unsigned<Format::kIs16Bit ? 2 : 4>;

 public:
  using Fragments = uint32_t[kSteps][Format::kComponents][2];

  // `left` elements of K remain from `from` on. `steps` is the same across the warp.
  template <bool kPaired>
  __device__ __forceinline__ void load(const char* from, int64_t stride, int left,
                                       int steps = kSteps) {
    if (kPaired) stride = sizeof(Source);
#pragma unroll
    for (uint32_t& word : words_) word = 0;
#pragma unroll
    for (int step = 0; step < kSteps && step < steps; ++step, from += 16 * stride) {
      load_step<kPaired>(step, from, stride, left - 16 * step);
    }
  }

  // The same with no bounds checks, which takes a fraction of the instructions.
  __device__ __forceinline__ void load_whole(const TensorRef& matrix, const char* from) {
    matrix.paired ? load<true>(from, 0, 16 * kSteps)
                  : load<false>(from, matrix.column, 16 * kSteps);
  }

  __device__ __forceinline__ void get(Fragments& to) const {
    uint32_t components[Format::kComponents][2 * kSteps];
    if constexpr (Format::kIs16Bit) {
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i)
        components[0][i] = words_[2 * i + 1] << 16 | words_[2 * i];
    } else {
      Format::split(words_, components);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSteps * Format::kComponents; ++i) {
      const int component = i / (2 * kSteps), pair = i % (2 * kSteps);
      to[pair / 2][component][pair % 2] = components[component][pair];
    }
  }

 private:
  template <bool kPaired>
  __device__ __forceinline__ void load_step(int step, const char* from, int64_t stride, int left) {
#pragma unroll
    for (int i = 0; i < 2; ++i, from += 8 * stride) {
      uint32_t &low = words_[4 * step + 2 * i], &high = words_[4 * step + 2 * i + 1];
      if (8 * i >= left) continue;
      if constexpr (!kPaired) {
        low = *reinterpret_cast<const Source*>(from);
        if (8 * i + 1 < left) high = *reinterpret_cast<const Source*>(from + stride);
      } else if constexpr (Format::kIs16Bit) {
        low = *reinterpret_cast<const uint32_t*>(from);
      } else {
        const uint2 pair = *reinterpret_cast<const uint2*>(from);
        low = pair.x, high = pair.y;
      }
    }
  }

  uint32_t words_[4 * kSteps];
};

}  // namespace pmpp::gemm
