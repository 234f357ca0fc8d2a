// sm90_skinny_fp32's compile-time shape, and the parameters that a plan gives it.
//
// A halved tile has half the rows and columns, which spreads a product over more CTAs. A stage then
// holds two k_blocks: the first in the upper rows and left columns, the second in the others.
#pragma once

#include <cuda.h>

#include "../../../ptx/tma.cuh"
#include "../../../sm90/pipeline.cuh"
#include "../../../sm90/warp_roles.cuh"
#include "../../common/direct_epilogue.cuh"
#include "../../common/tile_scheduler.cuh"

namespace pmpp::gemm::sm90_skinny_fp32 {

using Format = BFloat16x3;
using sm90::kWarpgroup;
constexpr int kTileM = 64, kSteps = kBlockK / 16;
// A k_block of the large operand comes in two TMA boxes, each of 64 lines of 32 values.
constexpr int kBoxBytes = 64 * kBlockKBytes;
constexpr int kBarrierBytes = 1024;

// `kSwapped` says that the large operand is the call's b, and `kTransposed` that it is MN-major.
template <int kTileN_, bool kSwapped_, bool kTransposed_>
struct Shape {
  static constexpr int kTileN = kTileN_, kAccumulators = kTileN / 2;
  static constexpr bool kSwapped = kSwapped_, kTransposed = kTransposed_;
  // Consumer warpgroups: as many as leave each the registers that it needs.
  static constexpr int kConsumers = kTileN == 8 ? 4 : 3, kThreads = (kConsumers + 1) * kWarpgroup;

  // The widest consumers spill with an even share of the register file.
  static constexpr bool kUsesSetmaxnreg = kTileN == 32;

  // Shared memory holds the mbarriers, the running totals, and the stages.
  static constexpr int kComponentBytes = kTileN * kBlockKBytes;
  static constexpr int kStageBytes = 2 * kBoxBytes + Format::kComponents * kComponentBytes;
  static constexpr int kStagesOffset = kBarrierBytes + 3 * kTileM * kTileN * sizeof(float);
  static constexpr int kStages = (sm90::kMaxSharedBytes - kStagesOffset) / kStageBytes;
  static constexpr int kSharedBytes = kStagesOffset + kStages * kStageBytes;
  // No warp is then ever two phases ahead of a stage, which an mbarrier's parity could not tell,
  // and there is a warp to initialize each stage's mbarriers and each turn's.
  static_assert(kStages >= 2 * kConsumers && 32 * kStages < kThreads);

  static __device__ __forceinline__ sm90::Pipeline pipeline(const char* shared, int first_stage) {
    const uint32_t base = __cvta_generic_to_shared(shared);
    return {kStages, kStageBytes, base, base + kStagesOffset, first_stage};
  }

  // The mbarrier that completes when it is this adder's turn at the running totals. An adder is a
  // consumer, or with halved tiles half of one.
  static __device__ __forceinline__ uint32_t turn(const sm90::Pipeline& pipeline, int adder) {
    return pipeline.full(kStages) + sizeof(uint64_t) * adder;
  }

  static __device__ __forceinline__ int offset_of(int stage) {
    return kStagesOffset + stage * kStageBytes;
  }
};

struct Params {
  CUtensorMap large, small;  // the second holds the small operand's components
  SplitK split_k;
  int halved;           // 0 or 1
  int evicts_first;     // whether the large operand is loaded with evict-first
  int chunk_k_blocks;   // a power of two
  int has_batch[2][2];  // for each of the two maps and batch dimensions
  TileScheduler scheduler;
  DirectEpilogue epilogue;
};

// One tile over one split-K slice.
struct Work {
  Coord tile;
  int outer, first_k, stages;

  __device__ __forceinline__ Work(const Params& params, uint32_t index)
      : tile(params.scheduler[index]) {
    const SplitK::Slice slice = params.split_k[tile.outer];
    first_k = slice.first, outer = slice.outer;
    stages = ((slice.length - 1) / kBlockK >> params.halved) + 1;
  }

  // Where along K a stage's k_block starts. Only a halved tile has a `second`.
  __device__ __forceinline__ int k_of(const Params& params, int stage, int second) const {
    return first_k + ((stage << params.halved) + second) * kBlockK;
  }
};

}  // namespace pmpp::gemm::sm90_skinny_fp32
