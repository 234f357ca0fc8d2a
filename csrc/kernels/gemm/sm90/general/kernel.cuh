// sm90_general: Hopper's matmul for any layout, out = activation(a b + bias) + residual, in fp16,
// bf16, TF32 or the bf16x3 split.
//
// CTAs are persistent, and may form clusters that multicast their operands. The first one or two
// warpgroups are consumers, which multiply with wgmma and store the tile. Two consumers either
// halve each tile or take whole tiles in turn (ping-pong). Two producer warps follow, which load a
// and b through TMA.
#pragma once

#include "consumer.cuh"
#include "launch.cuh"
#include "producer.cuh"

namespace pmpp::gemm::sm90_general {

// 2 × 240 + 24 registers for each of 128 threads fill the register file.
constexpr int kConsumerRegisters = 240, kProducerRegisters = 24;

template <typename Shape>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(sm90::kSwizzleAlignment) char shared[];
  const int warp = sm90::warp_index(), producer = warp - 4 * params.consumers;
  const sm90::Pipeline pipeline = params.pipeline(__cvta_generic_to_shared(shared));

  // Each role sets itself up before the CTA synchronizes, so that their cache misses overlap.
  if (__builtin_expect(producer >= 0, true)) {
    if constexpr (Shape::kUsesSetmaxnreg) ptx::setmaxnreg_dec<kProducerRegisters>();
    if (producer >= 2) return sync_and_launch_dependents(params);
    if (ptx::elect_one()) ptx::prefetch_tensor_map(params.maps[producer]);
    Producer<Shape>(params, producer).run(pipeline);
  } else {
    const int readers = (4 * params.consumers >> params.ping_pong) * params.cluster_size;
    pipeline.init(warp, 4 * params.consumers, 2, readers);
    if (warp == 1 && params.store == Store::kTma && ptx::elect_one()) {
      ptx::prefetch_tensor_map(params.maps[2]);
    }
    sync_and_launch_dependents(params);
    if constexpr (Shape::kUsesSetmaxnreg) ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<Shape>(params, pipeline, shared, warp).run();
  }
}

template <typename Shape>
Step prepare_shape(const Settings& settings) {
  // setmaxnreg acts on whole warpgroups, so it needs a full one of producers.
  return prepare(settings, kernel<Shape>, Shape::kUsesSetmaxnreg ? kWarpgroup : 64);
}

}  // namespace pmpp::gemm::sm90_general
