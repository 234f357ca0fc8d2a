// What the Hopper kernel knows at compile time, and what a plan tells it.
#pragma once

#include <cuda.h>

#include "../../common/epilogue.cuh"

namespace pmpp::gemm::sm90_general {

constexpr int kWarpgroup = 128;

// How a's rows lie in memory. TMA starts a row only on a 16-byte boundary, so it fetches rows that
// begin between two with the whole of both, and consumers shift them into place in registers.
enum class Rows { kAligned, kShifted };
constexpr int kShiftedRowBytes = kSlabBytes + 16;

// One consumer warpgroup's share of a tile: `kStack` products of 64×kWidth, one above the other.
// A stage of the pipeline holds `kSlabs` slabs of each operand: planes, or consecutive ones of K.
template <typename Format_, int kStack_, int kWidth_, int kSlabs_, Rows kRows>
struct Shape {
  using Format = Format_;
  using Element = typename Format::Element;
  static constexpr int kStack = kStack_, kWidth = kWidth_, kSlabs = kSlabs_;
  static constexpr bool kShifts = kRows == Rows::kShifted;

  static constexpr int kSlabDepth = kSlabBytes / sizeof(Element);
  static constexpr int kStageDepth = kSlabDepth * kSlabs / Format::kPlanes;
  // Columns in one swizzled row, for a row-major b and for the result.
  static constexpr int kPanel = kWidth % 64 == 0 ? 64 : kWidth % 32 == 0 ? 32 : 16;
  static constexpr int kPanels = kStack * kWidth / kPanel;
  static constexpr int kAccumulators = kStack * kWidth / 2;
  // Whether registers are left for the general epilogue, or for a finished tile as 16-bit pairs.
  static constexpr bool kHasRoom = kAccumulators <= 128;
  // Whether a finished tile is written during the next one's product.
  static constexpr bool kDefers = kHasRoom && Format::kNarrow && !kShifts;
  // Whether a block can add up chunks itself, in a second set of sums.
  static constexpr bool kFolds = kShifts && kAccumulators <= 96;
  // Whether consumers need more than an even share of the register file.
  static constexpr bool kTakesRegisters = kAccumulators * Format::kPlanes > 64;
};

// From one box of a stage to another: in shared memory, and in the tensor map's first coordinates.
struct Move {
  int bytes, fast, slow, chunk;
};

// How one operand travels to shared memory. Its rows are a's rows or b's columns. A stage holds
// it as chunks: slabs of all its rows or, transposed, panels of rows over the stage's whole depth.
struct Feed {
  int transposed;     // rows, not K, are contiguous
  int offset, bytes;  // of its part of a stage
  int chunk_shift;    // log2 of a chunk's width if the map counts chunks in a dimension, else 0
  int boxes;          // copies that one block makes for a stage
  int sharers;        // blocks that need the same tile; each fetches a share for all
  Move next_box, next_share;
  int inner, outer;  // 0 where it is broadcast along that batch dimension, else 1
};

enum class Store {
  kTma,         // through staging
  kTransposed,  // through staging, for a column-major `out`
  kStaged,      // through staging, for a 16-bit `out` that TMA cannot address
  kDirect,      // by the general epilogue, which takes any operands
};

// Every eighth row of an unaligned matrix begins equally far from a 16-byte boundary. Such a class
// of rows is one matrix of the batch, and a row of the tensor map holds one row of each class.
struct Skew {
  int first, step;  // where in the map's row the first class begins, and each next one
  int mask;         // one less than the elements between boundaries; 0 for an aligned matrix

  __device__ __forceinline__ int start(int inner) const { return first + inner * step; }
  __device__ __forceinline__ int shift(int inner) const { return start(inner) & mask; }
};

struct Params {
  CUtensorMap maps[4];  // a, b, out and the second output
  Feed feeds[2];
  Schedule schedule;  // of whole clusters
  int cluster_rows, cluster_size;
  int tile_rows;            // of one block
  int consumers;            // warpgroups
  int ping_pong;            // two consumers take turns at whole tiles, and do not halve each
  int k_steps, last_steps;  // stages for each span of K, and for the last
  Divider spans;            // the outer batch index counts these fastest
  int chunk_steps;          // stages in a chunk, a power of two; 0 unless a span has several
  int stages, stage_bytes;
  static constexpr int ring_offset = 0;
  int prefetch;  // stages that L2 is asked for while the previous kernel still runs
  int staging_offset, staging_buffers, barrier_offset;
  Store store;
  int k;
  Skew a_skew, out_skew;
  Epilogue epilogue;
  // Unless this is none, a second output gets this function of `out`, in the same layout.
  Activation second;
  int64_t second_offset;  // bytes from `out`
};

}  // namespace pmpp::gemm::sm90_general
