// Fused attention for Hopper, whose bits depend only on a query and the keys that it sees.
//
// Keys are walked in tiles counted from the sequence's first key, so padding shifts nothing, and a
// hidden key adds an exact zero. Chunks of tiles are summed apart and folded in order, whether one
// block takes them all or each has its own. Prefill and decoding run the same instructions.
#pragma once

#include "consumer.cuh"
#include "launch.cuh"
#include "producer.cuh"

namespace pmpp::attention {

// Persistent. The first warpgroup feeds the others, and gives them most of its registers.
template <typename Shape>
__global__ void __launch_bounds__((Shape::kConsumers + 1) * kWarpgroup, 1)
    attention_kernel(const __grid_constant__ Params params) {
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), readers = 4 * params.consumers;
  if (warp == 0 && ptx::elect_one()) {
    for (int slot = 0; slot < params.slots; ++slot) {
      ptx::barrier_init(address_of(&control().tile_full[slot]), 1);
      ptx::barrier_init(address_of(&control().tile_empty[slot]), readers);
    }
    for (int slot = 0; slot < 2; ++slot) {
      ptx::barrier_init(address_of(&control().work_full[slot]), 1);
      ptx::barrier_init(address_of(&control().work_empty[slot]), readers * kWarp + 1);
    }
    ptx::barrier_init(address_of(&control().queries_full), 1);
    ptx::barrier_init(address_of(&control().queries_empty), readers);
    ptx::publish_barriers();
  } else if (warp == 1 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(params.k);
    ptx::prefetch_tensor_map(params.q);
    ptx::prefetch_tensor_map(params.v);
  }
  __syncthreads();
  ptx::pdl_launch_dependents();

  if (warp < 4) {
    if constexpr (Shape::kConsumers > 1) ptx::give_registers<40>();
    if (warp == 0) plan<Shape>(params);
    if (warp == 1 && ptx::elect_one()) load_tiles<Shape>(params);
  } else {
    if constexpr (Shape::kConsumers > 1) ptx::take_registers<232>();
    if (warp / 4 <= params.consumers) Consumer<Shape>(params, warp / 4 - 1).run();
  }
}

template <typename Shape>
Step prepare(const Settings& settings) {
  return make_step(settings, attention_kernel<Shape>, Shape::kWidth, Shape::kConsumers);
}

}  // namespace pmpp::attention
