// sm90_skinny_fp32: Hopper's bf16x3 matmul of a large fp32 operand by a small one, of a few rows or
// columns. The large operand is read once, as it is, and split in registers. The small one is split
// by a packing pass.
//
// CTAs are persistent. Three or four consumer warpgroups take the k_blocks in turn, multiply them
// with wgmma, and add their products in K's order. One thread of the last warpgroup is the
// producer, which loads through TMA.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "../../../ptx/tma.cuh"
#include "../../../sm90/tensor_map.h"
#include "../../../unaligned.h"
#include "consumer.cuh"

namespace pmpp::gemm::sm90_skinny_fp32 {

// 3 × 152 + 56 registers for each of 128 threads fill the register file.
constexpr int kConsumerRegisters = 152, kProducerRegisters = 56;

template <typename Shape>
__device__ __forceinline__ void run_producer(const Params& params, sm90::Pipeline pipeline) {
#pragma unroll 1
  for (uint32_t at = blockIdx.x; at < params.scheduler.count; at += gridDim.x) {
    const Work work(params, at);
    const auto coord = [&](int map, int x, int y, int component) {
      const int* const has = params.has_batch[map];
      return ptx::TmaCoord{x, y, component, work.tile.inner * has[0], work.outer * has[1]};
    };
#pragma unroll 1
    for (int stage = 0; stage < work.stages; ++stage, pipeline.advance()) {
      const uint32_t to = pipeline.buffer();
      // The map counts 16-bit halves, since TMA would round fp32 to TF32.
      const auto load_large = [&](int offset, int x, int y) {
        const ptx::TmaCoord first = coord(0, 2 * x, y, 0);
        params.evicts_first
            ? ptx::tma_load_evict_first(to + offset, params.large, first, pipeline.full())
            : ptx::tma_load(to + offset, params.large, first, pipeline.full());
      };
      pipeline.producer_acquire();
      ptx::mbarrier_expect_tx(pipeline.full(), Shape::kStageBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int k = work.k_of(params, stage, half * params.halved);
        const int row = work.tile.row + half * kTileM / 2 * !params.halved;
        if constexpr (Shape::kTransposed) {
          load_large(half * kBoxBytes, row, k);
        } else {
          load_large(half * kBoxBytes / 2, k, row);
          load_large(half * kBoxBytes / 2 + kBoxBytes, k + kBlockK / 2, row);
        }
      }
      // One box takes all the components of a whole tile, or one component of one k_block of a
      // halved one.
#pragma unroll 1
      for (int box = 0; box < (params.halved ? 2 * Format::kComponents : 1); ++box) {
        const int k = work.k_of(params, stage, box % 2);
        ptx::tma_load(to + 2 * kBoxBytes + box * Shape::kComponentBytes / 2, params.small,
                      coord(1, k, work.tile.column, box / 2), pipeline.full());
      }
    }
  }
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(sm90::kSwizzleAlignment) char shared[];
  const int warp = sm90::warp_index();
  const sm90::Pipeline pipeline = Shape::pipeline(shared, 0);
  if (warp < Shape::kStages) {
    if (warp < 2 * Shape::kConsumers && ptx::elect_one()) {
      ptx::mbarrier_init(Shape::turn(pipeline, warp), kWarpgroup >> params.halved);
    }
    pipeline.init(warp, Shape::kStages, 1, kWarpgroup / 32);
  } else if (threadIdx.x == Shape::kThreads - 1) {
    ptx::prefetch_tensor_map(params.large);
    ptx::prefetch_tensor_map(params.small);
  }
  __syncthreads();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (warp < 4 * Shape::kConsumers) {
    if constexpr (Shape::kUsesSetmaxnreg) ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<Shape>(params, shared, warp / 4).run();
  } else {
    if constexpr (Shape::kUsesSetmaxnreg) ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp % 4 == 3 && ptx::elect_one()) run_producer<Shape>(params, pipeline);
  }
}

// The buffers are the large operand, the small one's components, out, bias and residual.
template <int kTileN>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const auto has = settings.integers("has_batch");
  const Params planned{{},
                       {},
                       SplitK(settings),
                       get("halved"),
                       get("evicts_first"),
                       get("chunk") / kBlockK,
                       {{has.at(0) != 0, has.at(1) != 0}, {has.at(2) != 0, has.at(3) != 0}},
                       TileScheduler(settings),
                       DirectEpilogue(settings)};
  const sm90::TensorMapEncoder large(settings.integers("large_map"));
  const sm90::TensorMapEncoder small(settings.integers("small_map"));
  void (*const kernels[2][2])(Params) = {
      {kernel<Shape<kTileN, false, false>>, kernel<Shape<kTileN, false, true>>},
      {kernel<Shape<kTileN, true, false>>, kernel<Shape<kTileN, true, true>>}};
  using Any = Shape<kTileN, false, false>;
  const Launcher launch(kernels[get("swapped")][get("transposed")], get("blocks"), Any::kThreads,
                        Any::kSharedBytes);
  return [=, kept = Unaligned(planned)](const Call& call) {
    Params params = kept.get();
    large.encode(params.large, call.buffers[0]);
    small.encode(params.small, call.buffers[1]);
    params.epilogue.bind(call.buffers + 2);
    launch(&params, call);
  };
}

}  // namespace pmpp::gemm::sm90_skinny_fp32
