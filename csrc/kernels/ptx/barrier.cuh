// Barriers in shared memory, between warps and across a cluster. Addresses are shared-window ones.
#pragma once

#include <cstdint>

namespace pmpp::ptx {

// A warp's lanes take turns at this, for about 60 cycles each, so kernels spread it over warps.
__device__ __forceinline__ void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's `barrier_init`s visible to the copy engine and to the cluster.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Arrives, and holds the phase open until copies have delivered `bytes` more.
__device__ __forceinline__ void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Where `address` of block `rank` lies in the cluster's window.
__device__ __forceinline__ uint32_t in_block(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// `barrier` comes from `in_block`.
__device__ __forceinline__ void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// For a barrier of this block, from sm_80 on.
__device__ __forceinline__ void barrier_arrive_locally(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Returns once the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
// A loop of one try would be moved to the kernel's end, whose fetch can outlast the wait.
__device__ __forceinline__ void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
#if __CUDA_ARCH__ >= 900
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#else
      "AGAIN: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#endif
      "@!done bra AGAIN;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// A numbered hardware barrier: `threads` counts those that signal and those that wait. Warps may
// come from different places in the code, which the shorter `bar.sync` does not allow.
template <int kId>
__device__ __forceinline__ void named_barrier_signal(int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"n"(kId), "r"(threads) : "memory");
}

template <int kId>
__device__ __forceinline__ void named_barrier_wait(int threads) {
  asm volatile("barrier.sync %0, %1;" ::"n"(kId), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_barrier_wait(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders only what `publish_barriers` published.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::
                   : "memory");
}

// True in one lane of a converged warp. The compiler keeps the branch on uniform registers.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

}  // namespace pmpp::ptx
