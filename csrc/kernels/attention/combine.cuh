// The split-KV combine kernel. It adds up the chunks of keys that separate CTAs took, in order, to
// the same bits that one CTA would have given.
#pragma once

#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "launch.cuh"
#include "softmax_state.cuh"

namespace pmpp::attention {

// A CTA takes a row, and a thread one of its columns.
template <typename Element, int kLoadsInFlight>
__global__ void __launch_bounds__(value_dim_for(INT_MAX), 1)
    attention_combine(const __grid_constant__ Output output) {
  const int row = blockIdx.x, column = threadIdx.x, floats = output.partial_floats();
  const int matrix = row / output.queries;
  const int64_t offset = matrix / output.heads * output.out.batch +
                         matrix % output.heads * output.out.head +
                         row % output.queries * output.out.row + column;
  const float* partials = output.partials + int64_t{row} * output.chunks * floats;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  const int chunks = output.skips_chunks
                         ? min(__float_as_int(partials[output.value_size + 2]), output.chunks)
                         : output.chunks;

  SoftmaxState total;
  float acc = 0.f;
  for (int first = 0; first < chunks; first += kLoadsInFlight) {
    float partial_acc[kLoadsInFlight];
    float2 states[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const float* partial = partials + int64_t{min(first + i, chunks - 1)} * floats;
      partial_acc[i] = partial[column];
      states[i] = *reinterpret_cast<const float2*>(partial + output.value_size);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      // An empty chunk changes nothing, and with no branch the chunks' exponentials overlap.
      if (first + i >= chunks) states[i] = {-INFINITY, 0.f}, partial_acc[i] = 0.f;
      acc = Combiner(total, {states[i].x, states[i].y})(acc, partial_acc[i]);
    }
  }

  const Normalizer normalize = Normalizer::of<Element>(output, matrix % output.heads, total);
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
  const auto kernel =
      output.chunks > 32 ? attention_combine<Element, 64> : attention_combine<Element, 8>;
  return [output, launch = Launcher(kernel, rows, output.value_size)](const Call& call) {
    Output bound = output;
    bound.bind(call.buffers);
    launch(&bound, call);
  };
}

}  // namespace pmpp::attention
