// The matmul for every card from sm_80 on. A block sums one span of K for one tile.
#pragma once

#include "../../driver.h"
#include "../../ptx/pdl.cuh"
#include "mainloop.cuh"

namespace pmpp::gemm::sm80_multistage {
namespace {

struct Params {
  Operand a, b;
  int k;
  int span;       // terms that one block sums
  Divider spans;  // the outer batch index counts these fastest
  Schedule schedule;
  Epilogue epilogue;
};

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, 2)
    kernel(const __grid_constant__ Params params) {
  using Format = typename Shape::Format;
  Place tile = params.schedule[blockIdx.x];
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  uint32_t outer = tile.outer;
  const int k = params.spans.take(outer) * params.span, length = min(params.k - k, params.span);
  tile.outer = outer;
  const Operand &a = params.a, &b = params.b;
  typename Shape::Sums sums = {};
  if constexpr (Format::kPlanes > 1) {
    multiply<Shape, false, false>(sums, a, b, tile, k, length);
  } else if (a.transposed) {
    b.transposed ? multiply<Shape, true, true>(sums, a, b, tile, k, length)
                 : multiply<Shape, true, false>(sums, a, b, tile, k, length);
  } else {
    b.transposed ? multiply<Shape, false, true>(sums, a, b, tile, k, length)
                 : multiply<Shape, false, false>(sums, a, b, tile, k, length);
  }
  // Found again, which is cheaper than keeping it in registers.
  Shape::finish(sums, params.epilogue, params.schedule[blockIdx.x]);
}

// The buffers are a, b, out, bias and residual.
template <typename Shape>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const Params planned{{settings, "a"},       {settings, "b"},    get("k"),          get("span"),
                       Divider(get("spans")), Schedule(settings), Epilogue(settings)};
  const Launcher launch(kernel<Shape>, planned.schedule.count, Shape::kThreads,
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
