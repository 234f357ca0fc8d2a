// TMA: copies of a box of a rank-5 tensor to and from shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace pmpp::ptx {

// The coordinates of a box's first element, fastest dimension first.
struct TmaCoord {
  int x, y, z, inner, outer;
};

#define PMPP_COORD(at) "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.inner), "r"(at.outer)

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void tma_prefetch_to_l2(const CUtensorMap& map, TmaCoord at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               PMPP_COORD(at)
               : "memory");
}

#define PMPP_TMA_LOAD "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"

// Elements outside the tensor arrive as zeros, and count towards the barrier's bytes. There is no
// cache hint: with any, even the default policy, CTAs that read the same cache lines lose a third
// of their bandwidth.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, TmaCoord at,
                                         uint32_t barrier) {
  asm volatile(PMPP_TMA_LOAD " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to), "l"(&map),
               PMPP_COORD(at), "r"(barrier)
               : "memory");
}

// For data that no other CTA reads: L2 evicts it before anything else.
__device__ __forceinline__ void tma_load_evict_first(uint32_t to, const CUtensorMap& map,
                                                     TmaCoord at, uint32_t barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(PMPP_TMA_LOAD
               ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
               "l"(&map), PMPP_COORD(at), "r"(barrier), "l"(policy)
               : "memory");
}

// One read of L2 delivers to the same address, and mbarrier, in each CTA of `cta_mask`.
__device__ __forceinline__ void tma_multicast(uint32_t to, const CUtensorMap& map, TmaCoord at,
                                              uint32_t barrier, uint16_t cta_mask) {
  asm volatile(PMPP_TMA_LOAD
               ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
               "l"(&map), PMPP_COORD(at), "r"(barrier), "h"(cta_mask)
               : "memory");
}

// A plain copy, with no tensor map. The size and both addresses are multiples of 16.
__device__ __forceinline__ void tma_load_bytes(uint32_t to, const void* from, int bytes,
                                               uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Clips to the tensor's edge in whole 16-byte units.
__device__ __forceinline__ void tma_store(const CUtensorMap& map, TmaCoord at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      PMPP_COORD(at), "r"(from)
      : "memory");
}

#undef PMPP_TMA_LOAD
#undef PMPP_COORD

// Returns once all but the newest `kPending` of this thread's stores have read their source.
template <int kPending = 0>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace pmpp::ptx
