// The producers: one thread for each box of a stage keeps the ring filled through TMA.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "../../../ptx/tma.cuh"
#include "ring.cuh"
#include "walk.cuh"

namespace pmpp::gemm::sm90_swap_ab {

// A lone warp takes several cycles for each instruction, and the whole block waits for its first
// copy. So the plan has worked out all that it can, and the rest is done before the block meets.
template <bool kGrouped>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Params& params, Ring ring, const Feed& feed)
      : params_(params), feed_(feed), ring_(ring) {}

  // Called by a whole warp.
  __device__ __forceinline__ void run(const Walk<kGrouped>& walk) {
    uint32_t item = walk.first();
    if constexpr (!kGrouped) aim(walk[item]);
    turn_ = walk.rank();
    receivers_ = feed_.sharers << (walk.rank() & ~feed_.rank_bits);
    meet(params_);
    if (!ptx::elect_one()) return;
    ptx::pdl_wait();
    if constexpr (kGrouped) {
      if (item >= walk.count()) return;
      aim(walk[item]);
    }
#pragma unroll 1
    for (;; aim(walk[item])) {
      feed_.rank_bits ? load<Copy::kShared>()
      : evicts_first_ ? load<Copy::kEvictedFirst>()
                      : load<Copy::kPlain>();
      if ((item += walk.stride()) >= walk.count()) break;
    }

    // The block must outlive the last arrival that another block makes on its barriers.
    if (params_.cluster_shift == 0) return;
#pragma unroll 1
    for (int i = 0; i < params_.stages; ++i, ring_.advance()) ring_.wait_until_empty();
  }

 private:
  enum class Copy { kPlain, kEvictedFirst, kShared };

  __device__ __forceinline__ void aim(const Tile& tile) {
    const Span span(params_, tile);
    const int row = ((feed_.is_tokens ? tile.row : tile.column) + feed_.first) >> feed_.shift;
    const Move &across = feed_.per_row, &along = feed_.per_slab;
    at_ = {row * across.fast + span.first * along.fast, row * across.slow + span.first * along.slow,
           row * across.chunk + span.first * along.chunk, tile.inner * feed_.inner,
           tile.outer * feed_.outer};
    slabs_ = span.count;
    evicts_first_ = feed_.evicts_first && tile.is_alone;
  }

  template <Copy kCopy>
  __device__ __forceinline__ void load() {
    const CUtensorMap& map = params_.maps[feed_.map];
    const Move along = feed_.per_slab;
    const int step = params_.slabs, bytes = feed_.bytes, offset = feed_.offset;
#pragma unroll 1
    do {
      ring_.wait_until_empty();
      if constexpr (kCopy == Copy::kShared) {
        if ((turn_ & feed_.rank_bits) == 0) {
          ptx::tma_multicast(ring_.data() + offset, map, at_, ring_.full(), receivers_);
        }
        turn_ += feed_.turn_step;
      } else if constexpr (kCopy == Copy::kEvictedFirst) {
        ptx::tma_load_once(ring_.data() + offset, map, at_, ring_.full());
      } else {
        ptx::tma_load(ring_.data() + offset, map, at_, ring_.full());
      }
      ptx::barrier_expect(ring_.full(), bytes);
      at_.fast += step * along.fast, at_.slow += step * along.slow, at_.chunk += step * along.chunk;
      ring_.advance();
    } while ((slabs_ -= step) > 0);
  }

  const Params& params_;
  const Feed& feed_;
  Ring ring_;
  ptx::Corner at_;
  int slabs_;  // left of the tile
  bool evicts_first_;
  uint32_t turn_;
  uint16_t receivers_;
};

}  // namespace pmpp::gemm::sm90_swap_ab
