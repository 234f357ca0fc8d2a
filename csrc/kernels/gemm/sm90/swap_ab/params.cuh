// What the fitted kernel knows at compile time, and what a plan tells it.
//
// It multiplies rows of a, the tokens, by columns of b, the weights. Weights take the tensor cores'
// side of 64, and tokens the side that comes in steps of 8, so a tile fits any number of them.
#pragma once

#include <cuda.h>

#include "../../../divider.cuh"
#include "../../common/activation.cuh"
#include "../../common/format.cuh"

namespace pmpp::gemm::sm90_swap_ab {

constexpr int kWarpgroup = 128, kPiece = 64;
constexpr int kSlabDepth = kSlabBytes / 2;
// The epilogue takes this many tokens at a time, through two buffers for each consumer. It has
// four if TMA writes the result, so that it can go on while some are still being read.
constexpr int kRoundTokens = 32, kRoundBytes = kRoundTokens * kSlabBytes;
constexpr int kBuffers = 2, kBuffersForTma = 4;
// Shared memory holds the barriers, those buffers, the stages, and then the table of groups.
constexpr int kBuffersOffset = 1024;

// A consumer warpgroup multiplies `kStack` pieces of up to 64 weights by up to `kMaxTokens` tokens.
// One that folds has a second accumulator, for the sum of the chunks of K.
template <typename Format_, int kStack_, int kMaxTokens_, bool kFolds_, bool kGrouped_>
struct Shape {
  using Format = Format_;
  static constexpr int kStack = kStack_, kMaxTokens = kMaxTokens_;
  static constexpr bool kFolds = kFolds_, kGrouped = kGrouped_;
  static constexpr int kPerPiece = kMaxTokens / 2, kAccumulators = kStack * kPerPiece;
  // Whether consumers need more than an even share of the register file.
  static constexpr bool kTakesRegisters = kAccumulators > 128;
  using Sums = float[kAccumulators];
};

// The operands whose lines run along N or M, and not along K. Such tokens come in whole pieces.
enum class Transposed { kNeither, kWeights, kBoth };

// A distance in a tensor map's first three coordinates.
struct Move {
  int fast, slow, chunk;
};

// The box that one producer warp copies into each stage.
struct Feed {
  int map;
  int offset, bytes;       // in the stage
  int is_tokens;           // else it follows the tile's column
  int first, shift;        // its first row is the tile's plus `first`, in units of 1 << shift
  Move per_row, per_slab;  // of the tensor map
  int inner, outer;        // 0 where it is broadcast along that batch dimension, else 1
  // Blocks that need the same box take turns at fetching it for all. The ranks of those that share
  // with block 0 are the bits of `sharers`, and they differ in the bits of `rank_bits`.
  int sharers, rank_bits, turn_step;
  int evicts_first;  // whether L2 should drop first what a tile that is alone has read
};

// Tiles go down a band of rows before they go across, so that those in flight together share
// operands in L2. Every other band runs backwards and starts on columns that L2 still holds.
struct Order {
  uint32_t count;  // of cluster tiles
  int across, last_band;
  Divider per_band, band_rows, last_band_rows;
  Divider per_matrix, inner_batch;
};

// Strides are in bytes.
struct Output {
  char* data;
  int64_t row, column, inner, outer;
  int wide;         // fp32
  int staged;       // written as whole vectors, through shared memory
  int swapped;      // those run along the tokens, which are then the columns of the call's b
  int by_tma;       // a plain result of a dense product, in whole pieces
  int64_t kept[2];  // from `data` to the two products of a gated one
};

struct Bias {
  const char* data;
  int64_t column, inner, outer;
  int wide;
};

// A kernel's start waits for each line of this that it reads, so what is needed first is together.
struct Params {
  // The tokens, the weights, and for a gated product the weights that are not activated.
  CUtensorMap maps[3];
  int consumers, producers;  // warpgroups, and warps
  int stages, stage_bytes, ring_offset;
  static constexpr int barrier_offset = 0;
  int readers;                    // warps in the cluster that read each stage
  int down_shift, cluster_shift;  // log2 of a cluster's blocks along the tokens, and in all
  int m, n;
  int tokens, columns;        // of a block's tile
  int last_row, last_column;  // at which a tile may start
  int slabs, depth;           // slabs of K in a stage, and in all
  int span;  // slabs for each tile; if fewer than `depth`, the outer batch index counts spans
  Order order;
  Feed feeds[kWarpgroup / 32];

  int ping_pong;   // two consumers take turns at tiles, and do not halve each
  int piece;       // weights in a piece
  int width;       // tokens that a dense product's tiles multiply
  int gated;       // the second piece of each stack comes from the third map
  int keeps_sums;  // and both products are written too
  int chunk;       // slabs that are summed from zero
  // How the tensor cores find their operands in a stage, which begins with the weights.
  Transposed transposed;
  int piece_bytes, consumer_bytes, weights_slab_bytes, tokens_offset, tokens_slab_bytes;
  int tokens_piece_bytes;  // if they are transposed
  int is_plain;            // staged, with neither an activation nor a gate
  int is_swiglu;           // staged and gated by SiLU, with no bias and no kept sums
  Activation activation;
  Output out;
  Bias bias;
  int groups, table_offset;
  Divider height;  // of a cluster's tile
  const char* offsets;
  int64_t offsets_stride;
  // The result, for a whole round of the epilogue, and for a tile's last if that is shorter.
  CUtensorMap out_maps[2];
};

}  // namespace pmpp::gemm::sm90_swap_ab
