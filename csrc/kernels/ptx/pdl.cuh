// Programmatic dependent launch (PDL): a kernel starts while the one before it is still running.
#pragma once

namespace pmpp::ptx {

// Returns once every kernel launched before this one has finished and its writes are visible.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every CTA has called this or exited, the next kernel may start and run up to its `pdl_wait`.
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// This is safe before `pdl_wait`: all writes pass through L2, so a line there cannot go stale.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace pmpp::ptx
