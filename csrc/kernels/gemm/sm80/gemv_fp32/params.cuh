// gemv_fp32's compile-time shape, and the parameters that a plan gives it.
//
// One mma.sync takes 16 lines of a and 8 of b, where a line is one k_block of a row or of a column.
// A tile of 16 rows takes one k_block at a time. A tile of 8 rows, which spreads a product over
// more CTAs, takes two: the first in the upper lines of a and the even lines of b.
#pragma once

#include "../../common/direct_epilogue.cuh"
#include "../../common/tile_scheduler.cuh"

namespace pmpp::gemm::gemv_fp32 {

using Format = BFloat16x3;
constexpr int kLines = 16;
// Bytes of a line of a, of a line of b, and of that line's components. The padding keeps reads free
// of bank conflicts.
constexpr int kRowBytes = 4 * kBlockK + 32, kColumnBytes = 4 * kBlockK + 16;
constexpr int kSplitLineBytes = Format::kComponents * kBlockKBytes + 16;
// One k_block's three bf16x3 products, for one element of the tile.
using Products = float4;

// Lanes copy runs of `kRun` neighbouring values of a, which lie along K unless `kTransposed`.
// `kSwapped` says that this is the transposed product, whose b is the call's a.
template <int kTileM_, int kRun_, bool kTransposed_, bool kSwapped_>
struct Shape {
  static constexpr int kTileM = kTileM_, kKBlocks = kLines / kTileM, kRun = kRun_;
  static constexpr bool kTransposed = kTransposed_, kSwapped = kSwapped_;

  // Where a value of a lies in a stage. Transposed, each eight lines hold their even elements and
  // then their odd ones, which again avoids bank conflicts.
  static __device__ __forceinline__ int offset(int line, int k) {
    if (!kTransposed) return line * kRowBytes + 4 * k;
    constexpr int kOdd = 16 * kBlockK + 64, kLower = 32 * kBlockK + 96;
    return line / 8 * kLower + k % 2 * kOdd + k / 2 * 32 + line % 8 * 4;
  }
};

// How a warp loads b. One cp.async takes 32 elements of a column or, where neighbouring columns are
// closer in memory, fewer elements of all the tile's columns.
struct LoadPattern {
  int column_shift = 0;  // log2 of the columns in a copy
  // From one cp.async to the next: bytes of b, bytes of a stage, and elements of K.
  int64_t from;
  int to, k_step = 0;

  LoadPattern(const TensorRef& b, int tile_n, int k_blocks)
      : from(b.row), to(k_blocks * kColumnBytes) {
    if (tile_n == 1 || b.row == 0 || b.row >= b.column) return;
    while ((1 << column_shift) < tile_n) ++column_shift;
    k_step = 32 >> column_shift, from = k_step * b.column, to = 4 * k_step;
  }
};

struct Params {
  TensorRef a, b;  // with K along their columns
  SplitK split_k;
  int tile_n;          // of a tile
  int workers;         // warps
  int chunk_k_blocks;  // a power of two
  // Shared memory holds each worker's two stages and its components of b, and then the products of
  // two rounds.
  int stage_bytes, worker_bytes, round_bytes;
  LoadPattern b_pattern;
  Divider tiles_n, tiles_m, inner;
  DirectEpilogue epilogue;
};

// A CTA's tile and split-K slice.
struct Work {
  Coord tile;
  int columns, outer, first_k, length, k_blocks;

  __device__ __forceinline__ Work(const Params& params, int tile_m) {
    uint32_t index = blockIdx.x;
    tile.column = params.tiles_n.take(index) * params.tile_n;
    tile.row = params.tiles_m.take(index) * tile_m;
    tile.inner = params.inner.take(index), tile.outer = index;
    const SplitK::Slice slice = params.split_k[index];
    first_k = slice.first, length = slice.length, outer = slice.outer;
    columns = min(params.epilogue.n - tile.column, params.tile_n);
    k_blocks = (length + kBlockK - 1u) / kBlockK;
  }
};

// Addresses are kept as 32-bit shared-memory ones, since nvcc would recompute a generic one at
// every use.
template <typename T>
__device__ __forceinline__ T& at(uint32_t shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(shared));
}

}  // namespace pmpp::gemm::gemv_fp32
