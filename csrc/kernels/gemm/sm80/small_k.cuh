// The matmul for K up to 32, where a product is all loads and stores.
//
// Each warp works alone. It keeps a few columns of `b` in registers and
// goes down its tile 16 rows at a time, while the next 16 are on their way.
#pragma once

#include "../../ptx/pdl.cuh"
#include "../common/block.cuh"
#include "../common/epilogue.cuh"
#include "../common/in_place.h"
#include "../common/terms.cuh"

namespace pmpp::gemm::small_k {
namespace {

constexpr int kWarps = 4;
// Blocks on a multiprocessor: as many as leave a warp its registers.
template <typename Format, int kWidth, int kSteps>
constexpr int kResidents = [] {
  const int size = kWidth * kSteps * (Format::kNarrow ? 1 : 2);
  return size <= 16 ? 8 : size <= 32 ? 6 : size <= 64 ? 4 : 3;
}();

struct Params {
  Strided a, b;  // with K along their columns
  int k;
  bool swapped;
  bool has_odd_rows;  // `out` is contiguous along rows that are not made of aligned pairs
  Schedule schedule;  // of one warp's tiles
  Epilogue epilogue;
};

// `kCount` of a lane's rows of an operand, eight apart.
template <typename Format, int kSteps, int kCount>
struct Lines {
  using Fragments = uint32_t[kCount][kSteps][Format::kPlanes][2];
  Terms<Format, kSteps> terms[kCount];

  // `rows` remain from the one at `from` on, and `left` terms in each.
  __device__ __forceinline__ void load(const Strided& matrix, const char* from, int rows,
                                       int left) {
    const auto load_all = [&](auto paired) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        terms[i].template load<decltype(paired)::value>(from + 8 * i * matrix.row, matrix.column,
                                                        8 * i < rows ? left : 0);
      }
    };
    matrix.paired ? load_all(std::true_type{}) : load_all(std::false_type{});
  }

  __device__ __forceinline__ void get(Fragments& to) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) terms[i].get(to[i]);
  }
};

// Where pairs cannot be stored, a fragment's own order would write each sector in several scraps.
// This turns it through shared memory, so that neighbouring lanes write neighbouring elements.
template <typename Format, int kWidth>
__device__ __forceinline__ void store_along_rows(const Epilogue& epilogue,
                                                 const float (&values)[kWidth / 2], Place corner) {
  __shared__ __align__(8) float tiles[kWarps][16][kWidth + 8];  // padded against bank conflicts
  auto& tile = tiles[threadIdx.x / 32];
  const int lane = threadIdx.x % 32, row = lane / kWidth, column = lane % kWidth;
#pragma unroll
  for (int i = 0; i < kWidth / 2; i += 2) {
    float* const pair = &tile[lane / 4 + i % 4 * 4][i / 4 * 8 + lane % 4 * 2];
    *reinterpret_cast<float2*>(pair) = {values[i], values[i + 1]};
  }
  __syncwarp();
  corner.row += row, corner.column += column;
  const int rows = corner.column < epilogue.n ? epilogue.m - corner.row : 0;
  char* to = epilogue.out.at(corner);
#pragma unroll
  for (int i = 0; i < 16; i += 32 / kWidth, to += 32 / kWidth * epilogue.out.row) {
    const float value[] = {tile[row + i][column]};
    if (i < rows) epilogue.store_run<Format>(value, to, 1);
  }
  __syncwarp();
}

template <typename Format, int kWidth, int kSteps>
__global__ void __launch_bounds__(32 * kWarps, kResidents<Format, kWidth, kSteps>)
    kernel(const __grid_constant__ Params params) {
  using Rows = Lines<Format, kSteps, 2>;
  using Columns = Lines<Format, kSteps, kWidth / 8>;
  const Epilogue& epilogue = params.epilogue;
  const uint32_t item = blockIdx.x * kWarps + threadIdx.x / 32;
  Place corner = params.schedule[item];
  const int line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2, left = params.k - pair;
  const int end = min(corner.row + params.schedule.height, epilogue.m);
  const char* a = params.a.at({corner.row + line, pair, corner.inner, corner.outer});
  const char* b = params.b.at({corner.column + line, pair, corner.inner, corner.outer});
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (item >= params.schedule.count) return;

  Rows rows;
  Columns columns;
  columns.load(params.b, b, epilogue.n - corner.column - line, left);
  rows.load(params.a, a, end - corner.row - line, left);
  typename Columns::Fragments y;
  columns.get(y);
#pragma unroll 1
  for (; corner.row < end; corner.row += 16) {
    typename Rows::Fragments x;
    rows.get(x);
    a += 16 * params.a.row;
    if (corner.row + 16 < end) rows.load(params.a, a, end - corner.row - 16 - line, left);
    Block<Format> blocks[kWidth / 8] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t both[Format::kPlanes][4];
      stack(both, x[0][step], x[1][step]);
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) {
        !Format::kNarrow&& params.swapped ? add_step<Format, true>(blocks[i], both, y[i][step])
                                          : add_step<Format>(blocks[i], both, y[i][step]);
      }
    }
    float sums[kWidth / 2];
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if constexpr (Format::kNarrow) {
        sums[i] = blocks[i / 4][0][i % 4];
      } else {
        float total = 0.f, carry = 0.f;
        add_parts(total, carry, blocks[i / 4], i % 4);
        sums[i] = Format::settled(total, carry);
      }
    }
    epilogue.finish<Format>(sums, corner, [&] {
      if constexpr (kWidth > 8) {
        if (params.has_odd_rows) return store_along_rows<Format, kWidth>(epilogue, sums, corner);
      }
      epilogue.store<Format>(sums, corner);
    });
  }
}

template <typename Format, int kWidth>
Step prepare(const Settings& settings) {
  const Params planned{{settings, "a"},
                       {settings, "b"},
                       static_cast<int>(settings.integer("k")),
                       settings.integer("swapped") != 0,
                       settings.integer("has_odd_rows") != 0,
                       Schedule(settings),
                       Epilogue(settings)};
  const Launcher launch(planned.k <= 16 ? kernel<Format, kWidth, 1> : kernel<Format, kWidth, 2>,
                        (planned.schedule.count + kWarps - 1) / kWarps, 32 * kWarps);
  return step_in_place(launch, planned);
}

}  // namespace
}  // namespace pmpp::gemm::small_k
