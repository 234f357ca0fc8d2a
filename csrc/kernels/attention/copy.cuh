// Copies a tensor that attention cannot read in place to a dense one.
#pragma once

#include <algorithm>

#include "../driver.h"
#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "../step.h"

namespace pmpp::attention {

struct CopyParams {
  const void* from;
  void* to;
  int64_t sizes[4], strides[4], rows;
};

constexpr int kCopyRows = 8;

// A warp takes a row at a time.
template <typename Word>
__global__ void attention_copy(const __grid_constant__ CopyParams params) {
  const int64_t *sizes = params.sizes, *strides = params.strides;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  const int64_t row = int64_t{blockIdx.x} * kCopyRows + threadIdx.y, matrix = row / sizes[2];
  if (row >= params.rows) return;
  const Word* from = static_cast<const Word*>(params.from) + matrix / sizes[1] * strides[0] +
                     matrix % sizes[1] * strides[1] + row % sizes[2] * strides[2];
  Word* to = static_cast<Word*>(params.to) + row * sizes[3];
  for (int64_t column = threadIdx.x; column < sizes[3]; column += blockDim.x) {
    to[column] = from[column * strides[3]];
  }
}

template <typename Word>
Step prepare_copy(const Settings& settings) {
  CopyParams params = {};
  std::copy_n(settings.integers("sizes").begin(), 4, params.sizes);
  std::copy_n(settings.integers("strides").begin(), 4, params.strides);
  params.rows = params.sizes[0] * params.sizes[1] * params.sizes[2];
  const int64_t ctas = (params.rows + kCopyRows - 1) / kCopyRows;
  return [params,
          launch = Launcher(attention_copy<Word>, ctas, dim3(32, kCopyRows))](const Call& call) {
    CopyParams bound = params;
    bound.from = call.buffers[0], bound.to = call.buffers[1];
    launch(&bound, call);
  };
}

}  // namespace pmpp::attention
