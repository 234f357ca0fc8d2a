// The epilogue, in panels of 16 rows. Each consumer warp writes its own, so none waits for another.
#pragma once

#include "staging.cuh"

namespace pmpp::gemm::sm90_general {

template <typename Shape>
class Writer {
  using Format = typename Shape::Format;
  static constexpr int kPanel = Shape::kPanel, kPerPanel = kPanel / 2;
  static constexpr unsigned kAcross = Shape::kWidth / kPanel;

 public:
  using Sums = float[Shape::kAccumulators];

  __device__ __forceinline__ Writer(const Params& params, char* shared, int warp)
      : epilogue_(params.epilogue),
        staging_(params, shared, warp),
        has_second_(params.second != Activation::kNone) {}

  // The general epilogue. `first` is the corner of the warp's first panel.
  __device__ __forceinline__ void write_directly(const Sums& sums, const Place& first) {
    for_each_fragment<kPerPanel, Shape::kPanels>(sums, [&](float (&values)[kPerPanel], int panel) {
      epilogue_.finish<Format>(values, corner_of(first, panel));
    });
    // Nothing is held; saying so frees those registers for the code above.
#pragma unroll
    for (uint32_t& pair : held_) pair = 0;
  }

  // Fetches what `hold` adds, before the product begins: a later load would wait behind the
  // producers'. The bias is one row, and the residual has a staging buffer for every panel.
  __device__ __forceinline__ void fetch_addends(const Place& first) {
    if (epilogue_.residual.data) {
      staging_.drain();
#pragma unroll 1
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        staging_.fetch(panel, corner_of(first, panel));
      }
    }
    if (!epilogue_.bias.data) return;
    Place place = first;
    place.column += threadIdx.x % 32;
    const char* from = epilogue_.bias.at(place);
#pragma unroll
    for (uint32_t& bits : bias_) {
      if (place.column >= 0 && place.column < epilogue_.n) {
        bits = epilogue_.bias.wide ? *reinterpret_cast<const uint32_t*>(from)
                                   : *reinterpret_cast<const uint16_t*>(from);
      }
      place.column += 32, from += 32 * epilogue_.bias.column;
    }
  }

  // Finishes the sums and rounds them, for `write_some` to write.
  __device__ __forceinline__ void hold(Sums& sums, const Place& first) {
    if (__builtin_expect(epilogue_.is_fused(), false)) {
      if (epilogue_.bias.data) add_bias(sums);
      activate(sums, epilogue_.activation);
      if (epilogue_.residual.data) add_residual(sums);
    }
#pragma unroll
    for (int i = 0; i < Shape::kAccumulators; i += 2)
      held_[i / 2] = Format::pack(sums[i], sums[i + 1]);
    first_ = first, next_ = 0;
  }

  __device__ __forceinline__ bool holding() const { return next_ < Shape::kPanels; }

  // Writes as many panels as staging has buffers. With a second output, each of the next calls
  // activates and writes one of those buffers, which is little enough for a stage to hide.
  __device__ __forceinline__ void write_some() {
    if (__builtin_expect(again_ >= 0, false)) return write_again();
    const int count = min(staging_.buffers(), Shape::kPanels - next_);
    staging_.fill(held_, next_);
#pragma unroll 1
    for (int i = 0; i < count; ++i) write(i, next_ + i, false);
    has_second_ ? again_ = 0 : next_ += count;
  }

  __device__ __forceinline__ void write_all() {
#pragma unroll 1
    while (holding()) write_some();
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void close() const { staging_.drain(); }

 private:
  static __device__ __forceinline__ Place corner_of(Place corner, int panel) {
    corner.row += panel / kAcross * 64;
    corner.column += panel % kAcross * kPanel;
    return corner;
  }

  __device__ __forceinline__ void write(int buffer, int panel, bool second) const {
    const Place corner = corner_of(first_, panel);
    if (epilogue_.contains(corner)) staging_.write(buffer, corner, second);
  }

  __device__ __forceinline__ void write_again() {
    staging_.template activate<Format>(again_);
    write(again_, next_++, true);
    if (++again_ == staging_.buffers() || !holding()) again_ = -1;
  }

  __device__ __forceinline__ void add_bias(Sums& sums) const {
#pragma unroll
    for (int column = 0; column < Shape::kWidth; column += 8) {
      const uint32_t bits = bias_[column / 32];
      const float mine = epilogue_.bias.wide ? __uint_as_float(bits) : Format::unpack(bits).x;
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const float term = __shfl_sync(~0u, mine, column % 32 + threadIdx.x % 4 * 2 + odd);
#pragma unroll
        for (int row = 0; row < 2 * Shape::kStack; ++row) {
          float& sum = sums[row / 2 * Shape::kWidth / 2 + column / 2 + row % 2 * 2 + odd];
          sum = __fadd_rn(sum, term);
        }
      }
    }
  }

  __device__ __forceinline__ void add_residual(Sums& sums) const {
    ptx::copy_wait<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Shape::kAccumulators; i += 8) {
      uint32_t pairs[4];
      staging_.read(pairs, i / kPerPanel, i % kPerPanel / 8);
#pragma unroll
      for (int j = 0; j < 4; ++j) add_pair<Format>(sums + i + 2 * j, pairs[j]);
    }
  }

  const Epilogue& epilogue_;
  Staging<kPanel> staging_;
  const bool has_second_;
  Place first_ = {};
  int next_ = Shape::kPanels;
  int again_ = -1;  // the buffer that holds panel `next_` of `out`, if the second output lacks it
  uint32_t held_[Shape::kAccumulators / 2] = {};
  uint32_t bias_[(Shape::kWidth + 31) / 32] = {};  // of columns l, l + 32, ... in lane l
};

}  // namespace pmpp::gemm::sm90_general
