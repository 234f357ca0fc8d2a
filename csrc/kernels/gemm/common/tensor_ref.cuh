// A pointer and strides, and the coordinates that index them.
#pragma once

#include "../../step.h"

namespace pmpp::gemm {

// A position in a batch of matrices that has two batch dimensions.
struct Coord {
  int row, column, inner, outer;
};

// A batch of matrices with any strides, in bytes.
struct TensorRef {
  char* data = nullptr;
  int64_t row, column, inner, outer;
  bool present;
  bool is_fp32;  // fp32, not the operands' 16-bit type
  bool paired;   // an even column and the next can be loaded or stored as one aligned word

  TensorRef() = default;
  TensorRef(const Settings& settings, const std::string& name) {
    const auto fields = settings.integers(name);
    row = fields.at(0), column = fields.at(1), inner = fields.at(2), outer = fields.at(3);
    present = fields.at(4), is_fp32 = fields.at(4) == 4, paired = fields.at(5);
  }

  void bind(void* address) { data = present ? static_cast<char*>(address) : nullptr; }

  __device__ __forceinline__ char* at(const Coord& coord) const {
    return data + coord.row * row + coord.column * column + coord.inner * inner +
           coord.outer * outer;
  }
};

}  // namespace pmpp::gemm
