// small_mn: the matmul for results of a few tiles of 8×8, such as dots, long thin products and
// batches of tiny matrices. Lanes read their own operands in place, at any strides.
//
// A tile is square, with a side of 1 to 8. A warp stacks several tiles, or split-K slices of one,
// in the rows of `a` and the columns of `b` of one mma.sync, and keeps the blocks on the result's
// diagonal. A long K takes several of those blocks, its ways, which load consecutive k_blocks at
// the same time and add them in order.
#pragma once

#include "../../ptx/pdl.cuh"
#include "../common/direct_epilogue.cuh"
#include "../common/global_fragments.cuh"
#include "../common/in_place.h"
#include "../common/tile_scheduler.cuh"
#include "../common/warp_mma.cuh"

namespace pmpp::gemm::small_mn {
namespace {

constexpr int kThreads = 64;

struct Params {
  TensorRef a, b;  // with K along their columns
  SplitK split_k;
  uint32_t count;  // tiles, times their slices
  int tiles_per_cta;
  Divider side;  // of a tile, which is a block on the diagonal: a power of two
  Divider ways, tiles_m, tiles_n, inner;
  DirectEpilogue epilogue;
};

// A lane's position in its tile's blocks of the diagonal. Each four lanes load one line: a row of
// `a` and a column of `b`.
struct LanePosition {
  int side, line, way, pair = threadIdx.x % 4 * 2;

  // The first column of this lane's block.
  __device__ __forceinline__ int first_column() const { return threadIdx.x % 32 / 4 - line; }

  // Broadcasts the accumulators of way `owner`, which lie on the diagonal, to all ways and columns.
  __device__ __forceinline__ void broadcast(float* to, const float* acc, int owner) const {
    const int first = first_column() + (owner - way) * side;
    const int lane = 4 * (first + line) + (first + (pair & (side - 1))) / 2;
    const float low = __shfl_sync(~0u, acc[0], lane), high = __shfl_sync(~0u, acc[1], lane);
    to[0] = first % 2 ? high : low, to[1] = side == 1 ? to[0] : high;
  }
};

// `left` elements of K remain from `a` and `b` on. A k_block takes `kSteps` MMAs, which are fewer
// than four only if all of K fits in them.
template <typename Format, int kSteps>
__device__ __forceinline__ void mainloop(float (&acc)[2], const Params& params,
                                         const LanePosition& position, const char* a, const char* b,
                                         int left) {
  const int ways = params.ways.divisor;
  [[maybe_unused]] float carry[2] = {};
#pragma unroll 1
  for (int most = __reduce_max_sync(~0u, left); most > 0; most -= kBlockK * ways) {
    const int steps = (min(most, kBlockK) + 15) / 16;
    GlobalFragments<Format, kSteps> rows, columns;
    if (__builtin_expect(__all_sync(~0u, left + position.pair >= 16 * kSteps), true)) {
      rows.load_whole(params.a, a), columns.load_whole(params.b, b);
    } else {
      rows.template load<false>(a, params.a.column, left, steps);
      columns.template load<false>(b, params.b.column, left, steps);
    }
    a += kBlockK * ways * params.a.column, b += kBlockK * ways * params.b.column;
    left -= kBlockK * ways;

    typename GlobalFragments<Format, kSteps>::Fragments x, y;
    rows.get(x), columns.get(y);
    MmaAccumulators<Format> mma_acc = {};
    const auto add_k_block = [&](int steps) {
#pragma unroll
      for (int step = 0; step < kSteps && step < steps; ++step) {
        uint32_t a_fragment[Format::kComponents][4];
        const uint32_t lower[Format::kComponents][2] = {};
        make_a_fragment(a_fragment, x[step], lower);
        mma_step<Format>(mma_acc, a_fragment, y[step]);
      }
    };
    if constexpr (!Format::kIs16Bit) add_k_block(steps);
#pragma unroll 1
    for (int owner = 0; owner < ways; ++owner) {
      if constexpr (Format::kIs16Bit) {  // One accumulator passes from way to way.
        mma_acc[0][0] = acc[0], mma_acc[0][1] = acc[1];
        add_k_block(kSteps);  // MMAs of zeros cost less than branches do.
        position.broadcast(acc, mma_acc[0], owner);
      } else {
        MmaAccumulators<Format> products;
#pragma unroll
        for (int order = 0; order < 3; ++order)
          position.broadcast(products[order], mma_acc[order], owner);
#pragma unroll
        for (int i = 0; i < 2; ++i) add_products(acc[i], carry[i], products, i);
      }
    }
  }
  if constexpr (!Format::kIs16Bit) Format::finish_sum(acc, carry);
}

template <typename Format, int kSteps>
__global__ void __launch_bounds__(kThreads, 8) kernel(const __grid_constant__ Params params) {
  ptx::pdl_launch_dependents();
  const DirectEpilogue& epilogue = params.epilogue;
  uint32_t index = threadIdx.x / 4;
  const int line = params.side.take(index), way = params.ways.take(index);
  const LanePosition position{int(params.side.divisor), line, way};
  index += blockIdx.x * params.tiles_per_cta;
  const bool has_result = index < params.count && way == 0 && position.pair < position.side;
  // Tiles and lines past the end repeat the last, since their results are never stored.
  index = min(index, params.count - 1);
  const int row = params.tiles_m.take(index) * position.side + line;
  const int column = params.tiles_n.take(index) * position.side;
  const int inner = params.inner.take(index), outer = index;
  const SplitK::Slice slice = params.split_k[outer];
  const int lead = way * kBlockK + position.pair, k = slice.first + lead;
  const char* a = params.a.at({min(row, epilogue.m - 1), k, inner, slice.outer});
  const char* b = params.b.at({min(column + line, epilogue.n - 1), k, inner, slice.outer});
  ptx::pdl_wait();

  float acc[2] = {};
  mainloop<Format, kSteps>(acc, params, position, a, b, slice.length - lead);
  if (!has_result) return;
#pragma unroll 1
  for (int i = 0; i < min(position.side, 2); ++i) {
    const Coord coord{row, column + position.pair + i, inner, outer};
    float value[] = {i ? acc[1] : acc[0]};
    if (epilogue.contains(coord)) epilogue.finish_run<Format>(value, coord);
  }
}

template <typename Format>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const auto batch = settings.integers("batch"), grid = settings.integers("grid");
  const int tiles_per_cta = kThreads / 4 / get("side") / get("ways");
  const Params planned{
      {settings, "a"},         {settings, "b"},
      SplitK(settings),        static_cast<uint32_t>(grid[0] * grid[1] * batch[0] * batch[1]),
      tiles_per_cta,           Divider(get("side")),
      Divider(get("ways")),    Divider(grid[0]),
      Divider(grid[1]),        Divider(batch[0]),
      DirectEpilogue(settings)};
  const auto variant = planned.split_k.k <= 16   ? kernel<Format, 1>
                       : planned.split_k.k <= 32 ? kernel<Format, 2>
                                                 : kernel<Format, kBlockK / 16>;
  const Launcher launch(variant, (planned.count + tiles_per_cta - 1) / tiles_per_cta, kThreads);
  return step_in_place(launch, planned);
}

}  // namespace
}  // namespace pmpp::gemm::small_mn
