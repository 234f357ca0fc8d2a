// Loads a worker's k_blocks into shared memory with cp.async, at any strides, with zeros past the
// edges.
#pragma once

#include "../../../ptx/mma.cuh"
#include "../../../ptx/pin.cuh"
#include "params.cuh"

namespace pmpp::gemm::gemv_fp32 {

template <typename Shape>
class Loader {
  static constexpr int kRun = Shape::kRun, kTileM = Shape::kTileM,
                       kWorkerK = Shape::kKBlocks * kBlockK;
  // The rows of a, and the elements of K, that one cp.async of a warp covers.
  static constexpr int kCopyRows = Shape::kTransposed ? kTileM : kRun > 1 ? 2 : 1;
  static constexpr int kCopyK = 32 * kRun / kCopyRows;

 public:
  __device__ __forceinline__ Loader(const Params& params, const Work& work) : params_(params) {
    const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * kWorkerK,
              first_k = work.first_k + own;
    const int row = Shape::kTransposed ? lane * kRun % kCopyRows : lane * kRun / kCopyK;
    const int k = Shape::kTransposed ? lane * kRun / kCopyRows : lane * kRun % kCopyK;
    a_ = params.a.at({work.tile.row + row, first_k + k, work.tile.inner, work.outer});
    a_to_ = Shape::offset(row, k), a_left_ = work.length - own - k;
    rows_ = params.epilogue.m - work.tile.row - row;

    const int b_k = lane >> params.b_pattern.column_shift,
              column = lane - (b_k << params.b_pattern.column_shift);
    b_ = params.b.at({work.tile.column + column, first_k + b_k, work.tile.inner, work.outer});
    b_to_ = kLines * kRowBytes + column * Shape::kKBlocks * kColumnBytes + 4 * b_k;
    b_left_ = work.length - own - b_k;
    b_steps_ = !params.b_pattern.column_shift ? work.columns
               : column < work.columns        ? 1 << params.b_pattern.column_shift
                                              : 0;
    ptx::pin(a_), ptx::pin(b_), ptx::pin_each(a_to_, b_to_, a_left_, b_left_, rows_, b_steps_);
  }

  // Starts the copies of the next round.
  __device__ __forceinline__ void start(uint32_t stage) {
    const int64_t stride = kRun > 1 && !Shape::kTransposed ? 4 : params_.a.column;
    const char* line = a_;
#pragma unroll
    for (int row = 0; row < kTileM; row += kCopyRows, line += kCopyRows * params_.a.row) {
      const char* from = line;
      const int left = row < rows_ ? a_left_ : 0;
#pragma unroll
      for (int k = 0; k < kWorkerK; k += kCopyK, from += kCopyK * stride) {
        const int to = Shape::offset(row + k / kBlockK * kTileM, k % kBlockK);
        ptx::cp_async_or_zero<4 * kRun>(stage + a_to_ + to, from, k < left);
      }
    }
    line = b_, stage += b_to_;
#pragma unroll 1
    for (int steps = b_steps_, left = b_left_; steps > 0; --steps) {
#pragma unroll
      for (int k = 0; k < kWorkerK; k += 32) {
        const int to = k / kBlockK * kColumnBytes + k % kBlockK * 4;
        ptx::cp_async_or_zero<4>(stage + to, line + k * params_.b.column, k < left);
      }
      line += params_.b_pattern.from, stage += params_.b_pattern.to,
          left -= params_.b_pattern.k_step;
    }
    const uint32_t round_k = params_.workers * kWorkerK;
    a_ += round_k * stride, b_ += round_k * params_.b.column, a_left_ -= round_k,
        b_left_ -= round_k;
  }

 private:
  const Params& params_;
  // This lane's first values, their offsets in a stage, and the K and the rows that remain from
  // them.
  char *a_, *b_;
  int a_to_, b_to_, a_left_, b_left_, rows_;
  int b_steps_;
};

}  // namespace pmpp::gemm::gemv_fp32
