// The ring of stages between producers and consumers, and a block's walk over its tiles.
#pragma once

#include "../../../ptx/barrier.cuh"
#include "../../../ptx/pdl.cuh"
#include "../../common/ring.cuh"
#include "params.cuh"

namespace pmpp::gemm::sm90_general {

using Ring = StageRing<Params>;

// Every warp calls this once, and may then use the cluster's barriers.
__device__ __forceinline__ void meet(const Params& params) {
  __syncwarp();
  ptx::named_barrier_wait<0>(blockDim.x);
  if (params.cluster_size > 1) ptx::cluster_sync();
  ptx::pdl_launch_dependents();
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

}  // namespace pmpp::gemm::sm90_general
