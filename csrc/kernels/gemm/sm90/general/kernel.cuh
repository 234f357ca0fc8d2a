// The Hopper matmul: persistent blocks of one or two consumer warpgroups and two producer warps.
#pragma once

#include "consumer.cuh"
#include "launch.cuh"
#include "producer.cuh"

namespace pmpp::gemm::sm90_general {

// 2 × 240 + 24 registers for each of 128 threads fill the register file.
constexpr int kConsumerRegisters = 240, kProducerRegisters = 24;

template <typename Shape>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) kernel(const __grid_constant__ Params params) {
  // Swizzles repeat every 1024 bytes of the address.
  extern __shared__ __align__(1024) char shared[];
  // The shuffle tells the compiler that roles are uniform across a warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), producer = warp - 4 * params.consumers;
  const Ring ring{params, static_cast<uint32_t>(__cvta_generic_to_shared(shared))};

  // Each role sets itself up before the block meets, so that their cache misses overlap.
  if (__builtin_expect(producer >= 0, true)) {
    if constexpr (Shape::kTakesRegisters) ptx::give_registers<kProducerRegisters>();
    if (producer >= 2) return meet(params);
    if (ptx::elect_one()) ptx::prefetch_tensor_map(params.maps[producer]);
    Producer<Shape>(params, producer).run(ring);
  } else {
    const int readers = (4 * params.consumers >> params.ping_pong) * params.cluster_size;
    ring.initialize(warp, 2, readers);
    if (warp == 1 && params.store <= Store::kTransposed && ptx::elect_one()) {
      ptx::prefetch_tensor_map(params.maps[2]);
    }
    meet(params);
    if constexpr (Shape::kTakesRegisters) ptx::take_registers<kConsumerRegisters>();
    Consumer<Shape>(params, ring, shared, warp).run();
  }
}

template <typename Shape>
Step prepare_shape(const Settings& settings) {
  // Registers are traded by whole warpgroups.
  return prepare(settings, kernel<Shape>, Shape::kTakesRegisters ? kWarpgroup : 64);
}

}  // namespace pmpp::gemm::sm90_general
