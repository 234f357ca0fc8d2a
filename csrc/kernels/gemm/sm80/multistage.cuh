// sm80_multistage: the matmul for every card from sm_80 on. A CTA computes one square tile over one
// split-K slice. All of its warps both load and multiply; see mainloop.cuh.
#pragma once

#include "../../driver.h"
#include "../../ptx/pdl.cuh"
#include "mainloop.cuh"

namespace pmpp::gemm::sm80_multistage {
namespace {

struct Params {
  Operand a, b;
  SplitK split_k;
  TileScheduler scheduler;
  DirectEpilogue epilogue;
};

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, 2)
    kernel(const __grid_constant__ Params params) {
  using Format = typename Shape::Format;
  Coord tile = params.scheduler[blockIdx.x];
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  const auto [k, length, outer] = params.split_k[tile.outer];
  tile.outer = outer;
  const Operand &a = params.a, &b = params.b;
  typename Shape::Accumulators acc = {};
  if constexpr (Format::kComponents > 1) {
    mainloop<Shape, false, false>(acc, a, b, tile, k, length);
  } else if (a.transposed) {
    b.transposed ? mainloop<Shape, true, true>(acc, a, b, tile, k, length)
                 : mainloop<Shape, true, false>(acc, a, b, tile, k, length);
  } else {
    b.transposed ? mainloop<Shape, false, true>(acc, a, b, tile, k, length)
                 : mainloop<Shape, false, false>(acc, a, b, tile, k, length);
  }
  // The tile is computed again, which is cheaper than holding it in registers over the main loop.
  Shape::finish(acc, params.epilogue, params.scheduler[blockIdx.x]);
}

// The buffers are a, b, out, bias and residual.
template <typename Shape>
Step prepare(const Settings& settings) {
  const Params planned{{settings, "a"},
                       {settings, "b"},
                       SplitK(settings),
                       TileScheduler(settings),
                       DirectEpilogue(settings)};
  const Launcher launch(kernel<Shape>, planned.scheduler.count, Shape::kThreads,
                        Shape::kStages * Shape::kStageBytes);
  return [=](const Call& call) {
    Params params = planned;
    params.a.data = static_cast<const char*>(call.buffers[0]);
    params.b.data = static_cast<const char*>(call.buffers[1]);
    params.epilogue.bind(call.buffers + 2);
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::gemm::sm80_multistage
