// gemv_fp32: the bf16x3 matmul of an fp32 matrix by a few columns, or by as few rows as its
// transpose. It reads both operands in place, at any strides.
//
// A CTA takes one tile over one split-K slice, in rounds. In each round every worker warp loads its
// own k_blocks with cp.async, splits them and multiplies them with mma.sync. The warps after the
// workers are reducers, with one thread for each element of the tile. They add the products of the
// round before in K's order.
#pragma once

#include "../../common/in_place.h"
#include "reducer.cuh"
#include "worker.cuh"

namespace pmpp::gemm::gemv_fp32 {

// A launch bound that no CTA reaches. It caps a thread at 96 registers, so that several CTAs fit on
// an SM.
constexpr int kLaunchBound = 640;

template <typename Shape>
__global__ void __launch_bounds__(kLaunchBound, 1) kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) char memory[];
  ptx::pdl_launch_dependents();
  const Work work(params, Shape::kTileM);
  const uint32_t shared = __cvta_generic_to_shared(memory);
  const uint32_t products = shared + params.workers * params.worker_bytes;
  if (__builtin_expect(threadIdx.x < 32 * params.workers, true)) {
    run_worker<Shape>(params, work, shared, products);
  } else {
    run_reducer<Shape>(params, work, products);
  }
}

template <int kTileM, int kRun, bool kTransposed>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const auto batch = settings.integers("batch");
  const int workers = get("workers"), tile_n = get("tile_n"), lines = tile_n * kLines / kTileM;
  const int stage_bytes = kLines * kRowBytes + lines * kColumnBytes;
  const int tiles_n = (get("n") - 1) / tile_n + 1, tiles_m = (get("m") - 1) / kTileM + 1;
  const TensorRef b(settings, "b");
  const Params planned{{settings, "a"},
                       b,
                       SplitK(settings),
                       tile_n,
                       workers,
                       get("chunk") / kBlockK,
                       stage_bytes,
                       2 * stage_bytes + lines * kSplitLineBytes,
                       workers * kLines * tile_n * int{sizeof(Products)},
                       LoadPattern(b, tile_n, kLines / kTileM),
                       Divider(tiles_n),
                       Divider(tiles_m),
                       Divider(batch[0]),
                       DirectEpilogue(settings)};
  const Launcher launch(get("swapped") ? kernel<Shape<kTileM, kRun, kTransposed, true>>
                                       : kernel<Shape<kTileM, kRun, kTransposed, false>>,
                        tiles_n * tiles_m * batch[0] * batch[1],
                        32 * (workers + (tile_n * kTileM + 31) / 32),
                        workers * planned.worker_bytes + 2 * planned.round_bytes);
  return step_in_place(launch, planned);
}

}  // namespace pmpp::gemm::gemv_fp32
