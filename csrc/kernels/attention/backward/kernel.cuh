// FlashAttention's backward pass for Hopper, with the same bits on every run.
//
// The usual kernel adds to dQ with floating-point atomics, in any order. Here one pass gives dK and
// dV and a second gives dQ, so that each row is summed in one CTA's registers. That takes seven
// products for five, but no fp32 copy of dQ and no trip of dS through shared memory.
//
// Both passes are this kernel. CTAs are persistent, and have one producer warp and two consumer
// warpgroups.
#pragma once

#include "../../ptx/pdl.cuh"
#include "consumer.cuh"
#include "launch.cuh"
#include "producer.cuh"

namespace pmpp::attention::backward {

// 2 × 232 + 40 registers for each of 128 threads fill the register file.
constexpr int kConsumerRegisters = 240, kProducerRegisters = 24;
constexpr int kThreads = (kConsumers + 1) * sm90::kWarpgroup;

template <typename Shape>
__global__ void __launch_bounds__(kThreads, 1)
    attention_backward_kernel(const __grid_constant__ Params params) {
  using Memory = SharedMemory<Shape>;
  const int warp = sm90::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    for (const CUtensorMap& map : params.own) ptx::prefetch_tensor_map(map);
    for (const CUtensorMap& map : params.streamed) ptx::prefetch_tensor_map(map);
  } else if (warp == 1) {
    Memory::own_pipeline().init(0, 1, 1, kConsumerWarps * kWarp);
  } else if (warp >= 4) {
    constexpr int kReaders = Shape::kOfKeys ? kConsumerWarps * kWarp : kConsumerWarps;
    Memory::streamed_pipeline().init(warp - 4, kConsumerWarps, 1, kReaders);
  }
  __syncthreads();
  // The pass of the queries comes right after that of the keys, and reads nothing that it writes.
  // So it fills each SM as that becomes free. It cannot start before the earlier pass has waited
  // for all other kernels, and it waits for that pass at its end, on behalf of the next kernel.
  if constexpr (Shape::kOfKeys) ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  if (warp < 4) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp == 0) {
      produce<Shape>(params);
      if constexpr (!Shape::kOfKeys) ptx::pdl_wait();
    }
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<Shape>(params, warp / 4 - 1).run();
  }
}

template <typename Shape>
Step prepare(const Settings& settings) {
  static_assert(sizeof(SharedMemory<Shape>) <= sm90::kMaxSharedBytes);
  const Launcher launch(attention_backward_kernel<Shape>, settings.integer("ctas"), kThreads,
                        sizeof(SharedMemory<Shape>));
  return make_step(settings, launch, Shape::kOfKeys, Shape::kBlockRows, Shape::kBlockN);
}

}  // namespace pmpp::attention::backward
