// The epilogue, in panels of 16 rows. Each consumer warp writes its own, so none waits for another.
#pragma once

#include "staging.cuh"

namespace pmpp::matmul::hopper {

template <typename Shape>
class Writer {
  using Format = typename Shape::Format;
  static constexpr int kPanel = Shape::kPanel;
  static constexpr unsigned kAcross = Shape::kWidth / kPanel;
  using Values = float[kPanel / 2];

 public:
  __device__ __forceinline__ Writer(const Params& params, char* shared, int warp)
      : params_(params), epilogue_(params.epilogue), staging_(params, shared, warp) {}

  // Rounds a plain product, for `write_one` to write while the tensor cores work on the next.
  // `first` is the corner of the warp's first panel.
  __device__ __forceinline__ void hold(const float* sums, const Place& first) {
    first_ = first;
    round(held_, sums);
    next_ = 0;
  }

  __device__ __forceinline__ bool holding() const {
    return Format::kNarrow && next_ < Shape::kPanels;
  }

  __device__ __forceinline__ void write_one() {
    const Place corner = corner_of(next_);
    if (epilogue_.contains(corner)) staging_.write(staging_.claim(), held_, next_, corner);
    ++next_;
  }

  __device__ __forceinline__ void write_all() {
#pragma unroll 1
    while (holding()) write_one();
  }

  // Starts a tile that `write_fused` will end. A load made then would queue behind the producers'.
  __device__ __forceinline__ void read_early(const Place& first) {
    first_ = first;
    if constexpr (Shape::kReadsEarly) {
      if (params_.early_residual) {
        staging_.drain();
#pragma unroll 1
        for (int panel = 0; panel < Shape::kPanels; ++panel) staging_.fetch(panel, corner_of(panel));
      }
#pragma unroll
      for (int i = 0; i < kAcross; ++i) {
        Place place = corner_of(i);
        place.column += threadIdx.x % 32 * 2;
        const bool wanted = params_.early_bias && place.column < epilogue_.n;
        bias_[i] = wanted ? *reinterpret_cast<const uint32_t*>(epilogue_.bias.at(place)) : 0;
      }
    }
  }

  __device__ __forceinline__ void write_fused(const float* sums) {
    const bool staged = Shape::kReadsEarly && params_.early_residual;
    ptx::copy_wait<0>();
    __syncwarp();
    for_each_fragment<kPanel / 2, Shape::kPanels>(sums, [&](Values& values, int panel) {
      const Place corner = corner_of(panel);
      if (!epilogue_.contains(corner)) return;
      add_bias(values, panel, corner);
      activate(values, epilogue_.activation);
      add_residual(values, panel, corner);
      if (Shape::kHolds && (!Format::kNarrow || params_.store == Store::kDirect)) {
        epilogue_.store<Format>(values, corner);
      } else {
        uint32_t pairs[kPanel / 4];
        round(pairs, values);
        staging_.write(staged ? panel : staging_.claim(), pairs, 0, corner);
      }
    });
    // Nothing is held; saying so frees those registers for the code above.
#pragma unroll
    for (uint32_t& pair : held_) pair = 0;
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void close() const { staging_.drain(); }

 private:
  __device__ __forceinline__ Place corner_of(int panel) const {
    Place corner = first_;
    corner.row += panel / kAcross * 64;
    corner.column += panel % kAcross * kPanel;
    return corner;
  }

  template <int kCount>
  static __device__ __forceinline__ void round(uint32_t (&pairs)[kCount], const float* values) {
    if constexpr (Format::kNarrow) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) pairs[i] = Format::pack(values[2 * i], values[2 * i + 1]);
    }
  }

  __device__ __forceinline__ void add_bias(Values& values, int panel, const Place& corner) const {
    if constexpr (Shape::kReadsEarly) {
      if (params_.early_bias) {
        uint32_t mine = 0;
#pragma unroll
        for (int i = 0; i < kAcross; ++i) mine |= i == panel % kAcross ? bias_[i] : 0;
#pragma unroll
        for (int i = 0; i < kPanel / 2; i += 4) {
          const uint32_t pair = __shfl_sync(~0u, mine, i + threadIdx.x % 4);
          add_pair<Format>(values + i, pair);
          add_pair<Format>(values + i + 2, pair);
        }
        return;
      }
    }
    if constexpr (Shape::kHolds) epilogue_.add<Format>(values, epilogue_.bias, corner);
  }

  __device__ __forceinline__ void add_residual(Values& values, int panel,
                                               const Place& corner) const {
    if constexpr (Shape::kReadsEarly) {
      if (params_.early_residual) {
#pragma unroll
        for (int move = 0; move < kPanel / 16; ++move) {
          uint32_t pairs[4];
          staging_.read(pairs, panel, move);
#pragma unroll
          for (int i = 0; i < 4; ++i) add_pair<Format>(values + 8 * move + 2 * i, pairs[i]);
        }
        return;
      }
    }
    if constexpr (Shape::kHolds) epilogue_.add<Format>(values, epilogue_.residual, corner);
  }

  const Params& params_;
  const Epilogue& epilogue_;
  Staging<kPanel> staging_;
  Place first_ = {};
  int next_ = Shape::kPanels;
  uint32_t held_[Shape::kAccumulators / 2] = {};
  uint32_t bias_[kAcross] = {};  // columns 2 l and 2 l + 1 of each panel, in lane l
};

}  // namespace pmpp::matmul::hopper
