// A block's walk over its tiles, of a dense product or of groups whose sizes only the card knows.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "params.cuh"

namespace pmpp::gemm::sm90_swap_ab {

struct Tile {
  int row, column;
  int rows;          // that it writes; none if it only keeps its cluster company
  int inner, outer;  // a group is an inner batch index
  bool is_alone;     // no tile above or below it reads the same weights

  // Tokens that it multiplies, if it is a group's.
  __device__ __forceinline__ int width() const { return max((rows + 7) & ~7, 8); }

  // The same tile, which the compiler then knows to be the same across the warp.
  __device__ __forceinline__ Tile uniform() const {
    const auto same = [](int value) { return __shfl_sync(~0u, value, 0); };
    return {same(row), same(column), same(rows), same(inner), same(outer), is_alone};
  }
};

// Where a group's rows end, and its rows of cluster tiles, counted from the first group's start.
struct GroupEnd {
  int row, tile_row;
};

// The grid is persistent: each cluster takes every `stride()`-th item.
template <bool kGrouped>
class Walk {
  // Rows of tiles that go across a group together.
  static constexpr int kBand = 8;

 public:
  __device__ __forceinline__ Walk(const Params& params, char* shared)
      : params_(params), table_(reinterpret_cast<GroupEnd*>(shared + params.table_offset)) {}

  __device__ __forceinline__ uint32_t first() const { return blockIdx.x >> params_.cluster_shift; }
  __device__ __forceinline__ uint32_t stride() const { return gridDim.x >> params_.cluster_shift; }
  __device__ __forceinline__ int rank() const {
    return blockIdx.x & ((1 << params_.cluster_shift) - 1);
  }

  __device__ __forceinline__ uint32_t count() const {
    return kGrouped ? table_[params_.groups].tile_row * params_.order.across : params_.order.count;
  }

  __device__ __forceinline__ int grouped_rows() const { return table_[params_.groups].row; }

  __device__ __forceinline__ Tile operator[](uint32_t item) const {
    if constexpr (kGrouped) return in_group(item);
    // `threadIdx.y` is 0. It keeps this off the uniform datapath, whose results take twice as long.
    item += threadIdx.y;
    const Order& order = params_.order;
    uint32_t band = order.per_matrix.take(item);
    const int inner = order.inner_batch.take(item);
    uint32_t across = order.per_band.take(band);
    const uint32_t in_band =
        (band == order.last_band ? order.last_band_rows : order.band_rows).take(across);
    if (band % 2) across = order.across - 1 - across;
    const int row = block_row(band * order.band_rows.divisor + in_band) * params_.tokens;
    const int rows = row < params_.m ? min(params_.tokens, params_.m) : 0;
    return placed({min(row, params_.last_row), column(across), rows, inner, int(item), true});
  }

  // By one warp. An end is clamped to the one before it and to M, so no row is out of bounds.
  // The whole block waits for this, so a lane takes several groups, and few scans are needed.
  __device__ __forceinline__ void read_offsets() const {
    constexpr int kEach = 4;
    const int lane = threadIdx.x % 32, groups = params_.groups;
    GroupEnd last = table_[0] = {0, 0};
    ptx::pdl_wait();
#pragma unroll 1
    for (int first = kEach * lane; first < groups + kEach * lane; first += 32 * kEach) {
      int ends[kEach], tiles[kEach], highest = last.row, count = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {  // Past the last group, empty ones follow.
        const char* offset = params_.offsets + min(first + i, groups - 1) * params_.offsets_stride;
        ends[i] = min(*reinterpret_cast<const int*>(offset), params_.m);
        highest = max(highest, ends[i]);
      }
      highest = scan(highest, [](int a, int b) { return max(a, b); });
      int start = __shfl_up_sync(~0u, highest, 1);
      if (lane == 0) start = last.row;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        ends[i] = max(ends[i], start);
        count += params_.height.quotient(ends[i] - start + params_.height.divisor - 1);
        tiles[i] = count, start = ends[i];
      }
      const int through = last.tile_row + scan(count, [](int a, int b) { return a + b; });
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (first + i < groups) table_[first + i + 1] = {ends[i], through - count + tiles[i]};
      }
      last = {__shfl_sync(~0u, highest, 31), __shfl_sync(~0u, through, 31)};
    }
  }

 private:
  // TMA takes over twice as long for a row outside its tensor as for one inside. So a tile at an
  // edge moves back over its neighbour, and both write the same bits where they overlap.
  __device__ __forceinline__ Tile placed(Tile tile) const {
    if (tile.column >= params_.n) tile.rows = 0;
    tile.column = min(tile.column, params_.last_column);
    return tile;
  }

  // This block's place, from its cluster's.
  __device__ __forceinline__ int block_row(int tile_row) const {
    return tile_row << params_.down_shift | (blockIdx.x & ((1 << params_.down_shift) - 1));
  }
  __device__ __forceinline__ int column(int across) const {
    return ((across << params_.cluster_shift | rank()) >> params_.down_shift) * params_.columns;
  }

  template <typename Combine>
  static __device__ __forceinline__ int scan(int value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(~0u, value, distance);
      if (threadIdx.x % 32 >= distance) value = combine(value, other);
    }
    return value;
  }

  __device__ __forceinline__ Tile in_group(uint32_t item) const {
    const uint32_t tiles_across = params_.order.across;
    int group = 0;
#pragma unroll 1
    for (int step = 1 << (31 - __clz(params_.groups)); step; step /= 2) {
      const int next = min(group + step, params_.groups);
      if (table_[next].tile_row * tiles_across <= item) group = next;
    }
    const GroupEnd start = table_[group], end = table_[group + 1];
    const uint32_t tiles_down = end.tile_row - start.tile_row;
    item -= start.tile_row * tiles_across;
    const uint32_t band = item / (kBand * tiles_across) * kBand;
    const uint32_t band_rows = min(tiles_down - band, kBand);
    item -= band * tiles_across;
    // A group's blocks share its rows evenly.
    const uint32_t eights = 8 * tiles_down << params_.down_shift;
    const int share = (end.row - start.row + eights - 1) / eights * 8;
    const int row = start.row + block_row(band + item % band_rows) * share;
    return placed(
        {row, column(item / band_rows), min(share, end.row - row), group, 0, tiles_down == 1});
  }

  const Params& params_;
  GroupEnd* const table_;
};

// The slabs of K that a tile sums.
struct Span {
  int first, count;

  __device__ __forceinline__ Span(const Params& params, const Tile& tile)
      : first(params.span < params.depth ? tile.outer * params.span : 0),
        count(min(params.span, params.depth - first)) {}
};

}  // namespace pmpp::gemm::sm90_swap_ab
