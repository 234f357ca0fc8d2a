// sm90_general's compile-time shape, and the parameters that a plan gives it.
#pragma once

#include <cuda.h>

#include "../../../sm90/pipeline.cuh"
#include "../../../sm90/warp_roles.cuh"
#include "../../common/direct_epilogue.cuh"
#include "../../common/tile_scheduler.cuh"

namespace pmpp::gemm::sm90_general {

using sm90::kWarpgroup;

// How a's rows lie in memory. TMA can start a row only on a 16-byte boundary. For an unaligned row
// it loads from the boundary before, 16 bytes more, and consumers shift the row into place in
// registers.
enum class Rows { kAligned, kShifted };
constexpr int kShiftedRowBytes = kBlockKBytes + 16;

// One consumer warpgroup's share of a tile: `kAtoms` wgmmas of 64×kTileN, one above the other. A
// stage holds `kStageKBlocks` k_blocks of each operand: consecutive ones, or for bf16x3 the three
// components of one.
template <typename Format_, int kAtoms_, int kTileN_, int kStageKBlocks_, Rows kRows>
struct Shape {
  using Format = Format_;
  using Element = typename Format::Element;
  static constexpr int kAtoms = kAtoms_, kTileN = kTileN_, kStageKBlocks = kStageKBlocks_;
  static constexpr bool kShifts = kRows == Rows::kShifted;

  static constexpr int kStageK =
      kBlockKBytes / sizeof(Element) * kStageKBlocks / Format::kComponents;
  // Columns in one swizzled row, for a row-major b and for the result.
  static constexpr int kPanel = kTileN % 64 == 0 ? 64 : 32;
  static constexpr int kSubtiles = kAtoms * kTileN / kPanel;
  static constexpr int kAccumulators = kAtoms * kTileN / 2;
  static_assert(kTileN % 32 == 0);
  static_assert(kAccumulators <= 128, "the epilogue needs the other registers");
  // Whether a finished tile is stored during the next tile's main loop.
  static constexpr bool kOverlapsEpilogue = Format::kIs16Bit && !kShifts;
  // Whether a second set of accumulators can add up the chunks of K, in place of split-K.
  static constexpr bool kCanReduceInCta = kShifts && kAccumulators <= 96;
  // Whether consumers need more than an even share of the register file.
  static constexpr bool kUsesSetmaxnreg = kAccumulators * Format::kComponents > 64;
};

// From one TMA box of a stage to another: in shared memory, and in the tensor map's coordinates.
struct BoxStep {
  int bytes, x, y, z;
};

// How TMA loads one operand, whose rows are a's rows or b's columns. A stage holds it in panels,
// each one swizzled row wide: k_blocks of all its rows or, if it is MN-major, runs of rows over all
// of the stage's K.
struct TmaLoad {
  int transposed;     // MN-major: rows, not K, are contiguous
  int offset, bytes;  // of its part of a stage
  int panel_shift;    // log2 of a panel's width if the map's z counts panels, else 0
  int boxes;          // that one CTA loads for a stage
  int sharers;        // CTAs that need the same tile; each multicasts a share to all
  BoxStep next_box, next_share;
  int inner, outer;  // 0 where it is broadcast along that batch dimension, else 1
};

enum class Store {
  kTma,     // through shared memory and TMA
  kStaged,  // through shared memory, for a 16-bit `out` that TMA cannot address
  kDirect,  // by the direct epilogue, which takes any strides and types
};

// How TMA addresses a matrix whose rows are not 16-byte aligned. Every eighth row begins equally
// far from a boundary, so the planner treats each such class of rows as one matrix of a batch. A
// row of the tensor map then holds one row of each class.
struct Skew {
  int first, step;  // where in the map's row the first class begins, and each next one
  int mask;         // one less than the elements between boundaries; 0 for an aligned matrix

  __device__ __forceinline__ int start(int inner) const { return first + inner * step; }
  __device__ __forceinline__ int shift(int inner) const { return start(inner) & mask; }
};

struct Params {
  CUtensorMap maps[4];  // a, b, out and the second output
  TmaLoad loads[2];
  TileScheduler scheduler;  // of whole clusters
  int cluster_m, cluster_size;
  int tile_m;               // of one CTA
  int consumers;            // warpgroups
  int ping_pong;            // two consumers take whole tiles in turn, instead of half of each
  int k_steps, last_steps;  // stages in a split-K slice, and in the last
  Divider slices;           // the outer batch index counts these fastest
  int chunk_steps;          // stages in a chunk for the in-CTA reduction, a power of two; else 0
  int stages, stage_bytes;
  int prefetch;  // stages that are prefetched into L2 before the PDL wait
  int staging_offset, staging_buffers, barrier_offset;
  Store store;
  int k;
  Skew a_skew, out_skew;
  DirectEpilogue epilogue;
  // Unless this is none, a second output gets this function of `out`, in the same layout.
  Activation second;
  int64_t second_offset;  // bytes from `out`

  __device__ __forceinline__ sm90::Pipeline pipeline(uint32_t shared) const {
    return {stages, stage_bytes, shared + barrier_offset, shared};
  }
};

}  // namespace pmpp::gemm::sm90_general
