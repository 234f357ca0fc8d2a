// Folds the chunks that separate blocks summed, to the bits that one block would have given.
#pragma once

#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "launch.cuh"
#include "state.cuh"

namespace pmpp::attention {

// A block takes a row, and a thread one of its columns.
template <typename Element>
__global__ void attention_merge(const __grid_constant__ Output output) {
  constexpr int kAtOnce = 16;
  const int row = blockIdx.x, column = threadIdx.x, floats = output.part_floats();
  const int matrix = row / output.queries;
  const int64_t place = matrix / output.heads * output.out.batch +
                        matrix % output.heads * output.out.head +
                        row % output.queries * output.out.row + column;
  const float* parts = output.parts + int64_t{row} * output.chunks * floats;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  State total;
  float sum = 0.f;
  for (int first = 0; first < output.chunks; first += kAtOnce) {
    float sums[kAtOnce];
    float2 states[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float* part = parts + int64_t{min(first + i, output.chunks - 1)} * floats;
      sums[i] = part[column];
      states[i] = *reinterpret_cast<const float2*>(part + output.value_size);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < output.chunks) sum = Fold(total, {states[i].x, states[i].y})(sum, sums[i]);
    }
  }

  const Finish finish(total);
  if (output.is_wide) {
    static_cast<float*>(output.out.data)[place] = finish(sum);
  } else {
    static_cast<Element*>(output.out.data)[place] = convert<Element>(finish(sum));
  }
  if (column == 0) output.log_sum_exp[row] = finish.log_sum_exp();
}

template <typename Element>
Step prepare_merge(const Settings& settings) {
  const Output output = read_output(settings);
  const int64_t rows = settings.integers("rows")[0] * output.heads * output.queries;
  return [output,
          launch = Launcher(attention_merge<Element>, rows, output.value_size)](const Call& call) {
    Output placed = output;
    placed.place_at(call.buffers);
    launch(&placed, call);
  };
}

}  // namespace pmpp::attention
