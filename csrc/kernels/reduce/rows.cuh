// The rows of a reduction: where each starts, and how its elements are stored.
#pragma once

#include "../driver.h"
#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "../step.h"

namespace pmpp::reduce {

constexpr unsigned kFullMask = 0xffffffff;
constexpr int kMaxThreads = 1024;

// A row's offsets, in elements. `split` is its index among the interleaved splits of a long row.
struct Offsets {
  int64_t x, out, centre, split;
};

// Maps a row's index to its offsets, over the axes that are not reduced, fastest first.
struct Rows {
  static constexpr int kMaxRank = 7;

  int64_t count = 1, sizes[kMaxRank] = {};
  Offsets strides[kMaxRank] = {};
  int rank;

  explicit Rows(const Settings& settings) {
    const auto given = settings.integers("sizes"), x = settings.integers("x_strides"),
               out = settings.integers("out_strides"), centre = settings.integers("centre_strides"),
               split = settings.integers("split_strides");
    rank = given.size();
    for (int axis = 0; axis < rank; ++axis) {
      count *= sizes[axis] = given[axis];
      strides[axis] = {x[axis], out[axis], centre[axis], split[axis]};
    }
  }

  __device__ __forceinline__ Offsets operator[](uint64_t row) const {
    Offsets offsets{};
#pragma unroll 1
    for (int axis = 0; axis < rank; ++axis) {
      const uint64_t rest = axis + 1 < rank ? row / sizes[axis] : 0;
      const int64_t digit = row - rest * sizes[axis];
      offsets.x += digit * strides[axis].x;
      offsets.out += digit * strides[axis].out;
      offsets.centre += digit * strides[axis].centre;
      offsets.split += digit * strides[axis].split;
      row = rest;
    }
    return offsets;
  }
};

// The result, which is fp32, fp16 or bf16 whatever the input is.
struct Output {
  enum class Dtype { kFloat32, kFloat16, kBFloat16 };

  void* data = nullptr;
  Dtype dtype;

  explicit Output(const Settings& settings) {
    const std::string& name = settings.word("out_dtype");
    dtype = name == "float32"   ? Dtype::kFloat32
            : name == "float16" ? Dtype::kFloat16
                                : Dtype::kBFloat16;
  }

  __device__ __forceinline__ void store(int64_t at, float value) const {
    if (dtype == Dtype::kFloat32) {
      static_cast<float*>(data)[at] = value;
    } else if (dtype == Dtype::kFloat16) {
      static_cast<__half*>(data)[at] = convert<__half>(value);
    } else {
      static_cast<__nv_bfloat16*>(data)[at] = convert<__nv_bfloat16>(value);
    }
  }
};

}  // namespace pmpp::reduce
