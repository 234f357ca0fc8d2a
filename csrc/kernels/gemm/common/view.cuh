#pragma once

#include "tile_scheduler.cuh"

namespace pmpp::gemm {

// A batch of matrices with any strides, in bytes.
struct Strided {
  char* data = nullptr;
  int64_t row, column, inner, outer;
  bool present;
  bool wide;    // fp32, not the operands' 16-bit type
  bool paired;  // an even column and the next can be moved as one

  Strided() = default;
  Strided(const Settings& settings, const std::string& name) {
    const auto fields = settings.integers(name);
    row = fields.at(0), column = fields.at(1), inner = fields.at(2), outer = fields.at(3);
    present = fields.at(4), wide = fields.at(4) == 4, paired = fields.at(5);
  }

  void bind(void* address) { data = present ? static_cast<char*>(address) : nullptr; }

  __device__ __forceinline__ char* at(const Place& place) const {
    return data + place.row * row + place.column * column + place.inner * inner +
           place.outer * outer;
  }
};

}  // namespace pmpp::gemm
