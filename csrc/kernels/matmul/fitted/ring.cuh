// The ring of stages between producers and consumers.
#pragma once

#include "../../ptx/barrier.cuh"
#include "params.cuh"

namespace pmpp::matmul::fitted {

// A position in the ring. A stage's `full` barrier completes when its copies have landed, and its
// `empty` barrier when every consumer warp in the cluster has read it.
struct Ring {
  const Params& params;
  uint32_t shared;
  int stage = 0;
  uint32_t lap = 0;  // parity

  __device__ __forceinline__ uint32_t data() const {
    return shared + params.ring_offset + stage * params.stage_bytes;
  }
  __device__ __forceinline__ uint32_t full() const { return shared + 16 * stage; }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }

  // By every consumer warp.
  __device__ __forceinline__ void initialize(int warp) const {
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (Ring mine{params, shared, warp}; mine.stage < params.stages;
         mine.stage += 4 * params.consumers) {
      ptx::barrier_init(mine.full(), params.producers);
      ptx::barrier_init(mine.empty(), params.readers);
    }
    ptx::publish_barriers();
  }

  __device__ __forceinline__ void wait_until_full() const { ptx::barrier_wait(full(), lap); }
  __device__ __forceinline__ void wait_until_empty() const { ptx::barrier_wait(empty(), lap ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++stage == params.stages) stage = 0, lap ^= 1;
  }

  __device__ __forceinline__ void skip(uint32_t steps) {
    steps += stage;
    stage = steps % params.stages;
    lap ^= steps / params.stages % 2;
  }
};

// Every warp calls this once, and may then use the cluster's barriers.
__device__ __forceinline__ void meet(const Params& params) {
  __syncwarp();
  ptx::named_barrier_wait<0>(blockDim.x);
  if (params.cluster_shift) ptx::cluster_sync();
}

}  // namespace pmpp::matmul::fitted
