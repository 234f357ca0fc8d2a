// Maps the linear index of a row, or of a plane of tiles, to its offset in each operand.
#pragma once

#include "../divider.cuh"
#include "../step.h"
#include "fragment.cuh"

namespace pmpp::vadd {

using Offsets = Vector<int, 4>;  // One for each operand, padded to a power of two.

// The operands' strides along one axis. The setting `name` holds three numbers for each axis.
inline Offsets strides_of(const Settings& settings, const std::string& name, size_t axis = 0) {
  const auto strides = settings.integers(name);
  Offsets result{};
  for (int arg = 0; arg < kNumArgs; ++arg) result[arg] = strides.at(axis * kNumArgs + arg);
  return result;
}

class OffsetCalculator {
 public:
  // Reads `outer_sizes` and `outer_strides`, fastest axis first.
  explicit OffsetCalculator(const Settings& settings) {
    const auto sizes = settings.integers("outer_sizes");
    if (sizes.empty()) return;
    inner_count_ = sizes.size() - 1;
    slowest_ = strides_of(settings, "outer_strides", inner_count_);
    for (int axis = 0; axis < inner_count_; ++axis) {
      const Offsets strides = strides_of(settings, "outer_strides", axis);
      inner_[axis] = {Divider(sizes[axis]), {strides[kOut], strides[kA], strides[kB]}};
    }
  }

  // Adds the offsets of `indices` to `offsets`, and overwrites `indices`. Several are done in one
  // loop, so that each axis is read from constant memory once.
  template <int kCount>
  __device__ __forceinline__ void advance(Offsets (&offsets)[kCount],
                                          uint32_t (&indices)[kCount]) const {
#pragma unroll 1
    for (int axis = 0; axis < inner_count_; ++axis) {
      const auto inner = inner_[axis];
#pragma unroll
      for (int i = 0; i < kCount; ++i) move(offsets[i], inner.size.take(indices[i]), inner.strides);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) move(offsets[i], indices[i], slowest_.values);
  }

 private:
  static __device__ __forceinline__ void move(Offsets& offsets, int steps, const int* strides) {
#pragma unroll
    for (int arg = 0; arg < kNumArgs; ++arg) offsets[arg] += steps * strides[arg];
  }

  // A launch has at most 2^30 elements, so 30 axes; the row and the slowest are not among these.
  static constexpr int kMaxInner = 28;

  Offsets slowest_{};
  int inner_count_ = 0;
  struct {
    Divider size;
    int strides[kNumArgs];
  } inner_[kMaxInner] = {};
};

}  // namespace pmpp::vadd
