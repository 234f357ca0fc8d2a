// The online softmax's state, and the arithmetic that combines and normalizes partial results.
//
// row_max is a row's largest scaled score, in base 2. row_sum and the accumulators of O are
// relative to it. Every rounding is explicit, so that the compiler contracts nothing differently in
// the attention kernel and the combine kernel.
#pragma once

#include <cmath>

#include "../ptx/approximate.cuh"

namespace pmpp::attention {

struct SoftmaxState {
  float row_max = -INFINITY, row_sum = 0.f;
};

// What to subtract from the scores. A fully masked row would otherwise compute inf - inf.
__device__ __forceinline__ float max_or_zero(float row_max) {
  return row_max == -INFINITY ? 0.f : row_max;
}

// Adds a chunk's state to `total`, and then combines their accumulators one by one. An empty state
// on either side changes nothing.
class Combiner {
 public:
  __device__ __forceinline__ Combiner(SoftmaxState& total, SoftmaxState chunk) {
    const float row_max = fmaxf(total.row_max, chunk.row_max);
    total_scale_ = ptx::exp2(__fsub_rn(total.row_max, max_or_zero(row_max)));
    chunk_scale_ = ptx::exp2(__fsub_rn(chunk.row_max, max_or_zero(row_max)));
    total = {row_max, (*this)(total.row_sum, chunk.row_sum)};
  }

  __device__ __forceinline__ float operator()(float total, float chunk) const {
    return __fmaf_rn(chunk, chunk_scale_, __fmul_rn(total, total_scale_));
  }

 private:
  float total_scale_, chunk_scale_;
};

// Divides a row's accumulators by its row_sum. A row that saw no key gives zeros.
class Normalizer {
 public:
  __device__ __forceinline__ explicit Normalizer(SoftmaxState total)
      : row_max_(max_or_zero(total.row_max)),
        row_sum_(total.row_sum == 0.f ? 1.f : total.row_sum),
        inverse_(ptx::reciprocal(row_sum_)) {}

  // Adding zero turns -0 into +0, as a `Combiner` does, so an empty chunk changes no bit.
  __device__ __forceinline__ float operator()(float acc) const {
    return __fmaf_rn(acc, inverse_, 0.f);
  }

  __device__ __forceinline__ float log_sum_exp() const {
    return __fmul_rn(__fadd_rn(row_max_, __log2f(row_sum_)), static_cast<float>(M_LN2));
  }

 private:
  float row_max_, row_sum_, inverse_;
};

}  // namespace pmpp::attention
