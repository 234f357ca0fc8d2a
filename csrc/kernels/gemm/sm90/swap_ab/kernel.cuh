// The fitted kernel: persistent blocks of one or two consumer warpgroups and some producer warps.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "consumer.cuh"
#include "launch.cuh"
#include "producer.cuh"

namespace pmpp::gemm::sm90_swap_ab {

// 2 × 232 + 40 registers for each of 128 threads fill the register file.
constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;

template <typename Shape>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) kernel(const __grid_constant__ Params params) {
  // Swizzles repeat every 1024 bytes of the address.
  extern __shared__ __align__(1024) char shared[];
  if (threadIdx.x == 64) {
    ptx::prefetch_tensor_map(params.maps[1]);
    ptx::prefetch_tensor_map(params.maps[0]);
    if (Shape::kStack == 2 && params.gated) ptx::prefetch_tensor_map(params.maps[2]);
  }
  // The shuffle tells the compiler that roles are uniform across a warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), producer = warp - 4 * params.consumers;
  const Ring ring{params, static_cast<uint32_t>(__cvta_generic_to_shared(shared))};
  const Walk<Shape::kGrouped> walk(params, shared);

  if (__builtin_expect(producer >= 0, true)) {
    ptx::pdl_launch_dependents();
    if constexpr (Shape::kTakesRegisters) ptx::give_registers<kProducerRegisters>();
    if (producer >= params.producers) return meet(params);
    Producer<Shape::kGrouped>(params, ring, params.feeds[producer]).run(walk);
  } else {
    ring.initialize(warp, params.producers, params.readers);
    if (Shape::kGrouped && warp == 3) walk.read_offsets();
    Consumer<Shape> consumer(params, ring, warp);
    meet(params);
    ptx::pdl_launch_dependents();
    if constexpr (Shape::kTakesRegisters) ptx::take_registers<kConsumerRegisters>();
    consumer.run(walk);
  }
}

template <typename Shape>
Step prepare(const Settings& settings) {
  return prepare_launch(settings, kernel<Shape>, Shape::kTakesRegisters);
}

}  // namespace pmpp::gemm::sm90_swap_ab
