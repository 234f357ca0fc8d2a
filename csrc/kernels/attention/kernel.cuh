// FlashAttention's forward pass for Hopper: O = softmax(scale Q Kᵀ + mask) V, and the log-sum-exp.
//
// CTAs are persistent. In the first warpgroup, warp 0 schedules the work and loads Q, warp 1 loads
// K and V, and the other two screen V for masked NaN. One or two consumer warpgroups each take 64
// rows through the online softmax, with wgmma.
//
// A row's bits depend only on its query and the keys that it sees. KV tiles are counted from the
// sequence's first key, and holes are left out, so padding shifts nothing. A masked key adds an
// exact zero. Each chunk of keys is accumulated from zero and the chunks are combined in order,
// whether one CTA takes them all or each has its own (split-KV). Prefill and decoding do the same
// arithmetic for a row.
#pragma once

#include "consumer.cuh"
#include "launch.cuh"
#include "producer.cuh"
#include "screening.cuh"

namespace pmpp::attention {

// With two consumers, 2 × 232 + 40 registers for each of 128 threads fill the register file.
constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;

template <typename Shape>
__global__ void __launch_bounds__((Shape::kConsumers + 1) * kWarpgroup, 1)
    attention_kernel(const __grid_constant__ Params params) {
  const int warp = sm90::warp_index(), consumer_warps = 4 * params.consumers;
  const bool has_cluster = Shape::kDecode && params.cluster.divisor > 1;
  // The first three warps have other things to set up, and the rest share the KV stages.
  if (warp == 0 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(params.k);
    ptx::prefetch_tensor_map(params.q);
    ptx::prefetch_tensor_map(params.v);
  } else if (warp == 1) {
    // Every consumer thread reads the work, and so does the warp that loads K and V.
    work_pipeline(0).init(0, 1, 1, (consumer_warps + 1) * kWarp);
    // Each lane of that warp arrives for its copies, and one lane also for the tile.
    if (threadIdx.x % kWarp < kScreenings)
      ptx::mbarrier_init(screening_barrier(threadIdx.x), kWarp + 1);
    ptx::fence_mbarrier_init();
  } else if (warp == 2) {
    if (ptx::elect_one()) {
      if (has_cluster) ptx::mbarrier_init(address_of(&control().chunks_barrier), 1);
      ptx::mbarrier_init(address_of(&control().screened_barrier), kScreeningThreads);
      ptx::fence_mbarrier_init();
    }
    q_pipeline().init(0, 1, 1, consumer_warps);
  } else if (warp > 2) {
    Memory<Shape>::kv_pipeline(params).init(warp - 3, 4 * Shape::kConsumers + 1, 1, consumer_warps);
  }
  __syncthreads();
  ptx::pdl_launch_dependents();
  // No CTA sends a chunk before the barrier for it exists. Only the consumers have to wait for
  // that, but racecheck hangs unless all warps do so together.
  if (has_cluster) ptx::cluster_sync();

  if (warp < 4) {
    if constexpr (Shape::kConsumers > 1) ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp == 0) {
      schedule_and_load_q<Shape>(params);
    } else if (warp == 1) {
      KvLoader<Shape>(params).run();
    } else {
      if (Shape::kDecode && warp == 2 && ptx::elect_one()) prefetch_first_work<Shape>(params);
      __syncwarp();
      screen_tiles<Shape>(params);
    }
  } else {
    if constexpr (Shape::kConsumers > 1) ptx::setmaxnreg_inc<kConsumerRegisters>();
    // A lone consumer's index is a constant, so that Q's 16 wgmma descriptors need no registers.
    const int consumer = Shape::kConsumers > 1 ? warp / 4 - 1 : 0;
    if (consumer < params.consumers) Consumer<Shape>(params, consumer).run();
  }
}

template <typename Shape>
Step prepare(const Settings& settings) {
  return make_step(settings, attention_kernel<Shape>, Shape::kHeadDim, Shape::kConsumers);
}

}  // namespace pmpp::attention
