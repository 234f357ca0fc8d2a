// small_k: the matmul for K up to 32, whose time goes into loads and stores. It reads its operands
// in place, at any strides.
//
// Each warp has a tile of its own. It keeps that tile's columns of `b` in registers, and goes down
// it 16 rows at a time with mma.sync, while the loads of the next 16 are in flight.
#pragma once

#include "../../ptx/pdl.cuh"
#include "../common/direct_epilogue.cuh"
#include "../common/global_fragments.cuh"
#include "../common/in_place.h"
#include "../common/tile_scheduler.cuh"
#include "../common/warp_mma.cuh"

namespace pmpp::gemm::small_k {
namespace {

constexpr int kWarps = 4;
// As many CTAs on an SM as leave each thread the registers that it needs.
template <typename Format, int kTileN, int kSteps>
constexpr int kCtasPerSm = [] {
  const int size = kTileN * kSteps * (Format::kIs16Bit ? 1 : 2);
  return size <= 16 ? 8 : size <= 32 ? 6 : size <= 64 ? 4 : 3;
}();

struct Params {
  TensorRef a, b;  // with K along their columns
  int k;
  bool swapped;
  TileScheduler scheduler;  // each tile is one warp's
  DirectEpilogue epilogue;
};

// `kCount` of a lane's rows of an operand, eight apart.
template <typename Format, int kSteps, int kCount>
struct RowFragments {
  using Fragments = uint32_t[kCount][kSteps][Format::kComponents][2];
  GlobalFragments<Format, kSteps> loaded[kCount];

  // `rows` rows remain from the one at `from` on, and `left` elements of K in each.
  __device__ __forceinline__ void load(const TensorRef& matrix, const char* from, int rows,
                                       int left) {
    const auto load_all = [&](auto paired) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        loaded[i].template load<decltype(paired)::value>(from + 8 * i * matrix.row, matrix.column,
                                                         8 * i < rows ? left : 0);
      }
    };
    matrix.paired ? load_all(std::true_type{}) : load_all(std::false_type{});
  }

  __device__ __forceinline__ void get(Fragments& to) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) loaded[i].get(to[i]);
  }
};

template <typename Format, int kTileN, int kSteps>
__global__ void __launch_bounds__(32 * kWarps, kCtasPerSm<Format, kTileN, kSteps>)
    kernel(const __grid_constant__ Params params) {
  using Rows = RowFragments<Format, kSteps, 2>;
  using Columns = RowFragments<Format, kSteps, kTileN / 8>;
  const DirectEpilogue& epilogue = params.epilogue;
  const uint32_t work = blockIdx.x * kWarps + threadIdx.x / 32;
  Coord origin = params.scheduler[work];
  const int line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2, left = params.k - pair;
  const int end = min(origin.row + params.scheduler.tile_m, epilogue.m);
  const char* a = params.a.at({origin.row + line, pair, origin.inner, origin.outer});
  const char* b = params.b.at({origin.column + line, pair, origin.inner, origin.outer});
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (work >= params.scheduler.count) return;

  Rows rows;
  Columns columns;
  columns.load(params.b, b, epilogue.n - origin.column - line, left);
  rows.load(params.a, a, end - origin.row - line, left);
  typename Columns::Fragments y;
  columns.get(y);
#pragma unroll 1
  for (; origin.row < end; origin.row += 16) {
    typename Rows::Fragments x;
    rows.get(x);
    a += 16 * params.a.row;
    if (origin.row + 16 < end) rows.load(params.a, a, end - origin.row - 16 - line, left);
    MmaAccumulators<Format> mma_acc[kTileN / 8] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t a_fragment[Format::kComponents][4];
      make_a_fragment(a_fragment, x[0][step], x[1][step]);
#pragma unroll
      for (int i = 0; i < kTileN / 8; ++i) {
        const bool swapped = !Format::kIs16Bit && params.swapped;
        swapped ? mma_step<Format, true>(mma_acc[i], a_fragment, y[i][step])
                : mma_step<Format>(mma_acc[i], a_fragment, y[i][step]);
      }
    }
    float acc[kTileN / 2];
#pragma unroll
    for (int i = 0; i < kTileN / 2; ++i) {
      if constexpr (Format::kIs16Bit) {
        acc[i] = mma_acc[i / 4][0][i % 4];
      } else {
        float total = 0.f, carry = 0.f;
        add_products(total, carry, mma_acc[i / 4], i % 4);
        acc[i] = Format::finished_sum(total, carry);
      }
    }
    epilogue.finish<Format>(acc, origin);
  }
}

template <typename Format, int kTileN>
Step prepare(const Settings& settings) {
  const Params planned{{settings, "a"},
                       {settings, "b"},
                       static_cast<int>(settings.integer("k")),
                       settings.integer("swapped") != 0,
                       TileScheduler(settings),
                       DirectEpilogue(settings)};
  const Launcher launch(planned.k <= 16 ? kernel<Format, kTileN, 1> : kernel<Format, kTileN, 2>,
                        (planned.scheduler.count + kWarps - 1) / kWarps, 32 * kWarps);
  return step_in_place(launch, planned);
}

}  // namespace
}  // namespace pmpp::gemm::small_k
