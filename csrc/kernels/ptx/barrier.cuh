// mbarriers, named barriers and the cluster barrier. An address is a 32-bit shared-memory one.
#pragma once

#include <cstdint>

namespace pmpp::ptx {

// This takes about 60 cycles, and the lanes of a warp run it one after another. Kernels therefore
// spread their barriers over several warps.
__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's `mbarrier_init`s visible to TMA and to the cluster.
__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Arrives, and keeps the phase open until TMA has delivered `bytes` more.
__device__ __forceinline__ void mbarrier_expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The cluster-wide address of `address` in the shared memory of CTA `rank`.
__device__ __forceinline__ uint32_t map_to_cta(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Arrives at an mbarrier of any CTA in the cluster. `barrier` comes from `map_to_cta`.
__device__ __forceinline__ void mbarrier_arrive_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Stores to the shared memory of a CTA in the cluster, and counts the bytes at an mbarrier there,
// as TMA does. Both addresses come from `map_to_cta`.
__device__ __forceinline__ void store_async(uint32_t to, float x, float y, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
          "r"(to),
      "f"(x), "f"(y), "r"(barrier)
      : "memory");
}

// Arrives at an mbarrier of this CTA.
__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Returns once the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
// The loop tries twice because ptxas moves a loop of one try to the end of the kernel, where the
// instruction-cache miss can outlast the wait.
__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Named barriers. `threads` counts both those that arrive and those that sync. Warps may come from
// different places in the code, which the shorter `bar.sync` does not allow.
template <int kId>
__device__ __forceinline__ void named_barrier_arrive(int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"n"(kId), "r"(threads) : "memory");
}

template <int kId>
__device__ __forceinline__ void named_barrier_sync(int threads) {
  asm volatile("barrier.sync %0, %1;" ::"n"(kId), "r"(threads) : "memory");
}

// Also returns whether `value` is true in any of the threads.
template <int kId>
__device__ __forceinline__ bool named_barrier_any(bool value, int threads) {
  uint32_t any = value;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, "
      "p;}"
      : "+r"(any)
      : "n"(kId), "r"(threads)
      : "memory");
  return any;
}

__device__ __forceinline__ void named_barrier_sync(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The arrival is relaxed, so the only writes that this orders are those of `fence_mbarrier_init`.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// True in one lane of a converged warp. The compiler keeps the branch on uniform registers.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

}  // namespace pmpp::ptx
