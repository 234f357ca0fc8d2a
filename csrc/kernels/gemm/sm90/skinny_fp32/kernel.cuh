// The narrow kernel: persistent blocks of several consumer warpgroups, a producer and cutters.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "../../../ptx/tma.cuh"
#include "../../../unaligned.h"
#include "../../common/tensor_layout.h"
#include "consumer.cuh"
#include "cutter.cuh"

namespace pmpp::gemm::sm90_skinny_fp32 {

template <typename Shape>
__device__ __forceinline__ void produce(const Params& params, Ring<Shape> ring) {
#pragma unroll 1
  for (uint32_t at = blockIdx.x; at < params.schedule.count; at += gridDim.x) {
    const Item item(params, at);
    const auto corner = [&](int map, int fast, int slow, int plane) {
      const int* const has = params.has_batch[map];
      return ptx::Corner{fast, slow, plane, item.tile.inner * has[0], item.outer * has[1]};
    };
#pragma unroll 1
    for (int stage = 0; stage < item.stages; ++stage, ring.advance(1)) {
      const uint32_t to = ring.shared + ring.offset();
      // The map counts halves of a value, since a map of fp32 would round to TF32.
      const auto load_wide = [&](int offset, int fast, int slow) {
        const ptx::Corner first = corner(0, 2 * fast, slow, 0);
        params.evicts_first ? ptx::tma_load_once(to + offset, params.wide, first, ring.full())
                            : ptx::tma_load(to + offset, params.wide, first, ring.full());
      };
      ptx::barrier_wait(ring.empty(), ring.lap ^ 1);
      ptx::barrier_expect(ring.full(), params.uncut.present ? 2 * kBoxBytes : Shape::kStageBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int term = item.term(params, stage, half * params.halved);
        const int row = item.tile.row + half * kHeight / 2 * !params.halved;
        if constexpr (Shape::kTransposed) {
          load_wide(half * kBoxBytes, row, term);
        } else {
          load_wide(half * kBoxBytes / 2, term, row);
          load_wide(half * kBoxBytes / 2 + kBoxBytes, term + kDepth / 2, row);
        }
      }
      if (params.uncut.present) continue;
      // One box takes all the planes of a whole tile, or one plane of one slab of a halved one.
#pragma unroll 1
      for (int box = 0; box < (params.halved ? 2 * Format::kPlanes : 1); ++box) {
        const int term = item.term(params, stage, box % 2);
        ptx::tma_load(to + 2 * kBoxBytes + box * Shape::kPlaneBytes / 2, params.planes,
                      corner(1, term, item.tile.column, box / 2), ring.full());
      }
    }
  }
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    kernel(const __grid_constant__ Params params) {
  // Swizzles repeat every 1024 bytes of the address.
  extern __shared__ __align__(1024) char shared[];
  const uint32_t base = __cvta_generic_to_shared(shared);
  // The shuffle tells the compiler that roles are uniform across a warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < Shape::kStages && ptx::elect_one()) {
    const Ring<Shape> mine{base, warp};
    ptx::barrier_init(mine.full(), params.uncut.present ? 1 + 32 : 1);
    ptx::barrier_init(mine.empty(), kWarpgroup / 32);
    if (mine.stage < 2 * Shape::kConsumers) {
      ptx::barrier_init(mine.turn(mine.stage), kWarpgroup >> params.halved);
    }
    ptx::publish_barriers();
  } else if (threadIdx.x == Shape::kThreads - 1) {
    ptx::prefetch_tensor_map(params.wide);
    if (!params.uncut.present) ptx::prefetch_tensor_map(params.planes);
  }
  __syncthreads();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (warp < 4 * Shape::kConsumers) {
    Consumer<Shape>(params, shared, warp / 4).run();
  } else if (warp % 4 < kCutters) {
    if (params.uncut.present) cut<Shape>(params, shared, warp % 4);
  } else if (ptx::elect_one()) {
    produce(params, Ring<Shape>{base});
  }
}

// The buffers are the wide operand, the short one or its planes, out, bias and residual.
template <int kWidth>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const auto has = settings.integers("has_batch");
  const Params planned{{},
                       {},
                       get("k"),
                       get("span"),
                       get("halved"),
                       get("evicts_first"),
                       get("chunk") / kDepth,
                       {{has.at(0) != 0, has.at(1) != 0}, {has.at(2) != 0, has.at(3) != 0}},
                       Divider(get("spans")),
                       Schedule(settings),
                       Epilogue(settings),
                       {settings, "uncut"}};
  const TensorLayout wide(settings, "wide_map");
  const TensorLayout planes(settings, "planes_map");
  void (*const kernels[2][2])(Params) = {
      {kernel<Shape<kWidth, false, false>>, kernel<Shape<kWidth, false, true>>},
      {kernel<Shape<kWidth, true, false>>, kernel<Shape<kWidth, true, true>>}};
  using Any = Shape<kWidth, false, false>;
  const Launcher launch(kernels[get("swapped")][get("transposed")], get("blocks"), Any::kThreads,
                        Any::kSharedBytes);
  return [=, kept = Unaligned(planned)](const Call& call) {
    Params params = kept.get();
    wide.encode(params.wide, call.buffers[0]);
    planes.encode(params.planes, call.buffers[1]);
    params.uncut.bind(call.buffers[1]);
    params.epilogue.bind(call.buffers + 2);
    launch(&params, call);
  };
}

}  // namespace pmpp::gemm::sm90_skinny_fp32
