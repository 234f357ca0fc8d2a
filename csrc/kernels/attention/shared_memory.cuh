// The attention kernel's tile sizes, its shared memory, and the pipelines in it.
#pragma once

#include "../sm90/pipeline.cuh"
#include "params.cuh"

namespace pmpp::attention {

// The decode variant is for packs of at most eight rows. Those are the first of each thread's two
// rows, in the first warp of a lone consumer, so it skips the softmax of the second. The biased
// variant is for additive masks and the soft cap, whose code would cost other calls registers and
// instruction-cache misses.
template <typename ElementType, int kColumns, bool kIsDecode, bool kIsBiased>
struct Shape {
  using Element = ElementType;
  static constexpr bool kDecode = kIsDecode, kBiased = kIsBiased;
  static constexpr int kThreadRows = kDecode ? 1 : 2;
  static constexpr int kHeadDim = kColumns, kPanels = kHeadDim / kPanel,
                       kBlockN = block_n_for(kHeadDim);
  static constexpr int kValueDim = value_dim_for(kHeadDim), kValuePanels = kValueDim / kPanel;
  static constexpr int kQueryBytes = Sizes(kHeadDim).q, kSavedBytes = Sizes(kHeadDim).saved;
  static constexpr int kStageBytes = Sizes(kHeadDim).stage;
  // The widest heads leave no shared memory for a second consumer's saved accumulators.
  static constexpr int kConsumers = kHeadDim <= 128 && !kDecode ? kMaxConsumers : 1;
  static constexpr bool kQueriesInRegisters = kHeadDim <= 64;
};

__device__ __forceinline__ uint32_t address_of(const void* shared) {
  return __cvta_generic_to_shared(shared);
}

__device__ __forceinline__ Control& control() {
  extern __shared__ Control shared[];
  return shared[0];
}

template <typename Shape>
struct Memory {
  static __device__ __forceinline__ uint32_t q(int consumer) {
    return address_of(&control() + 1) + consumer * Shape::kQueryBytes;
  }
  static __device__ __forceinline__ uint32_t saved(const Params& params, int consumer) {
    return q(params.consumers) + consumer * Shape::kSavedBytes;
  }
  // A stage holds a tile of K or of V. K runs one tile ahead: K0, K1, V0, K2, V1 and so on.
  static __device__ __forceinline__ sm90::Pipeline kv_pipeline(const Params& params) {
    return {params.stages, Shape::kStageBytes, address_of(control().kv_barriers),
            saved(params, params.consumers)};
  }
};

// Its one stage is the Q of all consumers.
__device__ __forceinline__ sm90::Pipeline q_pipeline() {
  return {1, 0, address_of(control().q_barriers), address_of(&control() + 1)};
}

// The pipeline of `Work`, at the stage of `wave`. It is rebuilt for each use, so that it holds no
// registers during the main loop.
__device__ __forceinline__ sm90::Pipeline work_pipeline(int wave) {
  sm90::Pipeline pipeline{kWorkStages, sizeof(Work), address_of(control().work_barriers),
                          address_of(control().work)};
  pipeline.skip(wave);
  return pipeline;
}

__device__ __forceinline__ uint32_t screening_barrier(int index) {
  return address_of(&control().screening_barriers[index % kScreenings]);
}

__device__ __forceinline__ const Work& wait_work(int wave) {
  work_pipeline(wave).consumer_wait();
  return control().work[work_pipeline(wave).stage];
}

// Arrives once for a warp, when all of its lanes have finished with the stage.
__device__ __forceinline__ void release(uint32_t empty) {
  __syncwarp();
  if (ptx::elect_one()) ptx::mbarrier_arrive(empty);
}

}  // namespace pmpp::attention
