// sm90_swap_ab: Hopper's matmul for aligned fp16 and bf16, also grouped and gated. It computes out
// = activation(a b + bias) + residual as its transpose. The columns of b, the weights, take wgmma's
// M, which is always 64. The rows of a, the tokens, take its N, which comes in steps of 8, so a
// tile fits any number of them.
//
// CTAs are persistent, and may form clusters that multicast their operands. The first one or two
// warpgroups are consumers, which multiply and store the tile. Two consumers either halve each tile
// or take whole tiles in turn (ping-pong). Up to four producer warps follow, one for each TMA box
// of a stage.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "consumer.cuh"
#include "launch.cuh"
#include "producer.cuh"

namespace pmpp::gemm::sm90_swap_ab {

// 2 × 232 + 40 registers for each of 128 threads fill the register file.
constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;

template <typename Shape>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    kernel(const __grid_constant__ ParamsOf<Shape> params) {
  extern __shared__ __align__(sm90::kSwizzleAlignment) char shared[];
  if (threadIdx.x == 64) {
    if constexpr (Shape::kJoined) {
      for (int i = 0; i < JoinedParams::kMaxProducts; ++i) {
        if (params.spans[i].count) ptx::prefetch_tensor_map(params.weights[i]);
      }
    } else {
      ptx::prefetch_tensor_map(params.maps[1]);
    }
    ptx::prefetch_tensor_map(params.maps[0]);
    if (Shape::kAtoms == 2 && params.gated) ptx::prefetch_tensor_map(params.maps[2]);
  }
  const int warp = sm90::warp_index(), producer = warp - 4 * params.consumers;
  const sm90::Pipeline pipeline = params.pipeline(__cvta_generic_to_shared(shared));
  const ClusterScheduler<Shape> scheduler(params, shared);

  if (__builtin_expect(producer >= 0, true)) {
    ptx::pdl_launch_dependents();
    if constexpr (Shape::kUsesSetmaxnreg) ptx::setmaxnreg_dec<kProducerRegisters>();
    if (producer >= params.producers) return sm90::sync_after_init(params.cluster_shift);
    Producer<Shape>(params, pipeline, params.loads[producer]).run(scheduler);
  } else {
    pipeline.init(warp, 4 * params.consumers, params.producers, params.readers);
    if (Shape::kGrouped && warp == 3) scheduler.read_offsets();
    Consumer<Shape> consumer(params, pipeline, warp);
    sm90::sync_after_init(params.cluster_shift);
    ptx::pdl_launch_dependents();
    if constexpr (Shape::kUsesSetmaxnreg) ptx::setmaxnreg_inc<kConsumerRegisters>();
    consumer.run(scheduler);
  }
}

template <typename Shape>
Step prepare(const Settings& settings) {
  return prepare_launch(settings, reinterpret_cast<void (*)(Params)>(kernel<Shape>),
                        Shape::kUsesSetmaxnreg);
}

}  // namespace pmpp::gemm::sm90_swap_ab
