// The tiles that one CTA takes, of a dense product or of groups whose offsets are on the device.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "../../common/warp_scan.cuh"
#include "params.cuh"

namespace pmpp::gemm::sm90_swap_ab {

struct Tile {
  int row, column;
  int rows;             // that it stores; none if it only takes part in its cluster's multicasts
  int inner, outer;     // a group, or a joined product, is an inner batch index
  bool is_only_reader;  // no tile above or below it reads the same weights

  // Tokens that it multiplies, if it is a group's.
  __device__ __forceinline__ int width() const { return max((rows + 7) & ~7, 8); }

  // The same tile. The shuffles let the compiler keep it in uniform registers.
  __device__ __forceinline__ Tile uniform() const {
    const auto same = [](int value) { return __shfl_sync(~0u, value, 0); };
    return {same(row), same(column), same(rows), same(inner), same(outer), is_only_reader};
  }
};

// Where a group ends: in rows, and in rows of cluster tiles, both counted from the first group.
struct GroupEnd {
  int row, tile_row;
};

// The grid is persistent: each cluster takes every `stride()`-th tile.
template <typename Shape>
class ClusterScheduler {
  static constexpr bool kGrouped = Shape::kGrouped;
  // The rows of tiles in a raster group, where the product is grouped.
  static constexpr int kRasterRows = 8;

 public:
  __device__ __forceinline__ ClusterScheduler(const Params& params, char* shared)
      : params_(params), table_(reinterpret_cast<GroupEnd*>(shared + params.table_offset)) {}

  __device__ __forceinline__ uint32_t first() const { return blockIdx.x >> params_.cluster_shift; }
  __device__ __forceinline__ uint32_t stride() const { return gridDim.x >> params_.cluster_shift; }
  __device__ __forceinline__ int rank() const {
    return blockIdx.x & ((1 << params_.cluster_shift) - 1);
  }

  __device__ __forceinline__ uint32_t count() const {
    return kGrouped ? table_[params_.groups].tile_row * params_.order.tiles_n : params_.tile_count;
  }

  __device__ __forceinline__ int grouped_rows() const { return table_[params_.groups].row; }

  __device__ __forceinline__ Tile operator[](uint32_t work) const {
    if constexpr (kGrouped) return in_group(work);
    // `threadIdx.y` is 0. Adding it keeps this arithmetic off the uniform datapath, whose latency
    // is twice as long.
    work += threadIdx.y;
    const Coord at = params_.order[work];
    const int row = cta_row(at.row) * params_.tokens;
    // With a residual in place, the last tile is not moved back, and may be short.
    const int above = Shape::kExtended ? min(row, params_.last_row) : 0;
    const int rows = row < params_.m ? min(params_.tokens, params_.m - above) : 0;
    return shifted_inside(
        {min(row, params_.last_row), column(at.column), rows, at.inner, at.outer, true});
  }

  // One warp builds the table of the groups' ends. Each is clamped between the one before and M, so
  // no row is out of bounds. The whole CTA waits for this, so each lane takes several groups, which
  // saves scans.
  __device__ __forceinline__ void read_offsets() const {
    constexpr int kGroupsPerLane = 4;
    const int lane = threadIdx.x % 32, groups = params_.groups;
    GroupEnd last = table_[0] = {0, 0};
    ptx::pdl_wait();
#pragma unroll 1
    for (int first = kGroupsPerLane * lane; first < groups + kGroupsPerLane * lane;
         first += 32 * kGroupsPerLane) {
      int ends[kGroupsPerLane], tiles[kGroupsPerLane], highest = last.row, count = 0;
#pragma unroll
      for (int i = 0; i < kGroupsPerLane; ++i) {  // Past the last group, empty ones follow.
        const char* offset = params_.offsets + min(first + i, groups - 1) * params_.offsets_stride;
        ends[i] = min(*reinterpret_cast<const int*>(offset), params_.m);
        highest = max(highest, ends[i]);
      }
      highest = warp_scan(highest, [](int a, int b) { return max(a, b); });
      int start = __shfl_up_sync(~0u, highest, 1);
      if (lane == 0) start = last.row;
#pragma unroll
      for (int i = 0; i < kGroupsPerLane; ++i) {
        ends[i] = max(ends[i], start);
        count += params_.height.quotient(ends[i] - start + params_.height.divisor - 1);
        tiles[i] = count, start = ends[i];
      }
      const int through = last.tile_row + warp_scan(count, [](int a, int b) { return a + b; });
#pragma unroll
      for (int i = 0; i < kGroupsPerLane; ++i) {
        if (first + i < groups) table_[first + i + 1] = {ends[i], through - count + tiles[i]};
      }
      last = {__shfl_sync(~0u, highest, 31), __shfl_sync(~0u, through, 31)};
    }
  }

 private:
  // TMA takes over twice as long for a row outside its tensor as for one inside. So a tile at an
  // edge moves back over its neighbour, and both write the same bits where they overlap.
  __device__ __forceinline__ Tile shifted_inside(Tile tile) const {
    int n = params_.n, last_column = params_.last_column;
    if constexpr (Shape::kJoined) {
      const auto& spans = joined(params_).spans;
      tile.inner = (tile.column >= spans[1].first) + (tile.column >= spans[2].first);
      tile.column -= spans[tile.inner].first;
      n = spans[tile.inner].count, last_column = spans[tile.inner].last;
    }
    if (tile.column >= n) tile.rows = 0;
    tile.column = min(tile.column, last_column);
    return tile;
  }

  // This CTA's row of tiles and first column, from its cluster's position.
  __device__ __forceinline__ int cta_row(int tile_row) const {
    return tile_row << params_.cluster_m_shift |
           (blockIdx.x & ((1 << params_.cluster_m_shift) - 1));
  }
  __device__ __forceinline__ int column(int tile_column) const {
    return ((tile_column << params_.cluster_shift | rank()) >> params_.cluster_m_shift) *
           params_.columns;
  }

  __device__ __forceinline__ Tile in_group(uint32_t work) const {
    const uint32_t tiles_n = params_.order.tiles_n;
    int group = 0;
#pragma unroll 1
    for (int step = 1 << (31 - __clz(params_.groups)); step; step /= 2) {
      const int next = min(group + step, params_.groups);
      if (table_[next].tile_row * tiles_n <= work) group = next;
    }
    const GroupEnd start = table_[group], end = table_[group + 1];
    const uint32_t tiles_m = end.tile_row - start.tile_row;
    work -= start.tile_row * tiles_n;
    const uint32_t first_tile_row = work / (kRasterRows * tiles_n) * kRasterRows;
    const uint32_t raster_rows = min(tiles_m - first_tile_row, kRasterRows);
    work -= first_tile_row * tiles_n;
    // A group's CTAs share its rows evenly, in multiples of 8.
    const uint32_t eights = 8 * tiles_m << params_.cluster_m_shift;
    const int share = (end.row - start.row + eights - 1) / eights * 8;
    const int row = start.row + cta_row(first_tile_row + work % raster_rows) * share;
    return shifted_inside(
        {row, column(work / raster_rows), min(share, end.row - row), group, 0, tiles_m == 1});
  }

  const Params& params_;
  GroupEnd* const table_;
};

// A tile's split-K slice, in k_blocks.
struct KSlice {
  int first, count;

  __device__ __forceinline__ KSlice(const Params& params, const Tile& tile)
      : first(params.slice_k_blocks < params.k_blocks ? tile.outer * params.slice_k_blocks : 0),
        count(min(params.slice_k_blocks, params.k_blocks - first)) {}
};

}  // namespace pmpp::gemm::sm90_swap_ab
