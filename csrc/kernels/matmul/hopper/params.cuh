// What the Hopper kernel knows at compile time, and what a plan tells it.
#pragma once

#include <cuda.h>

#include "../epilogue.cuh"

namespace pmpp::matmul::hopper {

constexpr int kWarpgroup = 128;

// One consumer warpgroup's share of a tile: `kStack` products of 64×kWidth, one above the other.
// A stage of the pipeline holds `kSlabs` slabs of each operand: planes, or consecutive ones of K.
template <typename Format_, int kStack_, int kWidth_, int kSlabs_>
struct Shape {
  using Format = Format_;
  using Element = typename Format::Element;
  static constexpr int kStack = kStack_, kWidth = kWidth_, kSlabs = kSlabs_;

  static constexpr int kSlabDepth = kSlabBytes / sizeof(Element);
  static constexpr int kStageDepth = kSlabDepth * kSlabs / Format::kPlanes;
  // Columns in one swizzled row, for a row-major b and for the result.
  static constexpr int kPanel = kWidth % 64 == 0 ? 64 : kWidth % 32 == 0 ? 32 : 16;
  static constexpr int kPanels = kStack * kWidth / kPanel;
  static constexpr int kAccumulators = kStack * kWidth / 2;
  // Whether a finished tile fits in registers, as 16-bit pairs, beside the next one's sums.
  static constexpr bool kHolds = kAccumulators <= 128;
  // Whether a warp's lanes, two columns each, span a panel; the epilogue's early reads need that.
  static constexpr bool kReadsEarly = Format::kNarrow && kPanel == 64;
  // Whether consumers need more than an even share of the register file.
  static constexpr bool kTakesRegisters = kAccumulators * Format::kPlanes > 64;
};

// How one operand travels to shared memory. Its rows are a's rows or b's columns.
struct Feed {
  int transposed;    // rows, not K, are contiguous
  int slab_bytes;    // of a whole tile
  int offset;        // of its slabs in a stage
  int boxes;         // copies for each slab: panels, if transposed
  int panel;         // rows in a panel
  int sharers;       // blocks that need the same tile; each fetches a share for all
  int inner, outer;  // 0 where it is broadcast along that batch dimension, else 1
  int prefetch;      // stages that L2 is asked for while the previous kernel still runs
  int read_once;  // no other block reads the same lines
};

enum class Store { kTma, kStaged, kDirect };

struct Params {
  CUtensorMap maps[3];  // a, b, out
  Feed feeds[2];
  Schedule schedule;  // of whole clusters
  int cluster_rows, cluster_size;
  int tile_rows;    // of one block
  int consumers;    // warpgroups
  int alternate;    // two consumers take turns at whole tiles, and do not halve each
  int k_steps;      // stages for each tile
  int split_depth;  // how far along K each step of the outer batch index moves
  int stages, stage_bytes;
  int staging_offset, staging_buffers, barrier_offset;
  Store store;
  int plain;  // no bias, activation or residual, and not stored directly
  // Fetched before the tile's product begins: a 16-bit bias for each column into registers, and an
  // aligned 16-bit residual into staging, which then has a buffer for every panel.
  int early_bias, early_residual;
  Epilogue epilogue;
};

}  // namespace pmpp::matmul::hopper
