// A producer: one thread that loads one operand's part of each stage through TMA.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "../../../ptx/tma.cuh"
#include "tile_scheduler.cuh"

namespace pmpp::gemm::sm90_general {

// Every warp calls this once, and may then use the pipeline.
__device__ __forceinline__ void sync_and_launch_dependents(const Params& params) {
  sm90::sync_after_init(params.cluster_size > 1);
  ptx::pdl_launch_dependents();
}

template <typename Shape>
class Producer {
 public:
  // `operand` is 0 for a and 1 for b.
  __device__ __forceinline__ Producer(const Params& params, int operand)
      : params_(params),
        map_(params.maps[operand]),
        load_(params.loads[operand]),
        scheduler_(params),
        is_b_(operand) {
    // CTAs in one row of the cluster share a, and those in one column share b.
    share_ = is_b_ ? scheduler_.rank_m : scheduler_.rank_n;
    const int first = is_b_ ? scheduler_.rank_n * params.cluster_m : scheduler_.rank_m;
#pragma unroll 1
    for (int i = 0; i < load_.sharers; ++i) {
      multicast_mask_ |= 1 << (first + i * (is_b_ ? 1 : params.cluster_m));
    }
  }

  // Called by a whole warp.
  __device__ __forceinline__ void run(sm90::Pipeline pipeline) const {
    int step, end;
    Coord tile = locate(scheduler_.first, step, end);
    if (ptx::elect_one()) {
#pragma unroll 1
      for (int i = 0; i < params_.prefetch; ++i) {
        for_each_box(tile, step + i,
                     [&](int, ptx::TmaCoord at) { ptx::tma_prefetch_to_l2(map_, at); });
      }
    }
    sync_and_launch_dependents(params_);
    if (!ptx::elect_one()) return;
    ptx::pdl_wait();

    for (uint32_t work = scheduler_.first;;) {
#pragma unroll 1
      for (; step < end; ++step, pipeline.advance()) {
        pipeline.producer_acquire();
        ptx::mbarrier_expect_tx(pipeline.full(), load_.bytes);
        for_each_box(tile, step, [&](int offset, ptx::TmaCoord at) {
          if (load_.sharers > 1) {
            ptx::tma_multicast(pipeline.buffer() + offset, map_, at, pipeline.full(),
                               multicast_mask_);
          } else {
            ptx::tma_load(pipeline.buffer() + offset, map_, at, pipeline.full());
          }
        });
      }
      if ((work += scheduler_.stride) >= params_.scheduler.count) break;
      tile = locate(work, step, end);
    }

    if (params_.cluster_size > 1) pipeline.producer_tail();
  }

 private:
  // A tile's origin in the operands. Its stages of K run from `step` to `end`.
  __device__ __forceinline__ Coord locate(uint32_t work, int& step, int& end) const {
    Coord tile = scheduler_.tile<Shape>(params_, work);
    const KSlice slice(params_, tile);
    tile.outer = slice.outer, step = slice.first, end = slice.first + slice.steps;
    return tile;
  }

  // Calls `copy(offset in the stage, coordinates)` for each box of this CTA's share of a stage.
  template <typename Copy>
  __device__ __forceinline__ void for_each_box(const Coord& tile, int step, Copy copy) const {
    const int row = is_b_ ? tile.column : tile.row;
    const int k = step * Shape::kStageK;
    const BoxStep &share = load_.next_share, &next = load_.next_box;
    ptx::TmaCoord at = {load_.transposed ? row : k, (load_.transposed ? k : row) + share_ * share.y,
                        share_ * share.z, tile.inner * load_.inner, tile.outer * load_.outer};
    if (load_.panel_shift) at.z += at.x >> load_.panel_shift, at.x = 0;
    if (Shape::kShifts && !is_b_) at.x += params_.a_skew.start(tile.inner) & ~params_.a_skew.mask;
    int offset = load_.offset + share_ * share.bytes;
    copy(offset, at);
#pragma unroll 1
    for (int box = 1; box < load_.boxes; ++box) {
      offset += next.bytes, at.x += next.x, at.z += next.z;
      copy(offset, at);
    }
  }

  const Params& params_;
  const CUtensorMap& map_;
  const TmaLoad load_;
  const ClusterScheduler scheduler_;
  const bool is_b_;
  int share_;
  uint16_t multicast_mask_ = 0;
};

}  // namespace pmpp::gemm::sm90_general
