// A consumer warp's own shared memory, through which the epilogue passes subtiles of 16 rows. That
// turns the accumulators' scattered pairs into whole rows for `out`, and the residual's rows into
// pairs.
#pragma once

#include "../../../element.cuh"
#include "../../../ptx/barrier.cuh"
#include "../../../ptx/mma.cuh"
#include "../../../ptx/tma.cuh"
#include "params.cuh"

namespace pmpp::gemm::sm90_general {

template <int kPanel>
class Staging {
  static constexpr int kRowBytes = 2 * kPanel, kSubtileBytes = 16 * kRowBytes;
  // One ldmatrix or stmatrix moves 16 columns, four pairs for each lane.
  static constexpr int kMoves = kPanel / 16;

 public:
  __device__ __forceinline__ Staging(const Params& params, char* shared, int warp)
      : params_(params),
        start_(shared + params.staging_offset + warp * params.staging_buffers * kSubtileBytes) {}

  // Returns once no TMA store still reads a buffer.
  __device__ __forceinline__ void drain() const {
    ptx::tma_store_wait();
    __syncwarp();
  }

  // Starts copying the residual's subtile at `origin`. It has landed after `ptx::cp_async_wait`.
  __device__ __forceinline__ void fetch(int buffer, Coord origin) const {
    constexpr int kUnits = kRowBytes / 16, kRowsAtOnce = 32 / kUnits;
    const DirectEpilogue& epilogue = params_.epilogue;
    const int top = threadIdx.x % 32 / kUnits, unit = threadIdx.x % kUnits;
    origin.row += top, origin.column += 8 * unit;
    const int bytes = 2 * min(epilogue.n - origin.column, 8);
    const char* from = epilogue.residual.at(origin);
#pragma unroll
    for (int row = 0; row < 16; row += kRowsAtOnce, from += kRowsAtOnce * epilogue.residual.row) {
      if (bytes > 0 && origin.row + row < epilogue.m) {
        ptx::cp_async(address(buffer) + swizzled(top + row, 16 * unit), from, bytes);
      }
    }
    ptx::cp_async_commit();
  }

  // A lane's pairs of the `move`-th 16 columns.
  __device__ __forceinline__ void read(uint32_t (&pairs)[4], int buffer, int move) const {
    ptx::ldmatrix<false>(pairs, lane_row(buffer, move));
  }

  // Fills the buffers with the subtiles of `pairs`, from subtile `first` on.
  template <int kCount>
  __device__ __forceinline__ void fill(const uint32_t (&pairs)[kCount], int first) const {
    drain();
    // Registers have no run-time index, so the code has the stmatrix of every subtile, and
    // predicates choose among them.
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const uint32_t buffer = i / kMoves - first;
      ptx::stmatrix<false>(lane_row(buffer, i % kMoves), pairs + 4 * i,
                           buffer < params_.staging_buffers);
    }
    publish();
  }

  // Applies the second output's activation to a buffer that has been stored to `out`. Buffers must
  // be taken in order.
  template <typename Format>
  __device__ __forceinline__ void activate(int buffer) const {
    if (buffer == 0) drain();
    auto* pairs = reinterpret_cast<Vector<uint32_t, 4>*>(start_ + buffer * kSubtileBytes);
#pragma unroll 1
    for (int at = threadIdx.x % 32; at < kSubtileBytes / kVectorBytes; at += 32) {
      Vector<uint32_t, 4> vector = pairs[at];
      float values[8];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = Format::unpack(vector[i]);
        values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
      }
      gemm::activate<Format>(values, params_.second);
#pragma unroll
      for (int i = 0; i < 4; ++i) vector[i] = Format::pack(values[2 * i], values[2 * i + 1]);
      pairs[at] = vector;
    }
    publish();
  }

  // Writes a filled buffer to `out`, or to the second output, at `origin`.
  __device__ __forceinline__ void write(int buffer, const Coord& origin, bool second) const {
    // The tensor map of a skewed `out` has other rows on both sides of each row, so TMA would not
    // clip a subtile at a row's end.
    const Skew& skew = params_.out_skew;
    const bool at_end = origin.column < 0 || origin.column + kPanel > params_.epilogue.n;
    if (params_.store == Store::kStaged || (skew.mask && at_end)) {
      copy_rows(start_ + buffer * kSubtileBytes, origin, second ? params_.second_offset : 0);
    } else if (ptx::elect_one()) {
      const ptx::TmaCoord at = {origin.column + skew.start(origin.inner), origin.row, 0,
                                skew.mask ? 0 : origin.inner, origin.outer};
      ptx::tma_store(params_.maps[2 + second], at, address(buffer));
    }
    __syncwarp();
  }

  __device__ __forceinline__ int buffers() const { return params_.staging_buffers; }

 private:
  __device__ __forceinline__ void publish() const {
    if (params_.store != Store::kStaged) ptx::fence_proxy_async();
    __syncwarp();
  }

  // TMA's swizzle for lines of this width, which also keeps stmatrix free of bank conflicts.
  static __device__ __forceinline__ uint32_t swizzled(uint32_t line, uint32_t byte) {
    const uint32_t offset = line * kRowBytes + byte;
    return offset ^ (offset >> 3 & (kRowBytes - 16));
  }

  __device__ __forceinline__ uint32_t address(int buffer) const {
    return __cvta_generic_to_shared(start_ + buffer * kSubtileBytes);
  }

  __device__ __forceinline__ uint32_t lane_row(int buffer, int move) const {
    return address(buffer) + (swizzled(threadIdx.x % 16, threadIdx.x & 16) ^ 32 * move);
  }

  // For an `out` that TMA cannot address: lanes lie along a row, one element each.
  __device__ __forceinline__ void copy_rows(const char* buffer, Coord origin,
                                            int64_t offset) const {
    constexpr int kRowsAtOnce = 4, kRuns = kPanel / 32;
    const DirectEpilogue& epilogue = params_.epilogue;
    const int lane = threadIdx.x % 32, rows = min(16, epilogue.m - origin.row);
    origin.column += lane;
    const int remaining = epilogue.n - origin.column;
    char* to = epilogue.out.at(origin) + offset;
#pragma unroll 1
    for (int top = 0; top < rows; top += kRowsAtOnce) {
      uint16_t values[kRowsAtOnce][kRuns];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce * kRuns; ++i) {
        const uint32_t from = swizzled(top + i / kRuns, 2 * (lane + i % kRuns * 32));
        values[i / kRuns][i % kRuns] = *reinterpret_cast<const uint16_t*>(buffer + from);
      }
#pragma unroll
      for (int row = 0; row < kRowsAtOnce; ++row, to += epilogue.out.row) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          if (32 * run < remaining && origin.column + 32 * run >= 0 && top + row < rows) {
            *reinterpret_cast<uint16_t*>(to + 32 * run * epilogue.out.column) = values[row][run];
          }
        }
      }
    }
  }

  const Params& params_;
  char* const start_;
};

}  // namespace pmpp::gemm::sm90_general
