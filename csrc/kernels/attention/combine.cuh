// The split-KV combine kernel. It adds up the chunks of keys that separate CTAs took, in order, to
// the same bits that one CTA would have given.
#pragma once

#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "launch.cuh"
#include "softmax_state.cuh"

namespace pmpp::attention {

// A CTA takes a row, and a thread one of its columns.
template <typename Element>
__global__ void attention_combine(const __grid_constant__ Output output) {
  constexpr int kLoadsInFlight = 16;
  const int row = blockIdx.x, column = threadIdx.x, floats = output.partial_floats();
  const int matrix = row / output.queries;
  const int64_t offset = matrix / output.heads * output.out.batch +
                         matrix % output.heads * output.out.head +
                         row % output.queries * output.out.row + column;
  const float* partials = output.partials + int64_t{row} * output.chunks * floats;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  SoftmaxState total;
  float acc = 0.f;
  for (int first = 0; first < output.chunks; first += kLoadsInFlight) {
    float partial_acc[kLoadsInFlight];
    float2 states[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const float* partial = partials + int64_t{min(first + i, output.chunks - 1)} * floats;
      partial_acc[i] = partial[column];
      states[i] = *reinterpret_cast<const float2*>(partial + output.value_size);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i < output.chunks)
        acc = Combiner(total, {states[i].x, states[i].y})(acc, partial_acc[i]);
    }
  }

  const Normalizer normalize(total);
  if (output.is_fp32) {
    static_cast<float*>(output.out.data)[offset] = normalize(acc);
  } else {
    static_cast<Element*>(output.out.data)[offset] = convert<Element>(normalize(acc));
  }
  if (column == 0) output.log_sum_exp[row] = normalize.log_sum_exp();
}

template <typename Element>
Step prepare_combine(const Settings& settings) {
  const Output output = read_output(settings);
  const int64_t rows = settings.integers("rows")[0] * output.heads * output.queries;
  return [output, launch = Launcher(attention_combine<Element>, rows, output.value_size)](
             const Call& call) {
    Output bound = output;
    bound.bind(call.buffers);
    launch(&bound, call);
  };
}

}  // namespace pmpp::attention
