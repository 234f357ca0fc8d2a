// Tensor maps, from a plan's settings and a call's address.
#pragma once

#include <algorithm>

#include "../../driver.h"
#include "../../step.h"

namespace pmpp::gemm {

// All of a rank-5 tensor map but its address.
class TensorLayout {
 public:
  // The setting lists the element's bytes, five sizes, four strides in bytes, and the box.
  TensorLayout(const Settings& settings, const std::string& name,
               CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B)
      : promotion_(promotion) {
    const auto fields = settings.integers(name);
    if (fields.empty()) return;
    // Copies do not look at 16-bit values; fp32 ones are rounded to TF32 on their way in.
    type_ = fields[0] == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    std::copy_n(&fields[1], 5, sizes_);
    std::copy_n(&fields[6], 4, strides_);
    std::copy_n(&fields[10], 3, box_);
    const int row_bytes = box_[0] * fields[0];
    swizzle_ = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
               : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
               : row_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                 : CU_TENSOR_MAP_SWIZZLE_NONE;
  }

  // A map starts on the 16-byte boundary at or before `address`.
  void encode(CUtensorMap& map, void* address) const {
    static const auto encode_tiled = PMPP_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
    constexpr cuuint32_t kEveryElement[] = {1, 1, 1, 1, 1};
    if (sizes_[0] == 0) return;
    address = static_cast<char*>(address) - reinterpret_cast<uintptr_t>(address) % 16;
    check(encode_tiled(&map, type_, 5, address, sizes_, strides_, box_, kEveryElement,
                       CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_, promotion_,
                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "encoding a tensor map");
  }

 private:
  CUtensorMapDataType type_{};
  CUtensorMapSwizzle swizzle_{};
  CUtensorMapL2promotion promotion_;
  cuuint64_t sizes_[5] = {}, strides_[4] = {};
  cuuint32_t box_[5] = {1, 1, 1, 1, 1};
};

}  // namespace pmpp::gemm
