// The ring of stages between the producers and the consumers of a wgmma kernel.
#pragma once

#include "../../ptx/barrier.cuh"

namespace pmpp::gemm {

// A position in the ring. A stage's `full` barrier completes when its copies have landed, and its
// `empty` barrier when every consumer warp in the cluster has read it.
template <typename Params>
struct StageRing {
  const Params& params;
  uint32_t shared;
  int stage = 0;
  uint32_t lap = 0;  // parity

  __device__ __forceinline__ uint32_t data() const {
    return shared + params.ring_offset + stage * params.stage_bytes;
  }
  __device__ __forceinline__ uint32_t full() const {
    return shared + params.barrier_offset + 16 * stage;
  }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }

  // By every consumer warp. The counts are of the warps that fill a stage, and that read it.
  __device__ __forceinline__ void initialize(int warp, int producers, int readers) const {
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (StageRing mine{params, shared, warp}; mine.stage < params.stages;
         mine.stage += 4 * params.consumers) {
      ptx::barrier_init(mine.full(), producers);
      ptx::barrier_init(mine.empty(), readers);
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

}  // namespace pmpp::gemm
