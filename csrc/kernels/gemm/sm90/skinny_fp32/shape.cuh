// What the narrow kernel knows at compile time, and what a plan tells it.
//
// It multiplies a large fp32 operand, the wide one, by a few lines of another. Only those few are
// cut into planes in memory. The wide operand is read once as it is, and cut in registers.
//
// A halved tile has half the rows and columns, which spreads a product over more blocks. A stage
// then holds two slabs: the first in the upper rows and left columns, the second in the others.
#pragma once

#include <cuda.h>

#include "../../../ptx/tma.cuh"
#include "../../common/epilogue.cuh"

namespace pmpp::gemm::sm90_skinny_fp32 {

using Format = BFloat16x3;
constexpr int kWarpgroup = 128, kHeight = 64, kDepth = kSlabBytes / 2, kSteps = kDepth / 16;
// A slab of the wide operand comes in two boxes, each of 64 lines of 32 values.
constexpr int kBoxBytes = 64 * kSlabBytes;
// The warps that share the producer's warpgroup.
constexpr int kCutters = 3;
constexpr int kBarrierBytes = 1024, kMostSharedBytes = 227 << 10;

// `kSwapped` says that the wide operand is the call's b, and `kTransposed` that its lines run along
// its rows and not along K.
template <int kWidth_, bool kSwapped_, bool kTransposed_>
struct Shape {
  static constexpr int kWidth = kWidth_, kSums = kWidth / 2;
  static constexpr bool kSwapped = kSwapped_, kTransposed = kTransposed_;
  // Warpgroups that take slabs in turn: as many as leave each its registers.
  static constexpr int kConsumers = kWidth == 8 ? 4 : 3, kThreads = (kConsumers + 1) * kWarpgroup;

  // Shared memory holds the barriers, the running sums, and the stages.
  static constexpr int kPlaneBytes = kWidth * kSlabBytes;
  static constexpr int kStageBytes = 2 * kBoxBytes + Format::kPlanes * kPlaneBytes;
  static constexpr int kRingOffset = kBarrierBytes + 3 * kHeight * kWidth * sizeof(float);
  static constexpr int kStages = (kMostSharedBytes - kRingOffset) / kStageBytes;
  static constexpr int kSharedBytes = kRingOffset + kStages * kStageBytes;
  // No warp is then ever two laps ahead of a stage, which a parity could not tell, and the
  // warps that set up the stages' barriers are enough for the turns.
  static_assert(kStages >= 2 * kConsumers && 32 * kStages < kThreads && kConsumers >= kCutters);
};

struct Params {
  CUtensorMap wide, planes;
  int k, span;
  int halved;           // 0 or 1
  int evicts_first;     // whether L2 should drop the wide operand first
  int chunk_slabs;      // a power of two
  int has_batch[2][2];  // for each of the two maps and batch dimensions
  Divider spans;        // the outer batch index counts these fastest
  Schedule schedule;
  Epilogue epilogue;
  Strided uncut;  // the short operand with K along its columns, if there are no planes
};

// One tile's sum over one span of K.
struct Item {
  Place tile;
  int outer, first_term, stages;

  __device__ __forceinline__ Item(const Params& params, uint32_t index)
      : tile(params.schedule[index]) {
    uint32_t rest = tile.outer;
    first_term = params.spans.take(rest) * params.span, outer = rest;
    stages = ((min(params.k - first_term, params.span) - 1) / kDepth >> params.halved) + 1;
  }

  // The first of a slab in a stage. Only a halved tile has a `second`.
  __device__ __forceinline__ int term(const Params& params, int stage, int second) const {
    return first_term + ((stage << params.halved) + second) * kDepth;
  }
};

// A position in the ring of stages.
template <typename Shape>
struct Ring {
  uint32_t shared;
  int stage = 0;
  uint32_t lap = 0;  // parity

  __device__ __forceinline__ int offset() const {
    return Shape::kRingOffset + stage * Shape::kStageBytes;
  }
  __device__ __forceinline__ uint32_t full() const { return shared + 16 * stage; }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }
  // Completes when the slab before this seat's has been added to the running sums. A seat is a
  // consumer, or half of one.
  __device__ __forceinline__ uint32_t turn(int seat) const {
    return shared + 16 * Shape::kStages + 8 * seat;
  }

  __device__ __forceinline__ void advance(int steps) {
    if ((stage += steps) >= Shape::kStages) stage -= Shape::kStages, lap ^= 1;
  }
};

}  // namespace pmpp::gemm::sm90_skinny_fp32
