// The order in which blocks take the tiles of a batch of products.
#pragma once

#include "../../divider.cuh"
#include "../../step.h"

namespace pmpp::gemm {

// A position in a batch of matrices that has two batch dimensions.
struct Place {
  int row, column, inner, outer;
};

// Tiles go down a band of rows before they go across, so that those in flight together share
// operands in L2. Every other band runs backwards and starts on columns that L2 still holds.
// Where the inner batch index counts classes of one matrix's rows, it runs fastest.
struct Schedule {
  uint32_t count;
  int height, width, across, last_band;
  Divider classes, per_matrix, inner_batch, per_band, band_rows, last_band_rows;

  explicit Schedule(const Settings& settings)
      : height(settings.integers("tile")[0]), width(settings.integers("tile")[1]) {
    const auto batch = settings.integers("batch");
    const int64_t down = (settings.integer("m") + height - 1) / height;
    const int64_t band = settings.integer("band");
    across = (settings.integer("n") + settings.integer("margin") + width - 1) / width;
    count = down * across * batch[0] * batch[1];
    last_band = (down - 1) / band;
    per_matrix = Divider(down * across);
    classes = Divider(settings.integer("classes"));
    inner_batch = Divider(batch[0] / classes.divisor);
    per_band = Divider(band * across);
    band_rows = Divider(band);
    last_band_rows = Divider(down - last_band * band);
  }

  // The corner of tile `index`.
  __device__ __forceinline__ Place operator[](uint32_t index) const {
    int inner = classes.take(index);
    uint32_t band = per_matrix.take(index);
    inner += inner_batch.take(index);
    uint32_t column = per_band.take(band);
    const uint32_t row = (band == last_band ? last_band_rows : band_rows).take(column);
    if (band % 2) column = across - 1 - column;
    return {int(band * band_rows.divisor + row) * height, int(column) * width, inner, int(index)};
  }
};

}  // namespace pmpp::gemm
