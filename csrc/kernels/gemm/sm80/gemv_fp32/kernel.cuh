// The sliver kernel: a block for each tile, of some worker warps and then the adders.
#pragma once

#include "../../common/in_place.h"
#include "adder.cuh"
#include "worker.cuh"

namespace pmpp::gemm::gemv_fp32 {

// No block is this large. It leaves a thread 96 registers, so that several blocks fit together.
constexpr int kResidentThreads = 640;

template <typename Shape>
__global__ void __launch_bounds__(kResidentThreads, 1)
    kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) char memory[];
  ptx::pdl_launch_dependents();
  const Item item(params, Shape::kHeight);
  const uint32_t shared = __cvta_generic_to_shared(memory);
  const uint32_t parts = shared + params.workers * params.worker_bytes;
  if (__builtin_expect(threadIdx.x < 32 * params.workers, true)) {
    work<Shape>(params, item, shared, parts);
  } else {
    add_up<Shape>(params, item, parts);
  }
}

template <int kHeight, int kRun, bool kTransposed>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const auto batch = settings.integers("batch");
  const int workers = get("workers"), width = get("width"), lines = width * kLines / kHeight;
  const int stage_bytes = kLines * kRowBytes + lines * kColumnBytes;
  const int across = (get("n") - 1) / width + 1, down = (get("m") - 1) / kHeight + 1;
  const Strided b(settings, "b");
  const Params planned{{settings, "a"},
                       b,
                       get("k"),
                       get("span"),
                       width,
                       workers,
                       get("chunk") / kDepth,
                       stage_bytes,
                       2 * stage_bytes + lines * kPlanesBytes,
                       workers * kLines * width * int{sizeof(Parts)},
                       Sweep(b, width, kLines / kHeight),
                       Divider(across),
                       Divider(down),
                       Divider(batch[0]),
                       Divider(get("spans")),
                       Epilogue(settings)};
  const Launcher launch(get("swapped") ? kernel<Shape<kHeight, kRun, kTransposed, true>>
                                       : kernel<Shape<kHeight, kRun, kTransposed, false>>,
                        across * down * batch[0] * batch[1],
                        32 * (workers + (width * kHeight + 31) / 32),
                        workers * planned.worker_bytes + 2 * planned.round_bytes);
  return step_in_place(launch, planned);
}

}  // namespace pmpp::gemm::gemv_fp32
