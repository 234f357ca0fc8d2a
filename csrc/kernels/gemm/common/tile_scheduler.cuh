// The order in which CTAs take the tiles of a batch of products, and the slices of a split K.
#pragma once

#include <algorithm>

#include "../../divider.cuh"
#include "../../step.h"
#include "tensor_ref.cuh"

namespace pmpp::gemm {

// Numbers the tiles so that those in flight together share their operands in L2. The order runs
// down the few rows of a raster group before it moves to the next column. Every other group runs
// from right to left, and so starts on the columns that L2 still holds.
struct RasterOrder {
  int tiles_n, last_group;
  Divider per_group, group_rows, last_group_rows, per_matrix, inner_batch;

  RasterOrder() = default;
  RasterOrder(int64_t tiles_m, int64_t tiles_n, int64_t rows_per_group, int64_t inner)
      : tiles_n(tiles_n), per_matrix(tiles_m * tiles_n), inner_batch(inner) {
    const int64_t rows = std::min(rows_per_group, tiles_m);
    last_group = (tiles_m - 1) / rows;
    per_group = Divider(rows * tiles_n);
    group_rows = Divider(rows);
    last_group_rows = Divider(tiles_m - last_group * rows);
  }

  // The row and the column count tiles.
  __device__ __forceinline__ Coord operator[](uint32_t index) const {
    uint32_t group = per_matrix.take(index);
    const int inner = inner_batch.take(index);
    uint32_t column = per_group.take(group);
    const uint32_t row = (group == last_group ? last_group_rows : group_rows).take(column);
    if (group % 2) column = tiles_n - 1 - column;
    return {int(group * group_rows.divisor + row), int(column), inner, int(index)};
  }
};

// Tiles of one size, in raster order.
struct TileScheduler {
  uint32_t count;
  int tile_m, tile_n;
  // More than 1 where the inner batch index counts the row classes of one unaligned matrix; see
  // `Skew` in sm90/general/params.cuh. It then runs fastest, since the classes share cache lines.
  Divider classes;
  RasterOrder order;

  explicit TileScheduler(const Settings& settings)
      : tile_m(settings.integers("tile")[0]),
        tile_n(settings.integers("tile")[1]),
        classes(settings.integer("classes")) {
    const auto batch = settings.integers("batch");
    const int64_t columns = settings.integer("n") + settings.integer("margin");
    const int64_t tiles_m = (settings.integer("m") + tile_m - 1) / tile_m;
    const int64_t tiles_n = (columns + tile_n - 1) / tile_n;
    count = tiles_m * tiles_n * batch[0] * batch[1];
    order =
        RasterOrder(tiles_m, tiles_n, settings.integer("raster_group"), batch[0] / classes.divisor);
  }

  // The first element of tile `index`.
  __device__ __forceinline__ Coord operator[](uint32_t index) const {
    const int row_class = classes.take(index);
    const Coord tile = order[index];
    return {tile.row * tile_m, tile.column * tile_n, row_class + tile.inner, tile.outer};
  }
};

// Split-K. Each slice of K gives a matrix of partial results, and the result's outer batch index
// counts the slices fastest. A product that is not split has one slice.
struct SplitK {
  struct Slice {
    int first, length;  // along K
    int outer;          // the operands' outer batch index
  };

  int k, slice_k;
  Divider slices;

  explicit SplitK(const Settings& settings)
      : k(settings.integer("k")),
        slice_k(settings.integer("slice_k")),
        slices(settings.integer("slices")) {}

  __device__ __forceinline__ Slice operator[](uint32_t outer) const {
    const int first = slices.take(outer) * slice_k;
    return {first, min(k - first, slice_k), int(outer)};
  }
};

}  // namespace pmpp::gemm
