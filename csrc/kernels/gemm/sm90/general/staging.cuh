// A consumer warp's own shared memory. A panel of 16 rows passes through it, which turns the
// accumulators' scattered pairs into whole rows for `out`, and the residual's rows into pairs.
#pragma once

#include "../../../element.cuh"
#include "../../../ptx/barrier.cuh"
#include "../../../ptx/mma.cuh"
#include "../../../ptx/tma.cuh"
#include "params.cuh"

namespace pmpp::gemm::sm90_general {

template <int kPanel>
class Staging {
  static constexpr int kRowBytes = 2 * kPanel, kPanelBytes = 16 * kRowBytes;
  // A matrix instruction moves 16 columns, in four pairs a lane.
  static constexpr int kMoves = kPanel / 16;

 public:
  __device__ __forceinline__ Staging(const Params& params, char* shared, int warp)
      : params_(params),
        start_(shared + params.staging_offset + warp * params.staging_buffers * kPanelBytes) {}

  // Returns once no store reads any buffer.
  __device__ __forceinline__ void drain() const {
    ptx::tma_store_wait();
    __syncwarp();
  }

  // Starts copying the residual's panel at `corner`. It has landed after `ptx::copy_wait`.
  __device__ __forceinline__ void fetch(int buffer, Place corner) const {
    constexpr int kUnits = kRowBytes / 16, kRowsAtOnce = 32 / kUnits;
    const Epilogue& epilogue = params_.epilogue;
    const int top = threadIdx.x % 32 / kUnits, unit = threadIdx.x % kUnits;
    corner.row += top, corner.column += 8 * unit;
    const int bytes = 2 * min(epilogue.n - corner.column, 8);
    const char* from = epilogue.residual.at(corner);
#pragma unroll
    for (int row = 0; row < 16; row += kRowsAtOnce, from += kRowsAtOnce * epilogue.residual.row) {
      if (bytes > 0 && corner.row + row < epilogue.m) {
        ptx::copy_async(address(buffer) + swizzled(top + row, 16 * unit), from, bytes);
      }
    }
    ptx::copy_commit();
  }

  // A lane's pairs of the `move`-th 16 columns.
  __device__ __forceinline__ void read(uint32_t (&pairs)[4], int buffer, int move) const {
    ptx::load_matrices<false>(pairs, lane_row(buffer, move));
  }

  // Puts the panels of `pairs` from `first` on into the buffers, as many as there are.
  template <int kCount>
  __device__ __forceinline__ void fill(const uint32_t (&pairs)[kCount], int first) const {
    drain();
    if (params_.store == Store::kTransposed) {
      store_panels<true>(pairs, first);
    } else {
      store_panels<false>(pairs, first);
    }
    publish();
  }

  // Turns a buffer that was written to `out` into the second output's. Buffers come in order.
  template <typename Format>
  __device__ __forceinline__ void activate(int buffer) const {
    if (buffer == 0) drain();
    auto* pairs = reinterpret_cast<Vector<uint32_t, 4>*>(start_ + buffer * kPanelBytes);
#pragma unroll 1
    for (int at = threadIdx.x % 32; at < kPanelBytes / kVectorBytes; at += 32) {
      Vector<uint32_t, 4> vector = pairs[at];
      float values[8];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = Format::unpack(vector[i]);
        values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
      }
      gemm::activate(values, params_.second);
#pragma unroll
      for (int i = 0; i < 4; ++i) vector[i] = Format::pack(values[2 * i], values[2 * i + 1]);
      pairs[at] = vector;
    }
    publish();
  }

  // Writes a filled buffer to `out`, or to the second output, at `corner`.
  __device__ __forceinline__ void write(int buffer, const Place& corner, bool second) const {
    // Beside a skewed row in its tensor map lie other rows, so TMA would not clip at its ends.
    const Skew& skew = params_.out_skew;
    const bool at_end = corner.column < 0 || corner.column + kPanel > params_.epilogue.n;
    if (params_.store == Store::kStaged || (skew.mask && at_end)) {
      copy_rows(start_ + buffer * kPanelBytes, corner, second ? params_.second_offset : 0);
    } else if (ptx::elect_one()) {
      const bool transposed = params_.store == Store::kTransposed;
      const int column = corner.column + skew.start(corner.inner);
      const ptx::Corner at = {transposed ? corner.row : column, transposed ? column : corner.row, 0,
                              skew.mask ? 0 : corner.inner, corner.outer};
      ptx::tma_store(params_.maps[2 + second], at, address(buffer));
    }
    __syncwarp();
  }

  __device__ __forceinline__ int buffers() const { return params_.staging_buffers; }

 private:
  __device__ __forceinline__ void publish() const {
    if (params_.store != Store::kStaged) ptx::publish_to_tma();
    __syncwarp();
  }

  // TMA's swizzle for lines of this width, which also keeps matrix moves free of bank conflicts.
  template <int kLineBytes = kRowBytes>
  static __device__ __forceinline__ uint32_t swizzled(uint32_t line, uint32_t byte) {
    const uint32_t offset = line * kLineBytes + byte;
    return offset ^ (offset >> 3 & (kLineBytes - 16));
  }

  __device__ __forceinline__ uint32_t address(int buffer) const {
    return __cvta_generic_to_shared(start_ + buffer * kPanelBytes);
  }

  __device__ __forceinline__ uint32_t lane_row(int buffer, int move) const {
    return address(buffer) + (swizzled(threadIdx.x % 16, threadIdx.x & 16) ^ 32 * move);
  }

  // Transposed, a buffer has a line of 16 rows for each column.
  __device__ __forceinline__ uint32_t lane_column(int buffer, int move) const {
    const uint32_t lane = threadIdx.x % 32;
    return address(buffer) + swizzled<32>(lane / 16 * 8 + lane % 8, (lane & 8) * 2) +
           16 * 32 * move;
  }

  // Registers have no run-time index, so every panel's stores are there and some are enabled.
  template <bool kTranspose, int kCount>
  __device__ __forceinline__ void store_panels(const uint32_t (&pairs)[kCount], int first) const {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const uint32_t buffer = i / kMoves - first, move = i % kMoves;
      ptx::store_matrices<kTranspose>(
          kTranspose ? lane_column(buffer, move) : lane_row(buffer, move), pairs + 4 * i,
          buffer < params_.staging_buffers);
    }
  }

  // For an `out` that TMA cannot address: lanes lie along a row, one element each.
  __device__ __forceinline__ void copy_rows(const char* buffer, Place corner,
                                            int64_t offset) const {
    constexpr int kRowsAtOnce = 4, kRuns = (kPanel + 31) / 32;
    const Epilogue& epilogue = params_.epilogue;
    const int lane = threadIdx.x % 32, rows = min(16, epilogue.m - corner.row);
    corner.column += lane;
    const int room = min(kPanel - lane, epilogue.n - corner.column);
    char* to = epilogue.out.at(corner) + offset;
#pragma unroll 1
    for (int top = 0; top < rows; top += kRowsAtOnce) {
      uint16_t values[kRowsAtOnce][kRuns];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce * kRuns; ++i) {
        const uint32_t from = swizzled(top + i / kRuns, 2 * (lane % kPanel + i % kRuns * 32));
        values[i / kRuns][i % kRuns] = *reinterpret_cast<const uint16_t*>(buffer + from);
      }
#pragma unroll
      for (int row = 0; row < kRowsAtOnce; ++row, to += epilogue.out.row) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          if (32 * run < room && corner.column + 32 * run >= 0 && top + row < rows) {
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
