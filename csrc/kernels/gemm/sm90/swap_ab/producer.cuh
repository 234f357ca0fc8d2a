// A producer: one thread that loads one box of each stage through TMA.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "../../../ptx/tma.cuh"
#include "tile_scheduler.cuh"

namespace pmpp::gemm::sm90_swap_ab {

// A lone warp takes several cycles for each instruction, and the whole CTA waits for its first
// load. So the planner computes all that it can, and the rest is done before the CTA synchronizes.
template <typename Shape>
class Producer {
  static constexpr bool kGrouped = Shape::kGrouped;

 public:
  __device__ __forceinline__ Producer(const Params& params, sm90::Pipeline pipeline,
                                      const TmaLoad& load)
      : params_(params), load_(load), pipeline_(pipeline) {}

  // Called by a whole warp.
  __device__ __forceinline__ void run(const ClusterScheduler<Shape>& scheduler) {
    uint32_t work = scheduler.first();
    if constexpr (!kGrouped) start_tile(scheduler[work]);
    turn_ = scheduler.rank();
    multicast_mask_ = load_.sharers << (scheduler.rank() & ~load_.rank_bits);
    sm90::sync_after_init(params_.cluster_shift);
    if (!ptx::elect_one()) return;
    ptx::pdl_wait();
    if constexpr (kGrouped) {
      if (work >= scheduler.count()) return;
      start_tile(scheduler[work]);
    }
#pragma unroll 1
    for (;; start_tile(scheduler[work])) {
      load_.rank_bits ? load_tile<Copy::kMulticast>()
      : evicts_first_ ? load_tile<Copy::kEvictFirst>()
                      : load_tile<Copy::kPlain>();
      if ((work += scheduler.stride()) >= scheduler.count()) break;
    }

    if (params_.cluster_shift) pipeline_.producer_tail();
  }

 private:
  enum class Copy { kPlain, kEvictFirst, kMulticast };

  __device__ __forceinline__ void start_tile(const Tile& tile) {
    const KSlice slice(params_, tile);
    const int row = ((load_.is_tokens ? tile.row : tile.column) + load_.first) >> load_.shift;
    const BoxStep &per_row = load_.per_row, &per_k_block = load_.per_k_block;
    coord_ = {row * per_row.x + slice.first * per_k_block.x,
              row * per_row.y + slice.first * per_k_block.y,
              row * per_row.z + slice.first * per_k_block.z, tile.inner * load_.inner,
              tile.outer * load_.outer};
    k_blocks_ = slice.count, product_ = tile.inner;
    evicts_first_ = load_.evicts_first && tile.is_only_reader;
  }

  template <Copy kCopy>
  __device__ __forceinline__ void load_tile() {
    const CUtensorMap& map = Shape::kJoined && !load_.is_tokens ? joined(params_).weights[product_]
                                                                : params_.maps[load_.map];
    const BoxStep per_k_block = load_.per_k_block;
    const int step = params_.stage_k_blocks, bytes = load_.bytes, offset = load_.offset;
#pragma unroll 1
    do {
      pipeline_.producer_acquire();
      if constexpr (kCopy == Copy::kMulticast) {
        if ((turn_ & load_.rank_bits) == 0) {
          ptx::tma_multicast(pipeline_.buffer() + offset, map, coord_, pipeline_.full(),
                             multicast_mask_);
        }
        turn_ += load_.turn_step;
      } else if constexpr (kCopy == Copy::kEvictFirst) {
        ptx::tma_load_evict_first(pipeline_.buffer() + offset, map, coord_, pipeline_.full());
      } else {
        ptx::tma_load(pipeline_.buffer() + offset, map, coord_, pipeline_.full());
      }
      ptx::mbarrier_expect_tx(pipeline_.full(), bytes);
      coord_.x += step * per_k_block.x;
      coord_.y += step * per_k_block.y;
      coord_.z += step * per_k_block.z;
      pipeline_.advance();
    } while ((k_blocks_ -= step) > 0);
  }

  const Params& params_;
  const TmaLoad& load_;
  sm90::Pipeline pipeline_;
  ptx::TmaCoord coord_;
  int k_blocks_;  // that remain of the tile
  int product_;   // of a joined launch
  bool evicts_first_;
  uint32_t turn_;
  uint16_t multicast_mask_;
};

}  // namespace pmpp::gemm::sm90_swap_ab
