// What the sliver kernel knows at compile time, and what a plan tells it.
//
// It multiplies fp32 by a few columns, or by as few rows as its transpose, and reads both operands
// in place. One mma.sync has 16 lines of a and 8 of b, where a line is one slab of a row or of a
// column. A tile of 16 rows takes one slab at a time. One of 8 rows, which spreads a product over
// more blocks, takes two: the first in the upper lines of a and the even lines of b.
#pragma once

#include "../../common/epilogue.cuh"

namespace pmpp::gemm::gemv_fp32 {

using Format = BFloat16x3;
constexpr int kDepth = kSlabBytes / 2, kLines = 16;
// A line of a, a line of b, and that line's planes. The padding keeps reads free of bank conflicts.
constexpr int kRowBytes = 4 * kDepth + 32, kColumnBytes = 4 * kDepth + 16;
constexpr int kPlanesBytes = Format::kPlanes * kSlabBytes + 16;
// One sum's three parts of one slab.
using Parts = float4;

// Lanes copy runs of `kRun` neighbouring values of a, which lie along K unless `kTransposed`.
// `kSwapped` says that this is the transposed product, whose b is the call's a.
template <int kHeight_, int kRun_, bool kTransposed_, bool kSwapped_>
struct Shape {
  static constexpr int kHeight = kHeight_, kSlabs = kLines / kHeight, kRun = kRun_;
  static constexpr bool kTransposed = kTransposed_, kSwapped = kSwapped_;

  // Where a value of a lies in a stage. Transposed, each eight lines have their even terms and then
  // their odd ones, which again avoids bank conflicts.
  static __device__ __forceinline__ int offset(int line, int term) {
    if (!kTransposed) return line * kRowBytes + 4 * term;
    constexpr int kOdd = 16 * kDepth + 64, kLower = 32 * kDepth + 96;
    return line / 8 * kLower + term % 2 * kOdd + term / 2 * 32 + line % 8 * 4;
  }
};

// How lanes copy b. One copy takes 32 terms of a column or, where columns are the closer
// neighbours, fewer terms of all the tile's columns.
struct Sweep {
  int abreast = 0;  // log2 of the columns in a copy
  // From one copy to the next: bytes of b and of a stage, and terms.
  int64_t from;
  int to, terms = 0;

  Sweep(const Strided& b, int width, int slabs) : from(b.row), to(slabs * kColumnBytes) {
    if (width == 1 || b.row == 0 || b.row >= b.column) return;
    while ((1 << abreast) < width) ++abreast;
    terms = 32 >> abreast, from = terms * b.column, to = 4 * terms;
  }
};

struct Params {
  Strided a, b;  // with K along their columns
  int k, span;
  int width;        // of a tile
  int workers;      // warps
  int chunk_slabs;  // a power of two
  // Shared memory has each worker's two stages and its planes, and then the parts of two rounds.
  int stage_bytes, worker_bytes, round_bytes;
  Sweep sweep;
  Divider across, down, inner, spans;  // the outer batch index counts spans fastest
  Epilogue epilogue;
};

// A block's tile, and the part of K that it sums.
struct Item {
  Place tile;
  int columns, outer, first_term, terms, slabs;

  __device__ __forceinline__ Item(const Params& params, int height) {
    uint32_t index = blockIdx.x;
    tile.column = params.across.take(index) * params.width;
    tile.row = params.down.take(index) * height;
    tile.inner = params.inner.take(index), tile.outer = index;
    first_term = params.spans.take(index) * params.span, outer = index;
    columns = min(params.epilogue.n - tile.column, params.width);
    terms = min(params.k - first_term, params.span), slabs = (terms + kDepth - 1u) / kDepth;
  }
};

// Addresses are kept in the shared window, since nvcc would work a generic one out at every use.
template <typename T>
__device__ __forceinline__ T& at(uint32_t shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(shared));
}

}  // namespace pmpp::gemm::gemv_fp32
