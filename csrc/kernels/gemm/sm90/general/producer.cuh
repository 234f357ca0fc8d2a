// The producer: one thread for each operand keeps the ring filled through TMA.
#pragma once

#include "../../../ptx/tma.cuh"
#include "pipeline.cuh"

namespace pmpp::gemm::sm90_general {

template <typename Shape>
class Producer {
 public:
  // `operand` is 0 for a and 1 for b.
  __device__ __forceinline__ Producer(const Params& params, int operand)
      : params_(params),
        map_(params.maps[operand]),
        feed_(params.feeds[operand]),
        walk_(params),
        is_b_(operand) {
    // Blocks in one row of the cluster share a, and those in one column share b.
    share_ = is_b_ ? walk_.down : walk_.across;
    const int first = is_b_ ? walk_.across * params.cluster_rows : walk_.down;
#pragma unroll 1
    for (int i = 0; i < feed_.sharers; ++i) {
      receivers_ |= 1 << (first + i * (is_b_ ? 1 : params.cluster_rows));
    }
  }

  // Called by a whole warp.
  __device__ __forceinline__ void run(Ring ring) const {
    int step, end;
    Place tile = locate(walk_.first, step, end);
    if (ptx::elect_one()) {
#pragma unroll 1
      for (int i = 0; i < params_.prefetch; ++i) {
        for_each_box(tile, step + i,
                     [&](int, ptx::Corner at) { ptx::tma_prefetch_to_l2(map_, at); });
      }
    }
    meet(params_);
    if (!ptx::elect_one()) return;
    ptx::pdl_wait();

    for (uint32_t item = walk_.first;;) {
#pragma unroll 1
      for (; step < end; ++step, ring.advance()) {
        ring.wait_until_empty();
        ptx::barrier_expect(ring.full(), feed_.bytes);
        for_each_box(tile, step, [&](int offset, ptx::Corner at) {
          if (feed_.sharers > 1) {
            ptx::tma_multicast(ring.data() + offset, map_, at, ring.full(), receivers_);
          } else {
            ptx::tma_load(ring.data() + offset, map_, at, ring.full());
          }
        });
      }
      if ((item += walk_.stride) >= params_.schedule.count) break;
      tile = locate(item, step, end);
    }

    // The block must outlive the last arrival that another block makes on its barriers.
    if (params_.cluster_size == 1) return;
#pragma unroll 1
    for (int i = 0; i < params_.stages; ++i, ring.advance()) ring.wait_until_empty();
  }

 private:
  // The corner of a tile in the operands, and the stages of K from `step` to `end` that it sums.
  __device__ __forceinline__ Place locate(uint32_t item, int& step, int& end) const {
    Place tile = walk_.tile<Shape>(params_, item);
    const Span span(params_, tile);
    tile.outer = span.outer, step = span.first, end = span.first + span.steps;
    return tile;
  }

  // Calls `copy(offset in the stage, corner)` for this block's share of one stage.
  template <typename Copy>
  __device__ __forceinline__ void for_each_box(const Place& tile, int step, Copy copy) const {
    const int row = is_b_ ? tile.column : tile.row;
    const int k = step * Shape::kStageDepth;
    const Move &share = feed_.next_share, &next = feed_.next_box;
    ptx::Corner at = {feed_.transposed ? row : k,
                      (feed_.transposed ? k : row) + share_ * share.slow, share_ * share.chunk,
                      tile.inner * feed_.inner, tile.outer * feed_.outer};
    if (feed_.chunk_shift) at.chunk += at.fast >> feed_.chunk_shift, at.fast = 0;
    if (Shape::kShifts && !is_b_)
      at.fast += params_.a_skew.start(tile.inner) & ~params_.a_skew.mask;
    int offset = feed_.offset + share_ * share.bytes;
    copy(offset, at);
#pragma unroll 1
    for (int box = 1; box < feed_.boxes; ++box) {
      offset += next.bytes, at.fast += next.fast, at.chunk += next.chunk;
      copy(offset, at);
    }
  }

  const Params& params_;
  const CUtensorMap& map_;
  const Feed feed_;
  const Walk walk_;
  const bool is_b_;
  int share_;
  uint16_t receivers_ = 0;
};

}  // namespace pmpp::gemm::sm90_general
