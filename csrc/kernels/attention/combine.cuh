// The split-KV combine kernel. It adds up the chunks of keys that separate CTAs took, in order, to
// the same bits that one CTA would have given.
#pragma once

#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "../ptx/pin.cuh"
#include "launch.cuh"
#include "softmax_state.cuh"

namespace pmpp::attention {

// A CTA takes a row, and a thread one of its columns. The chunks go 32 at a time. Each lane finds
// the factors of one, so that only a multiply and an FMA for each chunk have to run in order.
template <typename Element>
__global__ void __launch_bounds__(value_dim_for(INT_MAX), 1)
    attention_combine(const __grid_constant__ Output output) {
  constexpr int kGroup = 8;
  const int row = blockIdx.x, lane = threadIdx.x % kWarp, floats = output.partial_floats();
  const int column = min(threadIdx.x, output.value_size - 1);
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

  // Chunks past the last are empty, and change nothing.
  SoftmaxState next_state;
  float next_values[kWarp];
  const auto load = [&](int count) {
    // Unless it is pinned, each address is worked out anew from the kernel's parameters.
    char* address = reinterpret_cast<char*>(const_cast<float*>(partials + column));
    ptx::pin(address);
    next_state = {};
    if (lane < count) {
      const float2 state =
          *reinterpret_cast<const float2*>(partials + lane * floats + output.value_size);
      next_state = {state.x, state.y};
    }
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      const auto* at =
          reinterpret_cast<const float*>(address + static_cast<uint32_t>(i * floats * 4));
      next_values[i] = i < count ? __ldcg(at) : 0.f;
    }
    partials += kWarp * floats;
  };

  SoftmaxState total;
  float acc = 0.f;
  load(chunks);
#pragma unroll 1
  for (int count = chunks; count > 0; count -= kWarp) {
    const SoftmaxState own = next_state;
    float values[kWarp];
#pragma unroll
    for (int i = 0; i < kWarp; ++i) values[i] = next_values[i];
    if (count > kWarp) load(count - kWarp);  // These arrive while this round is added.
    float row_max = fmaxf(total.row_max, own.row_max);
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      row_max = fmaxf(row_max, __shfl_up_sync(kAllLanes, row_max, step));
    }
    const float earlier = __shfl_up_sync(kAllLanes, row_max, 1);
    SoftmaxState before = {lane ? earlier : total.row_max};
    const Combiner factors(before, own);
    total.row_max = __shfl_sync(kAllLanes, row_max, kWarp - 1);
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      if (i % kGroup == 0 && i >= count) break;
      const Combiner combine = factors.of_lane(i);
      acc = combine(acc, values[i]);
      total.row_sum = combine(total.row_sum, __shfl_sync(kAllLanes, own.row_sum, i));
    }
  }
  if (threadIdx.x >= output.value_size) return;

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
  const int threads = (output.value_size + kWarp - 1) / kWarp * kWarp;
  return [output, launch = Launcher(attention_combine<Element>, rows, threads)](const Call& call) {
    Output bound = output;
    bound.bind(call.buffers);
    launch(&bound, call);
  };
}

}  // namespace pmpp::attention
