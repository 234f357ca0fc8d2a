// The ring of stages between producers and consumers, and a block's walk over its tiles.
#pragma once

#include "../../ptx/barrier.cuh"
#include "../../ptx/overlap.cuh"
#include "params.cuh"

namespace pmpp::matmul::hopper {

// A position in the ring. A stage's `full` barrier completes when its copies have landed, and its
// `empty` barrier when every consumer warp in the cluster has read it.
struct Ring {
  const Params& params;
  uint32_t shared;
  int stage = 0;
  uint32_t lap = 0;  // parity

  __device__ __forceinline__ uint32_t data() const { return shared + stage * params.stage_bytes; }
  __device__ __forceinline__ uint32_t full() const {
    return shared + params.barrier_offset + 16 * stage;
  }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }

  // By every consumer warp.
  __device__ __forceinline__ void initialize(int warp) const {
    if (!ptx::elect_one()) return;
    const int warps = 4 * params.consumers;
#pragma unroll 1
    for (Ring mine{params, shared, warp}; mine.stage < params.stages; mine.stage += warps) {
      ptx::barrier_init(mine.full(), 2);
      ptx::barrier_init(mine.empty(), (warps >> params.ping_pong) * params.cluster_size);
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
  if (params.cluster_size > 1) ptx::cluster_sync();
  ptx::let_next_kernel_start();
}

// The stages of K that one tile sums, and the operands' outer batch index.
struct Span {
  int first, steps;
  uint32_t outer;

  __device__ __forceinline__ Span(const Params& params, const Place& tile) : outer(tile.outer) {
    const uint32_t index = params.spans.take(outer);
    first = index * params.k_steps;
    steps = index + 1 == params.spans.divisor ? params.last_steps : params.k_steps;
  }
};

// The grid is persistent: each cluster takes every `stride`-th item of the schedule.
struct Walk {
  uint32_t first, stride;
  int down, across;  // this block's position in its cluster

  // Cluster sizes are powers of two.
  __device__ __forceinline__ explicit Walk(const Params& params) {
    const int shift = __ffs(params.cluster_size) - 1, rank = blockIdx.x & (params.cluster_size - 1);
    first = blockIdx.x >> shift, stride = gridDim.x >> shift;
    down = rank & (params.cluster_rows - 1), across = rank >> (__ffs(params.cluster_rows) - 1);
  }

  template <typename Shape>
  __device__ __forceinline__ Place tile(const Params& params, uint32_t item) const {
    Place corner = params.schedule[item];
    corner.row += down * params.tile_rows;
    // Tiles of an unaligned `out` begin a little early, on a boundary, so that TMA can store them.
    corner.column += across * Shape::kWidth - params.out_skew.shift(corner.inner);
    return corner;
  }
};

}  // namespace pmpp::matmul::hopper
