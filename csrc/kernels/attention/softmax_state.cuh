// The online softmax's state, and the arithmetic that combines and normalizes partial results.
//
// row_max is a row's largest scaled score, in base 2. row_sum and the accumulators of O are
// relative to it. Every rounding is explicit, so that the compiler contracts nothing differently in
// the attention kernel and the combine kernel.
#pragma once

#include <cmath>

#include "../element.cuh"
#include "../ptx/approximate.cuh"
#include "params.cuh"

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

  __device__ __forceinline__ Combiner of_lane(int lane) const {
    Combiner other = *this;
    other.total_scale_ = __shfl_sync(kAllLanes, total_scale_, lane);
    other.chunk_scale_ = __shfl_sync(kAllLanes, chunk_scale_, lane);
    return other;
  }

 private:
  float total_scale_, chunk_scale_;
};

// The head's sink, in base 2. The output must have sinks.
template <typename Element>
__device__ __forceinline__ float sink_of(const Output& output, int head) {
  const int64_t at = head * output.sinks_step;
  const float sink = output.has_fp32_sinks
                         ? static_cast<const float*>(output.sinks)[at]
                         : convert<float>(static_cast<const Element*>(output.sinks)[at]);
  return __fmul_rn(sink, static_cast<float>(M_LOG2E));
}

// Divides a row's accumulators by its row_sum. A row that saw no key gives zeros.
class Normalizer {
 public:
  // A sink is a last chunk with one key, whose value is zero.
  template <typename Element>
  static __device__ __forceinline__ Normalizer of(const Output& output, int head,
                                                  SoftmaxState total) {
    float factor = 1.f;
    if (output.sinks) factor = Combiner(total, {sink_of<Element>(output, head), 1.f})(1.f, 0.f);
    return Normalizer(total, factor);
  }

  // Adding zero turns -0 into +0, as a `Combiner` does, so an empty chunk changes no bit.
  __device__ __forceinline__ float operator()(float acc) const {
    return __fmaf_rn(acc, inverse_, 0.f);
  }

  __device__ __forceinline__ float log_sum_exp() const {
    return __fmul_rn(__fadd_rn(row_max_, __log2f(row_sum_)), static_cast<float>(M_LN2));
  }

 private:
  __device__ __forceinline__ Normalizer(SoftmaxState total, float factor) {
    row_max_ = max_or_zero(total.row_max);
    row_sum_ = total.row_sum == 0.f ? 1.f : total.row_sum;
    inverse_ = __fmul_rn(ptx::reciprocal(row_sum_), factor);
  }

  float row_max_, row_sum_, inverse_;
};

}  // namespace pmpp::attention
