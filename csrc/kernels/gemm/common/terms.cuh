// Fragments for mma.sync that lanes read straight from global memory, at any strides.
#pragma once

#include "../../element.cuh"
#include "format.cuh"
#include "view.cuh"

namespace pmpp::gemm {

// A lane's terms of a row of `a`, or a column of `b`, for each of `kSteps` instructions: two
// neighbours of each eight. No load here is waited for.
template <typename Format, int kSteps>
class Terms {
  using Source = Unsigned<Format::kNarrow ? 2 : 4>;

 public:
  using Fragments = uint32_t[kSteps][Format::kPlanes][2];

  // `left` terms remain from `from` on.
  template <bool kPaired>
  __device__ __forceinline__ void load_step(int step, const char* from, int64_t stride, int left) {
    if (kPaired) stride = sizeof(Source);
#pragma unroll
    for (int i = 0; i < 2; ++i, from += 8 * stride) {
      uint32_t &low = words_[4 * step + 2 * i], &high = words_[4 * step + 2 * i + 1];
      low = high = 0;
      if (8 * i >= left) continue;
      if constexpr (!kPaired) {
        low = *reinterpret_cast<const Source*>(from);
        if (8 * i + 1 < left) high = *reinterpret_cast<const Source*>(from + stride);
      } else if constexpr (Format::kNarrow) {
        low = *reinterpret_cast<const uint32_t*>(from);
      } else {
        const uint2 pair = *reinterpret_cast<const uint2*>(from);
        low = pair.x, high = pair.y;
      }
    }
  }

  // Consecutive steps of one line. `steps` is the same across the warp.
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

  // The same where no term is missing, which takes a fraction of the instructions.
  __device__ __forceinline__ void load_whole(const Strided& matrix, const char* from) {
    matrix.paired ? load<true>(from, 0, 16 * kSteps)
                  : load<false>(from, matrix.column, 16 * kSteps);
  }

  __device__ __forceinline__ void get(Fragments& to) const {
    uint32_t planes[Format::kPlanes][2 * kSteps];
    if constexpr (Format::kNarrow) {
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) planes[0][i] = words_[2 * i + 1] << 16 | words_[2 * i];
    } else {
      Format::split(words_, planes);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSteps * Format::kPlanes; ++i) {
      const int plane = i / (2 * kSteps), pair = i % (2 * kSteps);
      to[pair / 2][plane][pair % 2] = planes[plane][pair];
    }
  }

 private:
  uint32_t words_[4 * kSteps];
};

}  // namespace pmpp::gemm
