// sm90_general's epilogue. It works in subtiles of 16 rows by one panel's columns. Each consumer
// warp stores its own, so none waits for another.
#pragma once

#include "../../../ptx/pin.cuh"
#include "staging.cuh"

namespace pmpp::gemm::sm90_general {

template <typename Shape>
class Epilogue {
  using Format = typename Shape::Format;
  static constexpr int kPanel = Shape::kPanel, kPerSubtile = kPanel / 2;
  static constexpr unsigned kSubtilesN = Shape::kTileN / kPanel;

 public:
  using Accumulators = float[Shape::kAccumulators];

  __device__ __forceinline__ Epilogue(const Params& params, char* shared, int warp)
      : direct_(params.epilogue),
        staging_(params, shared, warp),
        has_second_(params.second != Activation::kNone) {}

  // Uses the direct epilogue. `first` is the origin of the warp's first subtile.
  __device__ __forceinline__ void write_directly(const Accumulators& acc, const Coord& first) {
    for_each_fragment<kPerSubtile, Shape::kSubtiles>(
        acc, [&](float (&values)[kPerSubtile], int subtile) {
          direct_.finish<Format>(values, origin_of(first, subtile));
        });
    // Overwriting `held_` ends its live range, which frees its registers for the code above.
#pragma unroll
    for (uint32_t& pair : held_) pair = 0;
  }

  // Loads the bias and the residual before the main loop, since a later load would queue behind the
  // producers' traffic. The bias is one row, and the residual has a staging buffer for every
  // subtile.
  __device__ __forceinline__ void fetch_addends(const Coord& first) {
    if (direct_.residual.data) {
      staging_.drain();
#pragma unroll 1
      for (int subtile = 0; subtile < Shape::kSubtiles; ++subtile) {
        staging_.fetch(subtile, origin_of(first, subtile));
      }
    }
    if (!direct_.bias.data) return;
    Coord coord = first;
    coord.column += threadIdx.x % 32;
    const char* from = direct_.bias.at(coord);
#pragma unroll
    for (uint32_t& bits : bias_) {
      if (coord.column >= 0 && coord.column < direct_.n) {
        bits = direct_.bias.is_fp32 ? *reinterpret_cast<const uint32_t*>(from)
                                    : *reinterpret_cast<const uint16_t*>(from);
      }
      coord.column += 32, from += 32 * direct_.bias.column;
    }
  }

  // Applies bias, activation and residual, and holds the rounded tile for `write_some`.
  __device__ __forceinline__ void hold(Accumulators& acc, const Coord& first) {
    if (__builtin_expect(direct_.is_fused(), false)) {
      if (direct_.bias.data) add_bias(acc);
      activate<Format, false>(acc, direct_.activation);
      if (__builtin_expect(is_stepwise(direct_.activation), false)) {
        activate_stepwise<Format>(acc, direct_.activation);
        // Unpacked bf16 values are integers to the compiler. Unless this makes them floats again,
        // ptxas serializes every wgmma.
        ptx::pin(acc);
      }
      if (direct_.residual.data) add_residual(acc);
    }
#pragma unroll
    for (int i = 0; i < Shape::kAccumulators; i += 2)
      held_[i / 2] = Format::pack(acc[i], acc[i + 1]);
    first_ = first, next_ = 0;
  }

  __device__ __forceinline__ bool holding() const { return next_ < Shape::kSubtiles; }

  // Stores as many subtiles as there are staging buffers. With a second output, each of the next
  // calls activates and stores one of those buffers, which is little enough work to hide behind one
  // stage's wgmmas.
  __device__ __forceinline__ void write_some() {
    if (__builtin_expect(second_buffer_ >= 0, false)) return write_second();
    const int count = min(staging_.buffers(), Shape::kSubtiles - next_);
    staging_.fill(held_, next_);
#pragma unroll 1
    for (int i = 0; i < count; ++i) write(i, next_ + i, false);
    has_second_ ? second_buffer_ = 0 : next_ += count;
  }

  __device__ __forceinline__ void write_all() {
#pragma unroll 1
    while (holding()) write_some();
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void close() const { staging_.drain(); }

 private:
  static __device__ __forceinline__ Coord origin_of(Coord origin, int subtile) {
    origin.row += subtile / kSubtilesN * 64;
    origin.column += subtile % kSubtilesN * kPanel;
    return origin;
  }

  __device__ __forceinline__ void write(int buffer, int subtile, bool second) const {
    const Coord origin = origin_of(first_, subtile);
    if (direct_.contains(origin)) staging_.write(buffer, origin, second);
  }

  __device__ __forceinline__ void write_second() {
    staging_.template activate<Format>(second_buffer_);
    write(second_buffer_, next_++, true);
    if (++second_buffer_ == staging_.buffers() || !holding()) second_buffer_ = -1;
  }

  __device__ __forceinline__ void add_bias(Accumulators& acc) const {
#pragma unroll
    for (int column = 0; column < Shape::kTileN; column += 8) {
      const uint32_t bits = bias_[column / 32];
      const float mine = direct_.bias.is_fp32 ? __uint_as_float(bits) : Format::unpack(bits).x;
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const float addend = __shfl_sync(~0u, mine, column % 32 + threadIdx.x % 4 * 2 + odd);
#pragma unroll
        for (int row = 0; row < 2 * Shape::kAtoms; ++row) {
          float& value = acc[row / 2 * Shape::kTileN / 2 + column / 2 + row % 2 * 2 + odd];
          value = __fadd_rn(value, addend);
        }
      }
    }
  }

  __device__ __forceinline__ void add_residual(Accumulators& acc) const {
    ptx::cp_async_wait<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Shape::kAccumulators; i += 8) {
      uint32_t pairs[4];
      staging_.read(pairs, i / kPerSubtile, i % kPerSubtile / 8);
#pragma unroll
      for (int j = 0; j < 4; ++j) add_pair<Format>(acc + i + 2 * j, pairs[j]);
    }
  }

  const DirectEpilogue& direct_;
  Staging<kPanel> staging_;
  const bool has_second_;
  Coord first_ = {};
  int next_ = Shape::kSubtiles;
  int second_buffer_ = -1;  // the buffer whose subtile, `next_`, is due to the second output, or -1
  uint32_t held_[Shape::kAccumulators / 2] = {};
  uint32_t bias_[Shape::kTileN / 32] = {};  // of columns l, l + 32, ... in lane l
};

}  // namespace pmpp::gemm::sm90_general
