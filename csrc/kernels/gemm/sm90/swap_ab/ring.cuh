// The ring of stages between producers and consumers.
#pragma once

#include "../../../ptx/barrier.cuh"
#include "../../common/ring.cuh"
#include "params.cuh"

namespace pmpp::gemm::sm90_swap_ab {

using Ring = StageRing<Params>;

// Every warp calls this once, and may then use the cluster's barriers.
__device__ __forceinline__ void meet(const Params& params) {
  __syncwarp();
  ptx::named_barrier_wait<0>(blockDim.x);
  if (params.cluster_shift) ptx::cluster_sync();
}

}  // namespace pmpp::gemm::sm90_swap_ab
