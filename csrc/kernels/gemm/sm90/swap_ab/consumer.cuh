// The consumer: a warpgroup that multiplies stages as they fill, in order along K.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "../../../ptx/wgmma.cuh"
#include "ring.cuh"
#include "writer.cuh"

namespace pmpp::gemm::sm90_swap_ab {

template <typename Shape>
class Consumer {
  using Sums = typename Shape::Sums;

 public:
  __device__ __forceinline__ Consumer(const Params& params, Ring ring, int warp)
      : params_(params),
        ring_(ring),
        writer_(params, ring.shared, warp),
        index_(warp / 4),
        weights_(params.ping_pong ? 0 : index_ * params.consumer_bytes),
        tells_(threadIdx.x % 32 >> params.cluster_shift == 0) {}

  // A launch fetches only the start of a kernel ahead, and in a model the rest has left every cache
  // by the next call. Code is laid out in the order of its flow, so the usual epilogue comes at the
  // top of the loop, for the tile before, and the many loops over K come after it.
  __device__ __forceinline__ void run(const Walk<Shape::kGrouped>& walk) {
    const uint32_t count = walk.count(), stride = walk.stride() << params_.ping_pong;
    uint32_t item = walk.first() + (params_.ping_pong ? index_ * walk.stride() : 0);
    Sums sums;
    ptx::undefine(sums);
    Tile tile = {};
    ptx::pdl_wait();
    if constexpr (Shape::kGrouped) writer_.clear_from(walk.grouped_rows());
#pragma unroll 1
    for (uint32_t due[] = {kNothing};;) {
      ptx::pin(due);  // Or the first turn would be peeled off.
      if (due[0] == kUsual) writer_.write_usual(sums, tile);
      if (due[0] != kOther && item >= count) return writer_.close();
      ptx::pin(due);
      if (__builtin_expect(due[0] > kUsual, false)) {
        writer_.write_any(sums, tile);
        due[0] = kNothing;
        continue;
      }
      tile = walk[item];
      writer_.prepare(tile);
      if constexpr (!Shape::kGrouped) tile = tile.uniform();
      if (params_.ping_pong && item != walk.first()) await_turn();
      const bool other_follows = params_.ping_pong && item + walk.stride() < count;
      // Nothing is left to do after the sum, so each of its loops jumps straight back to the top.
      uint32_t next[] = {item + stride, writer_.is_usual() ? kUsual : kOther};
      ptx::pin(next);
      item = next[0], due[0] = next[1];
      sum(sums, tile, other_follows);
    }
  }

 private:
  // The epilogue that the sums are waiting for.
  enum Due : uint32_t { kNothing, kUsual, kOther };

  // In ping-pong the consumers hand the ring over, so one's epilogue runs under the other's
  // products.
  __device__ __forceinline__ void await_turn() {
    ring_.skip((params_.depth + params_.slabs - 1) >> (__ffs(params_.slabs) - 1));
    index_ ? ptx::named_barrier_wait<2>(2 * kWarpgroup)
           : ptx::named_barrier_wait<1>(2 * kWarpgroup);
  }

  __device__ __forceinline__ void hand_over() const {
    index_ ? ptx::named_barrier_signal<1>(2 * kWarpgroup)
           : ptx::named_barrier_signal<2>(2 * kWarpgroup);
  }

  __device__ __forceinline__ void sum(Sums& sums, const Tile& tile, bool other_follows) {
    // Lanes take turns at the blocks. Made anew for each tile, this is not held over the epilogue,
    // and so not spilled.
    const int rank = (threadIdx.x + ring_.stage) & ((1 << params_.cluster_shift) - 1);
    peer_ = ptx::in_block(ring_.shared, rank) - ring_.shared;
    const int width = Shape::kGrouped ? tile.width() : params_.width;
    int slabs = Span(params_, tile).count;
    if constexpr (Shape::kFolds) {
      Sums part = {};
#pragma unroll
      for (float& total : sums) total = 0.f;
#pragma unroll 1
      do {
        const int count = min(slabs, params_.chunk);
        slabs -= count;
        multiply_any(part, width, count, other_follows && slabs == 0);
#pragma unroll
        for (int i = 0; i < Shape::kAccumulators; ++i) sums[i] = __fadd_rn(sums[i], part[i]);
      } while (slabs);
    } else {
      multiply_any(sums, width, slabs, other_follows);
    }
  }

  // The instruction takes its width and layout as constants, so each has a loop of its own. One is
  // found in two rows of tests, by 64 and then by 8, since each far jump may miss the caches.
  // The widest come first: the narrow ones wait for memory anyway.
  template <int kLeast = 8, int kMost = Shape::kMaxTokens, int kStep = 64>
  __device__ __forceinline__ void multiply_any(Sums& sums, int width, int slabs, bool hands_over) {
    constexpr int kEdge = kMost - kStep;
    if constexpr (kLeast == kMost) {
      if (params_.transposed == Transposed::kNeither) {
        return multiply<kMost, false, false>(sums, slabs, hands_over);
      }
      if constexpr (kMost % kPiece == 0 && !Shape::kGrouped) {
        if (params_.transposed == Transposed::kBoth) {
          return multiply<kMost, true, true>(sums, slabs, hands_over);
        }
      }
      multiply<kMost, true, false>(sums, slabs, hands_over);
    } else if constexpr (kEdge < kLeast) {
      multiply_any<kLeast, kMost, 8>(sums, width, slabs, hands_over);
    } else if (__builtin_expect(width > kEdge, false)) {
      multiply_any<kEdge + 8, kMost, 8>(sums, width, slabs, hands_over);
    } else {
      multiply_any<kLeast, kEdge, kStep>(sums, width, slabs, hands_over);
    }
  }

  template <int kWidth, bool kTransposed, bool kTransposedTokens>
  __device__ __forceinline__ void multiply(Sums& sums, int slabs, bool hands_over) {
    uint32_t previous = 0, accumulates = 0;
#pragma unroll 1
    do {
      int count = min(slabs, params_.slabs);
      slabs -= count;
      uint64_t weights = ptx::matrix_descriptor(ring_.data() + weights_, kSlabBytes, 0);
      uint64_t tokens = ptx::matrix_descriptor(ring_.data() + params_.tokens_offset, kSlabBytes,
                                               kTransposedTokens ? params_.tokens_piece_bytes : 0);
      ring_.wait_until_full();
#pragma unroll 1
      do {
        start_slab<kWidth, kTransposed, kTransposedTokens>(sums, weights, tokens, accumulates);
        weights = ptx::advanced(weights, params_.weights_slab_bytes);
        tokens = ptx::advanced(tokens, params_.tokens_slab_bytes);
        accumulates = 1;
      } while (--count);
      // One slab stays in flight, so the tensor cores never wait for this loop.
      ptx::wgmma_wait<1>();
      if (previous) release(previous);
      previous = ring_.empty();
      ring_.advance();
    } while (slabs);
    if (hands_over) hand_over();
    ptx::wgmma_wait<0>();
    release(previous);
    ptx::pin(sums);
  }

  // Four instructions cover a slab. Each moves 32 bytes along a row, or 16 rows if transposed.
  // A piece of fewer than 64 weights is followed by other data, whose sums are never written.
  template <int kWidth, bool kTransposed, bool kTransposedTokens>
  __device__ __forceinline__ void start_slab(Sums& sums, uint64_t weights, uint64_t tokens,
                                             uint32_t accumulates) const {
    ptx::wgmma_begin();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int piece = 0; piece < Shape::kStack; ++piece) {
        const uint64_t first = ptx::advanced(weights, piece * params_.piece_bytes);
        ptx::wgmma<typename Shape::Format::Element, kTransposed, kTransposedTokens>(
            reinterpret_cast<float (&)[kWidth / 2]>(sums[piece * Shape::kPerPiece]),
            ptx::advanced(first, k * (kTransposed ? 16 * kSlabBytes : 32)),
            ptx::advanced(tokens, k * (kTransposedTokens ? 16 * kSlabBytes : 32)),
            k > 0 ? 1 : accumulates);
      }
    }
    ptx::wgmma_commit();
  }

  // Every block of the cluster may have written to the stage, so one lane tells each.
  __device__ __forceinline__ void release(uint32_t empty) const {
    if (tells_) ptx::barrier_arrive(empty + peer_);
  }

  const Params& params_;
  Ring ring_;
  Writer<Shape> writer_;
  const int index_;
  const uint32_t weights_;  // this consumer's, in a stage
  uint32_t peer_;           // from this block's shared memory to that of the block this lane tells
  const bool tells_;
};

}  // namespace pmpp::gemm::sm90_swap_ab
