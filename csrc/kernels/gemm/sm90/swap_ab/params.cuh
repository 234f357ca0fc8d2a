// sm90_swap_ab's compile-time shape, and the parameters that a plan gives it.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "../../../sm90/pipeline.cuh"
#include "../../../sm90/warp_roles.cuh"
#include "../../common/activation.cuh"
#include "../../common/format.cuh"
#include "../../common/tile_scheduler.cuh"

namespace pmpp::gemm::sm90_swap_ab {

using sm90::kWarpgroup;

// An atom is the weights that one wgmma takes: this many, or fewer where a plan says so.
constexpr int kAtomWeights = 64;
// The epilogue stores subtiles of one atom by this many tokens, through two buffers for each
// consumer. It has four if TMA stores the result, so that it can go on while some are still being
// read.
constexpr int kSubtileTokens = 32, kSubtileBytes = kSubtileTokens * kBlockKBytes;
constexpr int kBuffers = 2, kBuffersForTma = 4;
// Shared memory holds the barriers, those buffers, the stages, and then the table of groups.
constexpr int kBuffersOffset = 1024;

// Each has variants of its own, since its code would cost the dense ones registers and time.
enum class Kind {
  kDense,
  kGrouped,
  kExtended,  // with a stepwise activation or a residual
  kJoined,    // several plain products of the same tokens; see `JoinedParams`
};

// A consumer warpgroup multiplies `kAtoms` atoms by up to `kMaxTokens` tokens. For the in-CTA
// reduction it has a second set of accumulators, in which it adds up the chunks of K.
template <typename Format_, int kAtoms_, int kMaxTokens_, bool kReducesInCta_, Kind kKind>
struct Shape {
  using Format = Format_;
  static constexpr int kAtoms = kAtoms_, kMaxTokens = kMaxTokens_;
  static constexpr bool kReducesInCta = kReducesInCta_, kGrouped = kKind == Kind::kGrouped;
  static constexpr bool kIsDense = kKind == Kind::kDense, kExtended = kKind == Kind::kExtended;
  static constexpr bool kJoined = kKind == Kind::kJoined;
  static constexpr int kPerAtom = kMaxTokens / 2, kAccumulators = kAtoms * kPerAtom;
  // Whether consumers need more than an even share of the register file.
  static constexpr bool kUsesSetmaxnreg = kAccumulators > 128;
  using Accumulators = float[kAccumulators];
};

// The operands that are MN-major. Such tokens come in whole panels of 64.
enum class Transposed { kNeither, kWeights, kBoth };

// A distance in a tensor map's first three coordinates.
struct BoxStep {
  int x, y, z;
};

// The box that one producer warp loads into each stage.
struct TmaLoad {
  int map;
  int offset, bytes;             // in the stage
  int is_tokens;                 // else it follows the tile's column
  int first, shift;              // its first row is the tile's plus `first`, in units of 1 << shift
  BoxStep per_row, per_k_block;  // of the tensor map
  int inner, outer;              // 0 where it is broadcast along that batch dimension, else 1
  // CTAs that need the same box take turns to multicast it. `sharers` is the mask of those that
  // share with CTA 0, and their ranks differ only in the bits of `rank_bits`.
  int sharers, rank_bits, turn_step;
  int evicts_first;  // whether it is loaded with evict-first, where no other tile will read it
};

// Strides are in bytes.
struct Output {
  char* data;
  int64_t row, column, inner, outer;
  int is_fp32;
  int staged;       // stored as 16-byte vectors, through shared memory
  int swapped;      // those run along the tokens, which are then the columns of the call's b
  int by_tma;       // stored by TMA: a plain result of a dense product, in whole atoms
  int64_t kept[2];  // bytes from `data` to the two kept products of a gated call
};

struct Bias {
  const char* data;
  int64_t column, inner, outer;
  int is_fp32;
};

// It has the result's type, and rows of whole vectors.
struct Residual {
  const char* data;
  int64_t row, inner, outer;
};

// A kernel's start waits for each constant-cache line of this that it reads, so the fields that are
// needed first stand together.
struct Params {
  // The tokens, the weights, and for a gated product the weights that are not activated.
  CUtensorMap maps[3];
  int consumers, producers;  // warpgroups, and warps
  int stages, stage_bytes, pipeline_offset;
  int readers;                         // warps in the cluster that read each stage
  int cluster_m_shift, cluster_shift;  // log2 of a cluster's CTAs along the tokens, and in all
  int m, n;
  int tokens, columns;           // of a CTA's tile
  int last_row, last_column;     // at which a tile may start
  int stage_k_blocks, k_blocks;  // in a stage, and in all of K
  int slice_k_blocks;            // in a split-K slice; the outer batch index counts the slices
  uint32_t tile_count;           // of whole clusters
  RasterOrder order;
  TmaLoad loads[kWarpgroup / 32];

  int ping_pong;       // two consumers take whole tiles in turn, instead of half of each
  int atom_weights;    // weights in an atom
  int width;           // tokens that a dense product's tiles multiply
  int gated;           // each consumer's second atom comes from the third map
  int stores_aux;      // both products of a gated call are stored too
  int chunk_k_blocks;  // k_blocks in a chunk, which is accumulated from zero
  // How the tensor cores find their operands in a stage, which begins with the weights.
  Transposed transposed;
  int atom_bytes, consumer_bytes, weights_k_block_bytes, tokens_offset, tokens_k_block_bytes;
  int tokens_panel_bytes;  // if they are MN-major
  int is_plain;            // staged, with neither an activation nor a gate
  int is_swiglu;           // staged and gated by SiLU, with no bias and no kept products
  Activation activation;
  Output out;
  Bias bias;
  int groups, table_offset;
  Divider height;  // of a cluster's tile
  const char* offsets;
  int64_t offsets_stride;
  Residual residual;
  // The result, with a box for a whole subtile, and with one for a tile's last if that is shorter.
  CUtensorMap out_maps[2];

  __device__ __forceinline__ sm90::Pipeline pipeline(uint32_t shared) const {
    return {stages, stage_bytes, shared, shared + pipeline_offset};
  }
};

// A joined launch computes plain products of the same tokens, each with weights and a result of its
// own. Their tiles lie side by side along N, and a tile's inner batch index names its product.
struct JoinedParams : Params {
  static constexpr int kMaxProducts = 3;
  CUtensorMap weights[kMaxProducts];
  struct {
    int first, count, last;  // where its tiles begin, its N, and its own `last_column`
  } spans[kMaxProducts];
  Output outs[kMaxProducts];
  Bias biases[kMaxProducts];
};

// The kernel's argument.
template <typename Shape>
using ParamsOf = std::conditional_t<Shape::kJoined, JoinedParams, Params>;

__device__ __forceinline__ const JoinedParams& joined(const Params& params) {
  return static_cast<const JoinedParams&>(params);
}

}  // namespace pmpp::gemm::sm90_swap_ab
