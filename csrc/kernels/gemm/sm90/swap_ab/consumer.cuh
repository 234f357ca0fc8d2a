// A consumer warpgroup: its loop over the tiles, and the main loops over K.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "../../../ptx/wgmma.cuh"
#include "epilogue.cuh"

namespace pmpp::gemm::sm90_swap_ab {

template <typename Shape>
class Consumer {
  using Accumulators = typename Shape::Accumulators;

 public:
  __device__ __forceinline__ Consumer(const Params& params, sm90::Pipeline pipeline, int warp)
      : params_(params),
        pipeline_(pipeline),
        epilogue_(params, pipeline.barriers, warp),
        index_(warp / 4),
        weights_(params.ping_pong ? 0 : index_ * params.consumer_bytes),
        signals_(threadIdx.x % 32 >> params.cluster_shift == 0) {}

  // This loop is shaped for the instruction cache. A launch prefetches only the start of a kernel,
  // and in a model the rest has left every cache by the next call. ptxas lays code out in the order
  // of its flow, so the usual epilogue stands at the top of the loop, where it stores the tile
  // before, and the many main loops come after it.
  __device__ __forceinline__ void run(const ClusterScheduler<Shape>& scheduler) {
    const uint32_t count = scheduler.count(), stride = scheduler.stride() << params_.ping_pong;
    uint32_t work = scheduler.first() + (params_.ping_pong ? index_ * scheduler.stride() : 0);
    Accumulators acc;
    ptx::undefine(acc);
    Tile tile = {};
    ptx::pdl_wait();
    if constexpr (Shape::kGrouped) epilogue_.clear_from(scheduler.grouped_rows());
#pragma unroll 1
    for (uint32_t pending[] = {kNothing};;) {
      ptx::pin(pending);  // Keeps the compiler from peeling off the first iteration.
      if (pending[0] == kUsual) epilogue_.write_usual(acc, tile);
      if (pending[0] != kOther && work >= count) return epilogue_.close();
      ptx::pin(pending);
      if (!Shape::kJoined && __builtin_expect(pending[0] > kUsual, false)) {
        epilogue_.write_any(acc, tile);
        pending[0] = kNothing;
        continue;
      }
      tile = scheduler[work];
      epilogue_.prepare(tile);
      if constexpr (!Shape::kGrouped) tile = tile.uniform();
      if (params_.ping_pong && work != scheduler.first()) wait_turn();
      const bool other_follows = params_.ping_pong && work + scheduler.stride() < count;
      // The next iteration's state is set first, so that each main loop ends in a jump to the top.
      uint32_t next[] = {work + stride, epilogue_.is_usual() ? kUsual : kOther};
      ptx::pin(next);
      work = next[0], pending[0] = next[1];
      multiply_tile(acc, tile, other_follows);
    }
  }

 private:
  // The epilogue that the accumulators are waiting for.
  enum Pending : uint32_t { kNothing, kUsual, kOther };

  // In ping-pong, passes over the stages of the other consumer's tile and waits for it to end.
  __device__ __forceinline__ void wait_turn() {
    const int per_stage = params_.stage_k_blocks;
    pipeline_.skip((params_.k_blocks + per_stage - 1) >> (__ffs(per_stage) - 1));
    sm90::wait_turn(index_);
  }

  __device__ __forceinline__ void multiply_tile(Accumulators& acc, const Tile& tile,
                                                bool other_follows) {
    // Each of the first lanes signals one CTA of the cluster. Adding the stage only permutes them,
    // but makes the compiler recompute the address for each tile, so that it holds no register
    // during the epilogue.
    const int rank = (threadIdx.x + pipeline_.stage) & ((1 << params_.cluster_shift) - 1);
    peer_ = ptx::map_to_cta(pipeline_.barriers, rank) - pipeline_.barriers;
    const int width = Shape::kGrouped ? tile.width() : params_.width;
    int k_blocks = KSlice(params_, tile).count;
    if constexpr (Shape::kReducesInCta) {
      Accumulators chunk_acc = {};
#pragma unroll
      for (float& total : acc) total = 0.f;
#pragma unroll 1
      do {
        const int count = min(k_blocks, params_.chunk_k_blocks);
        k_blocks -= count;
        dispatch_mainloop(chunk_acc, width, count, other_follows && k_blocks == 0);
#pragma unroll
        for (int i = 0; i < Shape::kAccumulators; ++i) acc[i] = __fadd_rn(acc[i], chunk_acc[i]);
      } while (k_blocks);
    } else {
      dispatch_mainloop(acc, width, k_blocks, other_follows);
    }
  }

  // wgmma takes its N and its layouts as immediates, so each has a main loop of its own. This
  // dispatches to it in two rows of tests, by 64 tokens and then by 8, since each far jump may miss
  // the instruction cache. The widest come first: the narrow ones wait for memory anyway.
  template <int kMin = 8, int kMax = Shape::kMaxTokens, int kStep = 64>
  __device__ __forceinline__ void dispatch_mainloop(Accumulators& acc, int width, int k_blocks,
                                                    bool passes_turn) {
    constexpr int kEdge = kMax - kStep;
    if constexpr (kMin == kMax) {
      if (Shape::kJoined || params_.transposed == Transposed::kNeither) {
        return mainloop<kMax, false, false>(acc, k_blocks, passes_turn);
      }
      if constexpr (kMax % kAtomWeights == 0 && Shape::kIsDense) {
        if (params_.transposed == Transposed::kBoth) {
          return mainloop<kMax, true, true>(acc, k_blocks, passes_turn);
        }
      }
      mainloop<kMax, true, false>(acc, k_blocks, passes_turn);
    } else if constexpr (kEdge < kMin) {
      dispatch_mainloop<kMin, kMax, 8>(acc, width, k_blocks, passes_turn);
    } else if (__builtin_expect(width > kEdge, false)) {
      dispatch_mainloop<kEdge + 8, kMax, 8>(acc, width, k_blocks, passes_turn);
    } else {
      dispatch_mainloop<kMin, kEdge, kStep>(acc, width, k_blocks, passes_turn);
    }
  }

  template <int kWidth, bool kTransposed, bool kTransposedTokens>
  __device__ __forceinline__ void mainloop(Accumulators& acc, int k_blocks, bool passes_turn) {
    uint32_t previous = 0, accumulates = 0;
#pragma unroll 1
    do {
      int count = min(k_blocks, params_.stage_k_blocks);
      k_blocks -= count;
      uint64_t weights = ptx::matrix_descriptor(pipeline_.buffer() + weights_, kBlockKBytes, 0);
      uint64_t tokens =
          ptx::matrix_descriptor(pipeline_.buffer() + params_.tokens_offset, kBlockKBytes,
                                 kTransposedTokens ? params_.tokens_panel_bytes : 0);
      pipeline_.consumer_wait();
#pragma unroll 1
      do {
        issue_k_block<kWidth, kTransposed, kTransposedTokens>(acc, weights, tokens, accumulates);
        weights = ptx::advance_descriptor(weights, params_.weights_k_block_bytes);
        tokens = ptx::advance_descriptor(tokens, params_.tokens_k_block_bytes);
        accumulates = 1;
      } while (--count);
      // One k_block stays in flight, so the tensor cores never wait for this loop.
      ptx::wgmma_wait<1>();
      if (previous) release(previous);
      previous = pipeline_.empty();
      pipeline_.advance();
    } while (k_blocks);
    if (passes_turn) sm90::pass_turn(index_);
    ptx::wgmma_wait<0>();
    release(previous);
    ptx::pin(acc);
  }

  // Four wgmmas cover a k_block. From one to the next, a descriptor moves 32 bytes along a row, or
  // 16 rows if the operand is MN-major. An atom of fewer than 64 weights is followed by other data,
  // whose results are never stored.
  template <int kWidth, bool kTransposed, bool kTransposedTokens>
  __device__ __forceinline__ void issue_k_block(Accumulators& acc, uint64_t weights,
                                                uint64_t tokens, uint32_t accumulates) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int atom = 0; atom < Shape::kAtoms; ++atom) {
        const uint64_t first = ptx::advance_descriptor(weights, atom * params_.atom_bytes);
        ptx::wgmma<typename Shape::Format::Element, kTransposed, kTransposedTokens>(
            reinterpret_cast<float (&)[kWidth / 2]>(acc[atom * Shape::kPerAtom]),
            ptx::advance_descriptor(first, k * (kTransposed ? 16 * kBlockKBytes : 32)),
            ptx::advance_descriptor(tokens, k * (kTransposedTokens ? 16 * kBlockKBytes : 32)),
            k > 0 ? 1 : accumulates);
      }
    }
    ptx::wgmma_commit();
  }

  // Any CTA of the cluster may have multicast into the stage, so one lane arrives at each one's
  // mbarrier.
  __device__ __forceinline__ void release(uint32_t empty) const {
    if (signals_) ptx::mbarrier_arrive_cluster(empty + peer_);
  }

  const Params& params_;
  sm90::Pipeline pipeline_;
  Epilogue<Shape> epilogue_;
  const int index_;
  const uint32_t weights_;  // this consumer's, in a stage
  uint32_t peer_;  // from this CTA's shared memory to that of the CTA that this lane signals
  const bool signals_;
};

}  // namespace pmpp::gemm::sm90_swap_ab
