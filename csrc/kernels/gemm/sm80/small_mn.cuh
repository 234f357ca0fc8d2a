// The matmul for results of a few tiles of 8×8: dots, long thin sums and batches of tiny matrices.
//
// A warp stacks several products, or spans of one, in the rows of `a` and the columns of `b` of one
// mma.sync, and keeps the blocks on the diagonal. Lanes read their own terms, at any strides. A
// long sum takes several of those blocks, its ways, which load consecutive slabs at the same time.
#pragma once

#include "../../ptx/pdl.cuh"
#include "../common/block.cuh"
#include "../common/epilogue.cuh"
#include "../common/in_place.h"
#include "../common/terms.cuh"

namespace pmpp::gemm::small_mn {
namespace {

constexpr int kMaxThreads = 512, kDepth = kSlabBytes / 2;
// The largest side at which a block holds a whole group of chunks.
constexpr int kMostFoldedSide = kMaxThreads / kRadix / 4;

struct Params {
  Strided a, b;  // with K along their columns
  int k, span;
  int part;        // terms that are summed from zero: a span, or one chunk of it
  uint32_t count;  // tiles, with one for each span
  int per_block;
  Divider side;  // of a tile, which is a block on the diagonal: a power of two
  Divider ways, parts, down, across, inner, spans;
  Epilogue epilogue;
};

// Where a lane stands in its product's share of the diagonal. Each four lanes have a line: one row
// of `a` and one column of `b`.
struct Seat {
  int side, line, way, pair = threadIdx.x % 4 * 2;

  // The first column of this lane's block.
  __device__ __forceinline__ int corner() const { return threadIdx.x % 32 / 4 - line; }

  // Gives every way the sums that `owner` has on the diagonal, in all columns.
  __device__ __forceinline__ void share(float* to, const float* sums, int owner) const {
    const int first = corner() + (owner - way) * side;
    const int lane = 4 * (first + line) + (first + (pair & (side - 1))) / 2;
    const float low = __shfl_sync(~0u, sums[0], lane), high = __shfl_sync(~0u, sums[1], lane);
    to[0] = first % 2 ? high : low, to[1] = side == 1 ? to[0] : high;
  }
};

// `left` terms remain from `a` and `b` on. A slab has `kSteps` sixteens, or K has no more.
template <typename Format, int kSteps>
__device__ __forceinline__ void multiply(float (&sums)[2], const Params& params, const Seat& seat,
                                         const char* a, const char* b, int left) {
  const int ways = params.ways.divisor;
  [[maybe_unused]] float carry[2] = {};
#pragma unroll 1
  for (int most = __reduce_max_sync(~0u, left); most > 0; most -= kDepth * ways) {
    const int steps = (min(most, kDepth) + 15) / 16;
    Terms<Format, kSteps> rows, columns;
    if (__builtin_expect(__all_sync(~0u, left + seat.pair >= 16 * kSteps), true)) {
      rows.load_whole(params.a, a), columns.load_whole(params.b, b);
    } else {
      rows.template load<false>(a, params.a.column, left, steps);
      columns.template load<false>(b, params.b.column, left, steps);
    }
    a += kDepth * ways * params.a.column, b += kDepth * ways * params.b.column;
    left -= kDepth * ways;

    typename Terms<Format, kSteps>::Fragments x, y;
    rows.get(x), columns.get(y);
    Block<Format> block = {};
    const auto add_slab = [&](int steps) {
#pragma unroll
      for (int step = 0; step < kSteps && step < steps; ++step) {
        uint32_t both[Format::kPlanes][4];
        const uint32_t lower[Format::kPlanes][2] = {};
        stack(both, x[step], lower);
        add_step<Format>(block, both, y[step]);
      }
    };
    if constexpr (!Format::kNarrow) add_slab(steps);
#pragma unroll 1
    for (int owner = 0; owner < ways; ++owner) {
      if constexpr (Format::kNarrow) {  // One accumulator passes from way to way.
        block[0][0] = sums[0], block[0][1] = sums[1];
        add_slab(kSteps);  // Steps of zeros cost less than tests do.
        seat.share(sums, block[0], owner);
      } else {
        Block<Format> parts;
#pragma unroll
        for (int order = 0; order < 3; ++order) seat.share(parts[order], block[order], owner);
#pragma unroll
        for (int i = 0; i < 2; ++i) add_parts(sums[i], carry[i], parts, i);
      }
    }
  }
  if constexpr (!Format::kNarrow) Format::settle(sums, carry);
}

// Gives the lanes of the first part the sum of all the block's parts, in order.
__device__ __forceinline__ void fold(float (&sums)[2], const Seat& seat, int part, bool has_sums) {
  __shared__ float2 parts[kRadix][kMostFoldedSide][kMostFoldedSide / 2];
  if (has_sums) parts[part][seat.line][seat.pair / 2] = {sums[0], sums[1]};
  __syncthreads();
  if (!has_sums || part > 0) return;
  sums[0] = sums[1] = 0.f;
#pragma unroll
  for (const auto& each : parts) {
    const float2 pair = each[seat.line][seat.pair / 2];
    sums[0] = __fadd_rn(sums[0], pair.x), sums[1] = __fadd_rn(sums[1], pair.y);
  }
}

template <typename Format, int kSteps>
__global__ void __launch_bounds__(kMaxThreads, 1) kernel(const __grid_constant__ Params params) {
  ptx::pdl_launch_dependents();
  const Epilogue& epilogue = params.epilogue;
  uint32_t index = threadIdx.x / 4;
  const int line = params.side.take(index), way = params.ways.take(index);
  const Seat seat{int(params.side.divisor), line, way};
  const int part = params.parts.take(index);
  index += blockIdx.x * params.per_block;
  const bool has_sums = index < params.count && way == 0 && seat.pair < seat.side;
  // Tiles and lines past the end repeat the last, since their sums are never stored.
  index = min(index, params.count - 1);
  const int row = params.down.take(index) * seat.side + line;
  const int column = params.across.take(index) * seat.side;
  const int inner = params.inner.take(index), outer = index;
  const int k = params.spans.take(index) * params.span + part * params.part;
  const int terms = min(params.k - k, params.part), lead = way * kDepth + seat.pair;
  const char* a = params.a.at({min(row, epilogue.m - 1), k + lead, inner, int(index)});
  const char* b = params.b.at({min(column + line, epilogue.n - 1), k + lead, inner, int(index)});
  ptx::pdl_wait();

  float sums[2] = {};
  multiply<Format, kSteps>(sums, params, seat, a, b, terms - lead);
  if (params.parts.divisor > 1) fold(sums, seat, part, has_sums);
  if (!has_sums || part > 0) return;
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    const Place place{row, column + seat.pair + i, inner, outer};
    float value[] = {i ? sums[1] : sums[0]};
    if (epilogue.contains(place)) epilogue.finish_run<Format>(value, place);
  }
}

template <typename Format>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const auto batch = settings.integers("batch"), grid = settings.integers("grid");
  const int per_block = get("threads") / 4 / get("side") / get("ways") / get("parts");
  const Params planned{{settings, "a"},
                       {settings, "b"},
                       get("k"),
                       get("span"),
                       get("span") / get("parts"),
                       static_cast<uint32_t>(grid[0] * grid[1] * batch[0] * batch[1]),
                       per_block,
                       Divider(get("side")),
                       Divider(get("ways")),
                       Divider(get("parts")),
                       Divider(grid[0]),
                       Divider(grid[1]),
                       Divider(batch[0]),
                       Divider(get("spans")),
                       Epilogue(settings)};
  const auto fitting = planned.k <= 16   ? kernel<Format, 1>
                       : planned.k <= 32 ? kernel<Format, 2>
                                         : kernel<Format, kDepth / 16>;
  const Launcher launch(fitting, (planned.count + per_block - 1) / per_block, get("threads"));
  return step_in_place(launch, planned);
}

}  // namespace
}  // namespace pmpp::gemm::small_mn
