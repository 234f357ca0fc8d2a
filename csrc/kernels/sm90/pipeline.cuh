// The circular buffer of shared-memory stages through which producer warps feed consumer warps.
#pragma once

#include "../ptx/barrier.cuh"

namespace pmpp::sm90 {

// One thread's position in a pipeline. Each stage has two mbarriers: `full` completes when its data
// has landed, and `empty` when all of its consumers have read it.
struct Pipeline {
  static constexpr int kBarrierBytes = 2 * sizeof(uint64_t);  // of one stage

  int stages, stage_bytes;
  uint32_t barriers, buffers;  // shared-memory addresses
  int stage = 0;
  uint32_t phase = 0;  // flips each time that `stage` wraps around

  __device__ __forceinline__ uint32_t buffer(int at) const { return buffers + at * stage_bytes; }
  __device__ __forceinline__ uint32_t full(int at) const { return barriers + kBarrierBytes * at; }
  __device__ __forceinline__ uint32_t empty(int at) const { return full(at) + sizeof(uint64_t); }
  __device__ __forceinline__ uint32_t buffer() const { return buffer(stage); }
  __device__ __forceinline__ uint32_t full() const { return full(stage); }
  __device__ __forceinline__ uint32_t empty() const { return empty(stage); }

  // `warps` whole warps share this work, and the CTA synchronizes after it. The last two arguments
  // count the arrivals that fill a stage and those that empty it.
  __device__ __forceinline__ void init(int warp, int warps, int producers, int consumers) const {
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (int at = warp; at < stages; at += warps) {
      ptx::mbarrier_init(full(at), producers);
      ptx::mbarrier_init(empty(at), consumers);
    }
    ptx::fence_mbarrier_init();
  }

  // Returns once the stage is free to be filled. At first every stage is.
  __device__ __forceinline__ void producer_acquire() const {
    ptx::mbarrier_wait(empty(), phase ^ 1);
  }

  __device__ __forceinline__ void consumer_wait() const { ptx::mbarrier_wait(full(), phase); }

  // Returns once every stage is empty. In a cluster a producer ends with this, because its CTA must
  // outlive the last arrival that another CTA makes at its mbarriers.
  __device__ __forceinline__ void producer_tail() {
#pragma unroll 1
    for (int i = 0; i < stages; ++i, advance()) producer_acquire();
  }

  __device__ __forceinline__ void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }

  // For warps that take the stages in turn. `count` is at most `stages`.
  __device__ __forceinline__ void advance(int count) {
    if ((stage += count) >= stages) stage -= stages, phase ^= 1;
  }

  // Passes over any number of stages, such as those that belong to another consumer.
  __device__ __forceinline__ void skip(uint32_t count) {
    count += stage;
    stage = count % stages;
    phase ^= count / stages % 2;
  }
};

}  // namespace pmpp::sm90
