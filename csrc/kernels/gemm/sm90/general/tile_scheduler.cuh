// The tiles that one CTA of a persistent grid takes.
#pragma once

#include "params.cuh"

namespace pmpp::gemm::sm90_general {

// A tile's split-K slice, in stages, and the operands' outer batch index.
struct KSlice {
  int first, steps;
  uint32_t outer;

  __device__ __forceinline__ KSlice(const Params& params, const Coord& tile) : outer(tile.outer) {
    const uint32_t index = params.slices.take(outer);
    first = index * params.k_steps;
    steps = index + 1 == params.slices.divisor ? params.last_steps : params.k_steps;
  }
};

// Each cluster takes every `stride`-th of the scheduler's tiles, and divides it among its CTAs.
struct ClusterScheduler {
  uint32_t first, stride;
  int rank_m, rank_n;  // this CTA's position in its cluster

  // Cluster sizes are powers of two.
  __device__ __forceinline__ explicit ClusterScheduler(const Params& params) {
    const int shift = __ffs(params.cluster_size) - 1, rank = blockIdx.x & (params.cluster_size - 1);
    first = blockIdx.x >> shift, stride = gridDim.x >> shift;
    rank_m = rank & (params.cluster_m - 1);
    rank_n = rank >> (__ffs(params.cluster_m) - 1);
  }

  template <typename Shape>
  __device__ __forceinline__ Coord tile(const Params& params, uint32_t work) const {
    Coord origin = params.scheduler[work];
    origin.row += rank_m * params.tile_m;
    // Tiles of an unaligned `out` begin a little early, on a boundary, so that TMA can store them.
    origin.column += rank_n * Shape::kTileN - params.out_skew.shift(origin.inner);
    return origin;
  }
};

}  // namespace pmpp::gemm::sm90_general
