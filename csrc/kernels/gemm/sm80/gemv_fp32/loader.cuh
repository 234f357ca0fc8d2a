// Loads a worker's k_blocks into shared memory with cp.async, at any strides, with zeros past the
// edges.
#pragma once

#include "../../../ptx/mma.cuh"
#include "../../../ptx/pin.cuh"
#include "params.cuh"

namespace pmpp::gemm::gemv_fp32 {

template <typename Shape>
class Loader {
  static constexpr int kRun = Shape::kRun, kTileM = Shape::kTileM, kAll = Shape::kKBlocks * kBlockK;
  // The rows of a, and the elements of K, that one cp.async of a warp covers.
  static constexpr int kRows = Shape::kTransposed ? kTileM : kRun > 1 ? 2 : 1;
  static constexpr int kTerms = 32 * kRun / kRows;

 public:
  __device__ __forceinline__ Loader(const Params& params, const Work& work) : params_(params) {
    const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * kAll, k = work.first_k + own;
    const int row = Shape::kTransposed ? lane * kRun % kRows : lane * kRun / kTerms;
    const int term = Shape::kTransposed ? lane * kRun / kRows : lane * kRun % kTerms;
    a_ = params.a.at({work.tile.row + row, k + term, work.tile.inner, work.outer});
    a_to_ = Shape::offset(row, term), a_left_ = work.terms - own - term;
    rows_ = params.epilogue.m - work.tile.row - row;

    const int b_term = lane >> params.b_pattern.column_shift,
              column = lane - (b_term << params.b_pattern.column_shift);
    b_ = params.b.at({work.tile.column + column, k + b_term, work.tile.inner, work.outer});
    b_to_ = kLines * kRowBytes + column * Shape::kKBlocks * kColumnBytes + 4 * b_term;
    b_left_ = work.terms - own - b_term;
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
    for (int row = 0; row < kTileM; row += kRows, line += kRows * params_.a.row) {
      const char* from = line;
      const int left = row < rows_ ? a_left_ : 0;
#pragma unroll
      for (int term = 0; term < kAll; term += kTerms, from += kTerms * stride) {
        const int to = Shape::offset(row + term / kBlockK * kTileM, term % kBlockK);
        ptx::cp_async_or_zero<4 * kRun>(stage + a_to_ + to, from, term < left);
      }
    }
    line = b_, stage += b_to_;
#pragma unroll 1
    for (int steps = b_steps_, left = b_left_; steps > 0; --steps) {
#pragma unroll
      for (int term = 0; term < kAll; term += 32) {
        const int to = term / kBlockK * kColumnBytes + term % kBlockK * 4;
        ptx::cp_async_or_zero<4>(stage + to, line + term * params_.b.column, term < left);
      }
      line += params_.b_pattern.from, stage += params_.b_pattern.to,
          left -= params_.b_pattern.terms;
    }
    const uint32_t round = params_.workers * kAll;
    a_ += round * stride, b_ += round * params_.b.column, a_left_ -= round, b_left_ -= round;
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
