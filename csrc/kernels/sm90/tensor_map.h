// TMA's tensor maps. A plan fixes all of a map but its address, which each call brings.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "../driver.h"

namespace pmpp::sm90 {

class TensorMapEncoder {
 public:
  static constexpr int kRank = 5;

  // `fields` are the element's bytes, five sizes (fastest first), the last four's strides in bytes,
  // and the box's first three sizes. No fields stand for an absent tensor. The swizzle is as wide
  // as a row of the box.
  explicit TensorMapEncoder(const std::vector<int64_t>& fields,
                            CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B)
      : promotion_(promotion) {
    if (fields.empty()) return;
    // TMA does not interpret 16-bit values. It rounds fp32 ones to TF32 as it loads them.
    type_ = fields[0] == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    std::copy_n(&fields[1], kRank, sizes_);
    std::copy_n(&fields[6], kRank - 1, strides_);
    std::copy_n(&fields[10], 3, box_);
    const int row_bytes = box_[0] * fields[0];
    swizzle_ = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
               : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
               : row_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                 : CU_TENSOR_MAP_SWIZZLE_NONE;
  }

  // The map starts on the 16-byte boundary at or before `address`.
  void encode(CUtensorMap& map, void* address) const {
    static const auto encode_tiled = PMPP_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
    constexpr cuuint32_t kElementStrides[kRank] = {1, 1, 1, 1, 1};
    if (sizes_[0] == 0) return;
    address = static_cast<char*>(address) - reinterpret_cast<uintptr_t>(address) % 16;
    check(encode_tiled(&map, type_, kRank, address, sizes_, strides_, box_, kElementStrides,
                       CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_, promotion_,
                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "encoding a tensor map");
  }

 private:
  CUtensorMapDataType type_{};
  CUtensorMapSwizzle swizzle_{};
  CUtensorMapL2promotion promotion_;
  cuuint64_t sizes_[kRank] = {}, strides_[kRank - 1] = {};
  cuuint32_t box_[kRank] = {1, 1, 1, 1, 1};
};

}  // namespace pmpp::sm90
