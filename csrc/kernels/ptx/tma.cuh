// The tensor memory accelerator: copies of a box of a rank-4 tensor to and from shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace pmpp::ptx {

// The box's corner, fastest dimension first.
using Corner = int4;

#define PMPP_CORNER(at) "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// How L2 ranks the lines that a copy touches.
__device__ __forceinline__ uint64_t cache_policy(bool evict_first) {
  uint64_t policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ void tma_prefetch_to_l2(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               PMPP_CORNER(at)
               : "memory");
}

// Elements outside the tensor arrive as zeros, and count towards the barrier's bytes.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, Corner at,
                                         uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), PMPP_CORNER(at), "r"(barrier), "l"(policy)
      : "memory");
}

// One read of L2 delivers to the same address, and barrier, in each block of `blocks`.
__device__ __forceinline__ void tma_multicast(uint32_t to, const CUtensorMap& map, Corner at,
                                              uint32_t barrier, uint16_t blocks, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(&map), PMPP_CORNER(at), "r"(barrier), "h"(blocks), "l"(policy)
      : "memory");
}

// Clips to the tensor's edge in whole 16-byte units.
__device__ __forceinline__ void tma_store(const CUtensorMap& map, Corner at, uint32_t from,
                                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4}], [%5], %6;\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      PMPP_CORNER(at), "r"(from), "l"(policy)
      : "memory");
}

#undef PMPP_CORNER

// Returns once all but the newest `kPending` of this thread's stores have read their source.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Makes this thread's ordinary writes to shared memory visible to a later TMA store.
__device__ __forceinline__ void publish_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace pmpp::ptx
