// The grouped and gated products for every card from sm_80 on, on matmul's mma.sync loop.
// A block finds its tile's group, sums it once for each weight, and adds up K's chunks itself.
#pragma once

#include "../../driver.h"
#include "../../ptx/pdl.cuh"
#include "../common/groups.cuh"
#include "mainloop.cuh"

namespace pmpp::gemm::sm80_multistage {
namespace {

// What the offsets divide, in the order of `Divides` in the planner.
enum class Divides { kNothing, kRows, kDepth };

// The large tile has no registers to add up chunks or to keep sums, and is never asked to.
template <typename Shape>
constexpr bool kIsSmall = Shape::kSide == 64;

struct Params {
  // `a` is transposed only where K is divided.
  Operand a, weights[2];  // b or the gate, and up, never cut into pieces
  int k, chunk;
  bool gated, keeps_sums;
  Divides divides;
  grouped::Groups groups;
  Schedule schedule;  // with divided rows it covers the most tiles that any offsets could give
  Epilogue epilogue;
  char* sums[2];  // laid out as `out`
};

template <typename Shape>
__device__ __forceinline__ void sum_in_order(typename Shape::Sums& sums, const Operand& a,
                                             const Operand& b, const Place& tile, int k,
                                             int length) {
  using Format = typename Shape::Format;
  constexpr bool kSixteenBit = sizeof(typename Format::Element) == 2, kUncut = Format::kPlanes > 1;
#pragma unroll
  for (float& x : sums) x = 0.f;
  if (kSixteenBit && a.transposed) {
    multiply<Shape, kSixteenBit, kSixteenBit, kUncut>(sums, a, b, tile, k, length);
  } else if (kSixteenBit && b.transposed) {
    multiply<Shape, false, kSixteenBit, kUncut>(sums, a, b, tile, k, length);
  } else {
    multiply<Shape, false, false, kUncut>(sums, a, b, tile, k, length);
  }
  __syncthreads();  // The next sum fills the same stages.
}

template <int kCount>
__device__ __forceinline__ void pour(float (&from)[kCount], float (&into)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) into[i] = __fadd_rn(into[i], from[i]), from[i] = 0.f;
}

// Adds chunks in the order of matmul's reduce kernel, up to `kRadix` squared of them.
template <typename Shape>
__device__ __forceinline__ void sum_chunks(typename Shape::Sums& sums, const Params& params,
                                           const Operand& b, const Place& tile, int k, int end) {
  const bool folds = kIsSmall<Shape> && end - k > params.chunk;
  typename Shape::Sums low = {}, high = {};
#pragma unroll 1
  for (int done = 1;; ++done, k += params.chunk) {
    sum_in_order<Shape>(sums, params.a, b, tile, k, min(end - k, params.chunk));
    if (!folds) return;
    const bool last = end - k <= params.chunk;
    pour(sums, low);
    if (last || done % kRadix == 0) pour(low, high);
    if (last) return pour(high, sums);
  }
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    grouped_kernel(const __grid_constant__ Params params) {
  Place tile = params.schedule[blockIdx.x];
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  Epilogue epilogue = params.epilogue;
  int k = 0, end = params.k;
  if (params.divides == Divides::kRows) {
    const grouped::Span rows = params.groups.tile<Shape::kSide>(tile.row / Shape::kSide);
    if (rows.start >= rows.end) return;
    tile.row = rows.start, tile.inner = rows.group, epilogue.m = rows.end;
    if (rows.group == params.groups.count) end = 0, epilogue.bias.data = nullptr;
  } else if (params.divides == Divides::kDepth) {
    const grouped::Span terms = params.groups.span(tile.inner);
    k = terms.start, end = terms.end;
  }
  if (params.gated) epilogue.activation = Activation::kNone;

  typename Shape::Sums sums, opening;
#pragma unroll 1
  for (int weight = 0;; ++weight) {
    sum_chunks<Shape>(sums, params, params.weights[weight], tile, k, end);
    if (!params.gated) break;
    if (kIsSmall<Shape> && params.keeps_sums) {
      Epilogue plain = epilogue;
      plain.out.data = params.sums[weight];
      Shape::finish(sums, plain, tile);
    }
    if (weight == 1) {
#pragma unroll
      for (int i = 0; i < Shape::kWarpWidth; ++i) sums[i] = __fmul_rn(opening[i], sums[i]);
      break;
    }
#pragma unroll
    for (int i = 0; i < Shape::kWarpWidth; ++i) opening[i] = sums[i];
    activate(opening, params.epilogue.activation);
  }
  Shape::finish(sums, epilogue, tile);
}

// The buffers are a, b, up, offsets, the two kept sums, out, bias and residual.
template <typename Shape>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const Params planned{{settings, "a"},
                       {{settings, "b"}, {settings, "up"}},
                       get("k"),
                       get("chunk"),
                       get("gated") != 0,
                       get("keeps_sums") != 0,
                       static_cast<Divides>(get("divides")),
                       {nullptr, settings.integer("offsets_stride"), get("groups"), get("limit")},
                       Schedule(settings),
                       Epilogue(settings),
                       {}};
  const Launcher launch(grouped_kernel<Shape>, planned.schedule.count, Shape::kThreads,
                        Shape::kStages * Shape::kStageBytes);
  return [=](const Call& call) {
    Params params = planned;
    params.a.data = static_cast<const char*>(call.buffers[0]);
    params.groups.offsets = static_cast<const int*>(call.buffers[3]);
    for (int i = 0; i < 2; ++i) {
      params.weights[i].data = static_cast<const char*>(call.buffers[1 + i]);
      params.sums[i] = static_cast<char*>(call.buffers[4 + i]);
    }
    params.epilogue.bind(call.buffers + 6);
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::gemm::sm80_multistage
