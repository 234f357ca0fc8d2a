// Copies a worker's slabs to shared memory, at any strides, with zeros past the edges.
#pragma once

#include "../../../ptx/mma.cuh"
#include "../../../ptx/pin.cuh"
#include "shape.cuh"

namespace pmpp::gemm::gemv_fp32 {

template <typename Shape>
class Copier {
  static constexpr int kRun = Shape::kRun, kHeight = Shape::kHeight, kAll = Shape::kSlabs * kDepth;
  // The rows and terms of a that one copy by all lanes covers.
  static constexpr int kRows = Shape::kTransposed ? kHeight : kRun > 1 ? 2 : 1;
  static constexpr int kTerms = 32 * kRun / kRows;

 public:
  __device__ __forceinline__ Copier(const Params& params, const Item& item) : params_(params) {
    const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * kAll, k = item.first_term + own;
    const int row = Shape::kTransposed ? lane * kRun % kRows : lane * kRun / kTerms;
    const int term = Shape::kTransposed ? lane * kRun / kRows : lane * kRun % kTerms;
    a_ = params.a.at({item.tile.row + row, k + term, item.tile.inner, item.outer});
    a_to_ = Shape::offset(row, term), a_left_ = item.terms - own - term;
    rows_ = params.epilogue.m - item.tile.row - row;

    const int b_term = lane >> params.sweep.abreast,
              column = lane - (b_term << params.sweep.abreast);
    b_ = params.b.at({item.tile.column + column, k + b_term, item.tile.inner, item.outer});
    b_to_ = kLines * kRowBytes + column * Shape::kSlabs * kColumnBytes + 4 * b_term;
    b_left_ = item.terms - own - b_term;
    b_steps_ = !params.sweep.abreast   ? item.columns
               : column < item.columns ? 1 << params.sweep.abreast
                                       : 0;
    ptx::pin(a_), ptx::pin(b_), ptx::pin_each(a_to_, b_to_, a_left_, b_left_, rows_, b_steps_);
  }

  // Starts the copies of the next round.
  __device__ __forceinline__ void start(uint32_t stage) {
    const int64_t stride = kRun > 1 && !Shape::kTransposed ? 4 : params_.a.column;
    const char* line = a_;
#pragma unroll
    for (int row = 0; row < kHeight; row += kRows, line += kRows * params_.a.row) {
      const char* from = line;
      const int left = row < rows_ ? a_left_ : 0;
#pragma unroll
      for (int term = 0; term < kAll; term += kTerms, from += kTerms * stride) {
        const int to = Shape::offset(row + term / kDepth * kHeight, term % kDepth);
        ptx::copy_or_clear<4 * kRun>(stage + a_to_ + to, from, term < left);
      }
    }
    line = b_, stage += b_to_;
#pragma unroll 1
    for (int steps = b_steps_, left = b_left_; steps > 0; --steps) {
#pragma unroll
      for (int term = 0; term < kAll; term += 32) {
        const int to = term / kDepth * kColumnBytes + term % kDepth * 4;
        ptx::copy_or_clear<4>(stage + to, line + term * params_.b.column, term < left);
      }
      line += params_.sweep.from, stage += params_.sweep.to, left -= params_.sweep.terms;
    }
    const uint32_t round = params_.workers * kAll;
    a_ += round * stride, b_ += round * params_.b.column, a_left_ -= round, b_left_ -= round;
  }

 private:
  const Params& params_;
  // This lane's first values, their places in a stage, and the terms and rows from those on.
  char *a_, *b_;
  int a_to_, b_to_, a_left_, b_left_, rows_;
  int b_steps_;
};

}  // namespace pmpp::gemm::gemv_fp32
