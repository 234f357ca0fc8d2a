// Adds up, in order, the sums of dK and dV that several CTAs have made for the same keys.
#pragma once

#include "../../ptx/pdl.cuh"
#include "launch.cuh"

namespace pmpp::attention::backward {

constexpr int kReducedRows = 8;

// A warp takes a row.
template <typename Element>
__global__ void attention_backward_reduce(const __grid_constant__ Gradients to) {
  const int index = blockIdx.x * kReducedRows + threadIdx.y, matrix = index / to.rows;
  const int batch = matrix / to.heads, head = matrix % to.heads, row = index % to.rows;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (batch >= to.batches) return;
  for (int column = 4 * threadIdx.x; column < to.columns[0] + to.columns[1]; column += 4 * kWarp) {
    float4 sum = {};
#pragma unroll 4
    for (int split = 0; split < to.splits; ++split) {
      const float* sums = to.partial_row(split, batch, head, row);
      const float4 part = *reinterpret_cast<const float4*>(sums + column);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    const bool is_dv = column >= to.columns[0];
    Element* out = row_of<Element>(to.tensors[is_dv], batch, head, row);
    *reinterpret_cast<uint2*>(out + column - is_dv * to.columns[0]) = {
        pack_pair<Element>(sum.x, sum.y), pack_pair<Element>(sum.z, sum.w)};
  }
}

template <typename Element>
Step prepare_reduce(const Settings& settings) {
  const Gradients planned = read_gradients(settings, true);
  const int ctas = (planned.batches * planned.heads * planned.rows - 1) / kReducedRows + 1;
  const Launcher launch(attention_backward_reduce<Element>, ctas, dim3(kWarp, kReducedRows));
  return [=](const Call& call) {
    Gradients gradients = planned;
    gradients.bind(call.buffers);
    launch(&gradients, call);
  };
}

}  // namespace pmpp::attention::backward
