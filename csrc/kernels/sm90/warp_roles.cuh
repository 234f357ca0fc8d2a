// Warp specialization: how a CTA's warps learn their roles and synchronize with each other.
#pragma once

#include "../ptx/barrier.cuh"

namespace pmpp::sm90 {

constexpr int kWarpgroup = 128;
constexpr int kMaxSharedBytes = 227 << 10;
// TMA's swizzle is a function of the address, and repeats after this many bytes.
constexpr int kSwizzleAlignment = 1024;

// The shuffle tells the compiler that the index, and so each branch on a role, is warp-uniform.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Every warp calls this once, from within its role, and may then use the cluster's mbarriers.
__device__ __forceinline__ void sync_after_init(bool has_cluster) {
  __syncwarp();
  ptx::named_barrier_sync<0>(blockDim.x);
  if (has_cluster) ptx::cluster_sync();
}

// Ping-pong: consumer warpgroups 0 and 1 take turns at the tensor cores, so that the epilogue or
// softmax of one overlaps the other's wgmmas. They use named barriers 1 and 2.
__device__ __forceinline__ void wait_turn(int consumer) {
  consumer ? ptx::named_barrier_sync<2>(2 * kWarpgroup)
           : ptx::named_barrier_sync<1>(2 * kWarpgroup);
}

__device__ __forceinline__ void pass_turn(int consumer) {
  consumer ? ptx::named_barrier_arrive<1>(2 * kWarpgroup)
           : ptx::named_barrier_arrive<2>(2 * kWarpgroup);
}

}  // namespace pmpp::sm90
