// The epilogue: each consumer warp writes its own rows, so no warp waits for another.
#pragma once

#include "../../ptx/mma.cuh"
#include "../../ptx/tma.cuh"
#include "pipeline.cuh"

namespace pmpp::matmul::hopper {

// Works in panels of 16 rows. A 16-bit panel passes through shared memory, which turns the
// accumulators' scattered pairs into whole rows.
template <typename Shape>
class Writer {
  using Format = typename Shape::Format;
  static constexpr int kPanel = Shape::kPanel, kRowBytes = 2 * kPanel;
  static constexpr int kPanelBytes = 16 * kRowBytes;

 public:
  __device__ __forceinline__ Writer(const Params& params, char* shared, int warp)
      : params_(params),
        staging_(shared + params.staging_offset + warp * params.staging_buffers * kPanelBytes) {}

  // Applies the epilogue to the warp's sums, whose corner is `first`, and writes them.
  __device__ __forceinline__ void write_fused(const float* sums, const Place& first) {
    corner_ = first;
    const Epilogue& epilogue = params_.epilogue;
    epilogue.for_each_result<Format, kPanel / 2, Shape::kPanels>(
        sums, [&](int panel) { return corner_of(panel); },
        [&](const float (&values)[kPanel / 2], const Place& corner) {
          if (!Format::kNarrow || params_.store == Store::kDirect) {
            epilogue.store<Format>(values, corner);
          } else {
            uint32_t pairs[kPanel / 4];
            round(pairs, values);
            write_staged(pairs, 0, corner);
          }
        });
    // Nothing is held; saying so frees those registers for the code above.
#pragma unroll
    for (uint32_t& pair : held_) pair = 0;
  }

  // Rounds a plain product, for `write_one` to write while the tensor cores work on the next.
  __device__ __forceinline__ void hold(const float* sums, const Place& first) {
    corner_ = first;
    round(held_, sums);
    next_ = 0;
  }

  __device__ __forceinline__ bool holding() const {
    return Format::kNarrow && next_ < Shape::kPanels;
  }

  __device__ __forceinline__ void write_one() {
    write_staged(held_, next_, corner_of(next_));
    ++next_;
  }

  __device__ __forceinline__ void write_all() {
#pragma unroll 1
    while (holding()) write_one();
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void close() const { ptx::tma_store_wait<0>(); }

 private:
  __device__ __forceinline__ Place corner_of(int panel) const {
    constexpr unsigned kAcross = Shape::kWidth / kPanel;
    Place corner = corner_;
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

  // TMA's swizzle for rows of this width, which also keeps stmatrix free of bank conflicts.
  static __device__ __forceinline__ uint32_t swizzled(int row, int byte) {
    const uint32_t offset = row * kRowBytes + byte;
    return offset ^ (offset >> 3 & (kRowBytes - 16));
  }

  // Registers have no run-time index, so every panel's stores are there and one's are enabled.
  template <int kCount>
  static __device__ __forceinline__ void stage(uint32_t buffer, const uint32_t (&pairs)[kCount],
                                               int panel) {
    constexpr int kStores = kPanel / 16;
    const int lane = threadIdx.x % 32;
    const uint32_t first = swizzled(lane % 16, lane / 16 * 16);
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      ptx::store_matrices(buffer + (first ^ 32 * (i % kStores)), pairs + 4 * i,
                          i / kStores == panel);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void write_staged(const uint32_t (&pairs)[kCount], int panel,
                                               const Place& corner) {
    if (!params_.epilogue.contains(corner)) return;
    if (params_.staging_buffers == 1) {
      ptx::tma_store_wait<0>();
    } else {
      ptx::tma_store_wait<1>();
      turn_ ^= kPanelBytes;
    }
    __syncwarp();
    const uint32_t buffer = __cvta_generic_to_shared(staging_ + turn_);
    stage(buffer, pairs, panel);
    ptx::publish_to_tma();
    __syncwarp();
    if (params_.store != Store::kTma) {
      copy_rows(staging_ + turn_, corner);
    } else if (threadIdx.x % 32 == 0) {
      ptx::tma_store(params_.maps[2], {corner.column, corner.row, corner.inner, corner.outer},
                     buffer, ptx::cache_policy(params_.store_evict_first));
    }
    __syncwarp();
  }

  // For an `out` that TMA cannot address: lanes lie along a row, one element each.
  __device__ __forceinline__ void copy_rows(const char* buffer, Place corner) const {
    const Epilogue& epilogue = params_.epilogue;
    const int lane = threadIdx.x % 32, rows = min(16, epilogue.m - corner.row);
    corner.column += lane;
    const int room = min(kPanel - lane, epilogue.n - corner.column);
    char* to = epilogue.out.at(corner);
#pragma unroll 1
    for (int top = 0; top < rows; top += 4) {
#pragma unroll
      for (int row = 0; row < 4; ++row, to += epilogue.out.row) {
#pragma unroll
        for (int column = 0; column < kPanel; column += 32) {
          const char* from = buffer + swizzled(top + row, 2 * (lane % kPanel + column));
          const uint16_t value = *reinterpret_cast<const uint16_t*>(from);
          if (column < room && top + row < rows) {
            *reinterpret_cast<uint16_t*>(to + column * epilogue.out.column) = value;
          }
        }
      }
    }
  }

  const Params& params_;
  char* const staging_;
  int turn_ = 0;
  Place corner_ = {};
  int next_ = Shape::kPanels;
  uint32_t held_[Shape::kAccumulators / 2] = {};
};

}  // namespace pmpp::matmul::hopper
