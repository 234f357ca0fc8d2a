// The tensor memory accelerator: copies of a box of a rank-5 tensor to and from shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace pmpp::ptx {

// The box's corner, fastest dimension first.
struct Corner {
  int fast, slow, chunk, inner, outer;
};

#define PMPP_CORNER(at) "r"(at.fast), "r"(at.slow), "r"(at.chunk), "r"(at.inner), "r"(at.outer)

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void tma_prefetch_to_l2(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               PMPP_CORNER(at)
               : "memory");
}

#define PMPP_TMA_LOAD "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"

// Elements outside the tensor arrive as zeros, and count towards the barrier's bytes.
// No cache hint: with any, even the default policy, blocks that share lines lose a third of their
// bandwidth.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, Corner at,
                                         uint32_t barrier) {
  asm volatile(PMPP_TMA_LOAD " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to), "l"(&map),
               PMPP_CORNER(at), "r"(barrier)
               : "memory");
}

// For lines that no other block reads: L2 evicts them before any others.
__device__ __forceinline__ void tma_load_once(uint32_t to, const CUtensorMap& map, Corner at,
                                              uint32_t barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(PMPP_TMA_LOAD
               ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
               "l"(&map), PMPP_CORNER(at), "r"(barrier), "l"(policy)
               : "memory");
}

// One read of L2 delivers to the same address, and barrier, in each block of `blocks`.
__device__ __forceinline__ void tma_multicast(uint32_t to, const CUtensorMap& map, Corner at,
                                              uint32_t barrier, uint16_t blocks) {
  asm volatile(PMPP_TMA_LOAD
               ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
               "l"(&map), PMPP_CORNER(at), "r"(barrier), "h"(blocks)
               : "memory");
}

// Clips to the tensor's edge in whole 16-byte units.
__device__ __forceinline__ void tma_store(const CUtensorMap& map, Corner at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      PMPP_CORNER(at), "r"(from)
      : "memory");
}

#undef PMPP_TMA_LOAD
#undef PMPP_CORNER

// Returns once all but the newest `kPending` of this thread's stores have read their source.
template <int kPending = 0>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Makes this thread's ordinary writes to shared memory visible to a later TMA store.
__device__ __forceinline__ void publish_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace pmpp::ptx
