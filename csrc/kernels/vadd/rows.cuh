// vadd along out's rows, for broadcast, sliced, misaligned and mixed operands, and for transposed
// ones that are misaligned or too small to fill a tile.
#pragma once

#include "../ptx/pdl.cuh"
#include "arguments.cuh"
#include "offset_calculator.cuh"

namespace pmpp::vadd {
namespace {

struct RowsParams {
  Operands operands;
  Offsets steps;
  int length;
  uint32_t num_fragments;
  Divider fragments_per_row;
  OffsetCalculator rows;
};

template <typename Fragment, int kFragments>
__global__ void add_rows(const __grid_constant__ RowsParams params) {
  const auto& each = params.operands.each;
  const auto& steps = params.steps;
  ptx::pdl_launch_dependents();

  const uint32_t first = blockIdx.x * blockDim.x * kFragments + threadIdx.x;
  Offsets offsets[kFragments] = {};
  uint32_t rows[kFragments];
  int columns[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    rows[i] = min(first + i * blockDim.x, params.num_fragments - 1);
    columns[i] = params.fragments_per_row.take(rows[i]) * Fragment::kSize;
  }
  params.rows.advance(offsets, rows);
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    if constexpr (Fragment::kAccess == Access::kUnaligned) {
      columns[i] -= Fragment::lead(each[kOut], offsets[i][kOut]);
    }
#pragma unroll
    for (int arg = 0; arg < kNumArgs; ++arg) offsets[i][arg] += columns[i] * steps[arg];
  }
  ptx::pdl_wait();

  typename Fragment::Loaded a[kFragments], b[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) Fragment::load(a[i], each[kA], offsets[i][kA], steps[kA]);
#pragma unroll
  for (int i = 0; i < kFragments; ++i) Fragment::load(b[i], each[kB], offsets[i][kB], steps[kB]);

  // All fragments are added in one call, so that they share the branches on the dtypes.
  using Words = typename Fragment::Words;
  using Batch = Vector<typename Fragment::Word, kFragments * Fragment::kSize>;
  const auto unpack = [&](const auto& loaded, Arg arg) {
    Vector<Words, kFragments> words;
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      words[i] = Fragment::unpack(loaded[i], each[arg], steps[arg]);
    return bit_cast<Batch>(words);
  };
  const auto sums = bit_cast<Vector<Words, kFragments>>(
      Fragment::add(unpack(a, kA), unpack(b, kB), params.operands));
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    if (first + i * blockDim.x < params.num_fragments) {
      Fragment::store(sums[i], each[kOut], offsets[i][kOut], -columns[i],
                      params.length - columns[i]);
    }
  }
}

template <Access kAccess, int kFragments>
Step prepare_rows(const Settings& settings) {
  require_fragments(settings, kFragments);
  const auto kernel = with_fragment<kAccess>(
      settings, [](auto fragment) { return &add_rows<decltype(fragment), kFragments>; });
  const RowsParams params{{},
                          strides_of(settings, "steps"),
                          int(settings.integer("length")),
                          uint32_t(settings.integer("num_fragments")),
                          Divider(settings.integer("fragments_per_row")),
                          OffsetCalculator(settings)};
  return make_step(settings, kernel, params);
}

}  // namespace
}  // namespace pmpp::vadd
