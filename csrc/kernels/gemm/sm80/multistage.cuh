// sm80_multistage: the dense, grouped and gated products for every card from sm_80 on. A CTA
// computes one square tile over one split-K slice, and runs the main loop of mainloop.cuh once for
// each weight. A grouped or gated product has one slice, whose chunks the CTA adds up itself.
#pragma once

#include "../../driver.h"
#include "../../ptx/pdl.cuh"
#include "../common/groups.cuh"
#include "mainloop.cuh"

namespace pmpp::gemm::sm80_multistage {
namespace {

// What the offsets divide, in the order of `Divides` in the planner.
enum class Divides { kNothing, kRows, kK };

// The large tile has no registers for the in-CTA reduction or for storing both products of a gated
// call, and the planner never asks it for either.
template <typename Shape>
constexpr bool kIsSmall = Shape::kSide == 64;

struct Params {
  Operand a, weights[2];  // b or the gate, and up
  SplitK split_k;
  int chunk;
  bool gated, stores_aux;
  Divides divides;
  Groups groups;
  TileScheduler scheduler;  // with divided rows, the most tiles that any offsets could give
  DirectEpilogue epilogue;
  char* kept[2];  // where a gated call keeps both products, laid out as `out`
};

template <typename Shape>
__device__ __forceinline__ void multiply_chunk(typename Shape::Accumulators& acc, const Operand& a,
                                               const Operand& b, const Coord& tile, int k,
                                               int length) {
  using Format = typename Shape::Format;
  // Tensor cores read TF32 only along K.
  constexpr bool kCanTranspose = sizeof(typename Format::Element) == 2;
  constexpr bool kSplitsB = Format::kComponents > 1;
#pragma unroll
  for (float& x : acc) x = 0.f;
  if (kSplitsB && b.component_stride) {  // A packing pass has split `b` already.
    mainloop<Shape, false, false>(acc, a, b, tile, k, length);
  } else if (Format::kIs16Bit && a.transposed && !b.transposed) {
    mainloop<Shape, Format::kIs16Bit, false>(acc, a, b, tile, k, length);
  } else if (kCanTranspose && a.transposed) {
    mainloop<Shape, kCanTranspose, kCanTranspose, kSplitsB>(acc, a, b, tile, k, length);
  } else if (kCanTranspose && b.transposed) {
    mainloop<Shape, false, kCanTranspose, kSplitsB>(acc, a, b, tile, k, length);
  } else {
    mainloop<Shape, false, false, kSplitsB>(acc, a, b, tile, k, length);
  }
  __syncthreads();  // The next main loop fills the same stages.
}

template <int kCount>
__device__ __forceinline__ void add_and_clear(float (&from)[kCount], float (&into)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) into[i] = __fadd_rn(into[i], from[i]), from[i] = 0.f;
}

// The in-CTA reduction: adds up to `kRadix` squared chunks, in the order of split_k_reduce.cuh.
template <typename Shape>
__device__ __forceinline__ void multiply_chunks(typename Shape::Accumulators& acc,
                                                const Params& params, const Operand& b,
                                                const Coord& tile, int k, int end) {
  const bool reduces = kIsSmall<Shape> && end - k > params.chunk;
  typename Shape::Accumulators low = {}, high = {};
#pragma unroll 1
  for (int done = 1;; ++done, k += params.chunk) {
    multiply_chunk<Shape>(acc, params.a, b, tile, k, min(end - k, params.chunk));
    if (!reduces) return;
    const bool last = end - k <= params.chunk;
    add_and_clear(acc, low);
    if (last || done % kRadix == 0) add_and_clear(low, high);
    if (last) return add_and_clear(high, acc);
  }
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads) kernel(const __grid_constant__ Params params) {
  Coord tile = params.scheduler[blockIdx.x];
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  DirectEpilogue epilogue = params.epilogue;
  const SplitK::Slice slice = params.split_k[tile.outer];
  int k = slice.first, end = k + slice.length;
  tile.outer = slice.outer;
  if (params.divides == Divides::kRows) {
    const GroupRange rows = params.groups.tile<Shape::kSide>(tile.row / Shape::kSide);
    if (rows.start >= rows.end) return;
    tile.row = rows.start, tile.inner = rows.group, epilogue.m = rows.end;
    if (rows.group == params.groups.count) end = 0, epilogue.bias.data = nullptr;
  } else if (params.divides == Divides::kK) {
    const GroupRange range = params.groups.range(tile.inner);
    k = range.start, end = range.end;
  }
  if (params.gated) epilogue.activation = Activation::kNone;

  typename Shape::Accumulators acc, gate;
#pragma unroll 1
  for (int weight = 0;; ++weight) {
    multiply_chunks<Shape>(acc, params, params.weights[weight], tile, k, end);
    if (!params.gated) break;
    if (kIsSmall<Shape> && params.stores_aux) {
      DirectEpilogue plain = epilogue;
      plain.out.data = params.kept[weight];
      Shape::finish(acc, plain, tile);
    }
    if (weight == 1) {
      if constexpr (Shape::Format::kIs16Bit) {
        if (is_stepwise(params.epilogue.activation)) round_to<typename Shape::Format>(acc);
      }
#pragma unroll
      for (int i = 0; i < Shape::kWarpWidth; ++i) acc[i] = __fmul_rn(gate[i], acc[i]);
      break;
    }
#pragma unroll
    for (int i = 0; i < Shape::kWarpWidth; ++i) gate[i] = acc[i];
    activate<typename Shape::Format>(gate, params.epilogue.activation);
  }
  // The slice is computed again, which is cheaper than holding it in a register over the main loop.
  tile.outer = params.scheduler[blockIdx.x].outer;
  Shape::finish(acc, epilogue, tile);
}

// The buffers are a, b, up, offsets, the two kept products, out, bias and residual.
template <typename Shape>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const Params planned{{settings, "a"},
                       {{settings, "b"}, {settings, "up"}},
                       SplitK(settings),
                       get("chunk"),
                       get("gated") != 0,
                       get("stores_aux") != 0,
                       static_cast<Divides>(get("divides")),
                       {nullptr, settings.integer("offsets_stride"), get("groups"), get("limit")},
                       TileScheduler(settings),
                       DirectEpilogue(settings),
                       {}};
  const Launcher launch(kernel<Shape>, planned.scheduler.count, Shape::kThreads,
                        Shape::kStages * Shape::kStageBytes);
  return [=](const Call& call) {
    Params params = planned;
    params.a.data = static_cast<const char*>(call.buffers[0]);
    params.groups.offsets = static_cast<const int*>(call.buffers[3]);
    for (int i = 0; i < 2; ++i) {
      params.weights[i].data = static_cast<const char*>(call.buffers[1 + i]);
      params.kept[i] = static_cast<char*>(call.buffers[4 + i]);
    }
    params.epilogue.bind(call.buffers + 6);
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::gemm::sm80_multistage
