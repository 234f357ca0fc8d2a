// The rows of a reduction: where each starts, and how its results are stored.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "../divider.cuh"
#include "../driver.h"
#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "../ptx/predicated.cuh"
#include "../step.h"

namespace pmpp::reduce {

constexpr unsigned kFullMask = 0xffffffff;
constexpr float kInfinity = __builtin_huge_valf();

// A row's offsets in elements, or their strides. `Strided` in ops/reduce/stage.py explains each.
struct Offsets {
  int64_t x, out, centre, pivot, split, number;

  Offsets() = default;
  explicit Offsets(const int64_t* each)
      : x(each[0]),
        out(each[1]),
        centre(each[2]),
        pivot(each[3]),
        split(each[4]),
        number(each[5]) {}
};

// Maps a row's index to its offsets, over the axes that are not reduced, fastest first.
struct Rows {
  static constexpr int kMaxRank = 9;

  int64_t count = 1, sizes[kMaxRank] = {};
  Offsets strides[kMaxRank] = {};
  Divider dividers[kMaxRank];
  int rank;

  explicit Rows(const Settings& settings) {
    const auto given = settings.integers("row_sizes"), steps = settings.integers("row_strides");
    rank = given.size();
    for (int axis = 0; axis < rank; ++axis) {
      count *= sizes[axis] = given[axis];
      strides[axis] = Offsets(&steps[6 * axis]);
      dividers[axis] = Divider(std::min(sizes[axis], int64_t{1} << 31));
    }
  }

  __device__ __forceinline__ Offsets operator[](uint64_t row) const {
    Offsets offsets{};
#pragma unroll 1
    for (int axis = 0; axis < rank; ++axis) {
      const uint64_t rest = row >> 31 ? row / sizes[axis] : dividers[axis].quotient(row);
      const int64_t digit = row - rest * sizes[axis];
      offsets.x += digit * strides[axis].x;
      offsets.out += digit * strides[axis].out;
      offsets.centre += digit * strides[axis].centre;
      offsets.pivot += digit * strides[axis].pivot;
      offsets.split += digit * strides[axis].split;
      offsets.number += digit * strides[axis].number;
      row = rest;
    }
    return offsets;
  }
};

template <typename Choice>
Choice choose(const Settings& settings, const char* name, std::initializer_list<const char*> all) {
  const auto found = std::find(all.begin(), all.end(), settings.word(name));
  if (found == all.end()) throw std::logic_error(std::string("pmpp: a plan has a bad ") + name);
  return static_cast<Choice>(found - all.begin());
}

// The result, which is fp32, fp16 or bf16 whatever the input is.
struct Output {
  enum class Dtype { kFloat32, kFloat16, kBFloat16 };

  void* data = nullptr;
  Dtype dtype;

  explicit Output(const Settings& settings)
      : dtype(choose<Dtype>(settings, "out_dtype", {"float32", "float16", "bfloat16"})) {}

  // Calls `visit` with the data as its own type, which must be fp32 or one of `Narrow`.
  template <typename... Narrow, typename Visit>
  __device__ __forceinline__ void as(Visit visit) const {
    if (dtype == Dtype::kFloat32) return visit(static_cast<float*>(data));
    if constexpr ((std::is_same_v<Narrow, __half> || ...)) {
      if (dtype == Dtype::kFloat16) return visit(static_cast<__half*>(data));
    }
    if constexpr ((std::is_same_v<Narrow, __nv_bfloat16> || ...)) {
      visit(static_cast<__nv_bfloat16*>(data));
    }
  }
};

// Stores `values[i]` at `to[i * step]`, for i from `first` to below `end`.
template <typename Out, int kCount>
__device__ __forceinline__ void store(Out* to, int64_t step, const float (&values)[kCount],
                                      int first, int end) {
  using Results = Vector<Out, kCount>;
  uintptr_t at = reinterpret_cast<uintptr_t>(to);
  if (kCount > 1 && kCount <= 8 && step == 1 && first <= 0 && end >= kCount &&
      at % alignof(Results) == 0) {
    Results results;
#pragma unroll
    for (int i = 0; i < kCount; ++i) results[i] = convert<Out>(values[i]);
    *reinterpret_cast<Results*>(to) = results;
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i, at += step * sizeof(Out)) {
    ptx::store_if_less<sizeof(Out)>(i, i >= first ? end : 0, at,
                                    to_word<uint32_t>(convert<Out>(values[i])));
  }
}

// The element whose bits are the lowest of a word, in fp32.
template <typename T>
__device__ __forceinline__ float widen(uint32_t bits) {
  return convert<float>(bit_cast<T>(bits));
}

}  // namespace pmpp::reduce
