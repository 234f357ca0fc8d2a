// A warpgroup that takes 64 rows through their keys.
//
// While it weighs one tile's scores, the tensor cores add the tile before to its sums. Two
// consumers take turns to issue products, so that one's softmax also hides behind the other's.
#pragma once

#include "../ptx/pdl.cuh"
#include "../ptx/wgmma_registers.cuh"
#include "total.cuh"

namespace pmpp::attention {

template <typename Shape>
class Consumer {
  using Element = typename Shape::Element;
  static constexpr int kWidth = Shape::kWidth, kTile = Shape::kTile;
  // Terms in one instruction's sum, and their bytes in a row.
  static constexpr int kStep = 16, kStepBytes = kStep * sizeof(Element),
                       kPanelSteps = kPanel / kStep;
  // Columns of values in one instruction. The assembler spills around a wider one.
  static constexpr int kSpan = kWidth < 128 ? kWidth : 128;

 public:
  __device__ __forceinline__ Consumer(const Params& params, int index)
      : params_(params), index_(index) {}

  __device__ __forceinline__ void run() {
    if (index_ == 1) pass_turn();
    ptx::pdl_wait();
    for (int round = 0; item_of(round) < params_.items; ++round) {
      const Work& work = await_work(round);
      Total<Shape> total(params_, index_);
      State state[2];
      if (work.begin < work.end) {
        attend(work, state, total);
      } else {
#pragma unroll
        for (float& sum : sums_) sum = 0.f;
      }
      total.finish(work, sums_, state);
      ptx::barrier_arrive_locally(address_of(&control().work_empty[round % 2]));
    }
  }

 private:
  // Leaves the last chunk in `sums_` and `state`.
  __device__ __forceinline__ void attend(const Work& work, State (&state)[2], Total<Shape>& total) {
    const Range range = work;  // In registers: the loop branches on it.
    int start = range.begin;
    float decay[2];
    find_extents(work);
    take_queries();
    int slot = await_tile();
    await_turn();
    start_scores(slot);
    pass_turn();
    ptx::wgmma_wait<0>();
    end_scores(work, range, slot, start);
    weigh(scores_, params_.scale, state, decay);
    round_weights();

    bool continues = false;
    ptx::undefine(sums_);
    slot = await_tile();
    while ((start += kTile) < range.end) {
      await_turn();
      start_scores(slot);
      const int value_slot = await_tile();
      start_sums(value_slot, decay, continues);
      pass_turn();
      ptx::wgmma_wait<1>();
      end_scores(work, range, slot, start);
      const State before[2] = {state[0], state[1]};
      continues = start <= range.origin || ((start - range.origin) & params_.chunk_mask);
      if (!continues) state[0] = state[1] = {};
      weigh(scores_, params_.scale, state, decay);
      // No weight is negative. Asking keeps the assembler from putting the softmax after the waits.
      cursor_.parity ^= __any_sync(kAllLanes, state[0].weight + state[1].weight < 0.f);
      slot = await_tile();
      end_sums(value_slot);
      round_weights();
      if (!continues) total.add(sums_, before);
    }
    start_sums(slot, decay, continues);
    end_sums(slot);
  }

  __device__ __forceinline__ void find_extents(const Work& work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = Row(params_, work, index_, first_row() + 8 * half).query;
      low_[half] = 0;
      high_[half] = params_.is_causal ? min(params_.keys, query + 1) : params_.keys;
      if (params_.mask.type != MaskType::kNone) {
        const Extents& extents = params_.extents;
        const Extent extent = extent_of(extents, matrix_of(extents, work.batch, work.head), query);
        low_[half] = extent.low, high_[half] = extent.high;
      }
    }
  }

  __device__ __forceinline__ void take_queries() {
    ptx::barrier_wait(address_of(&control().queries_full), queries_parity_);
    queries_parity_ ^= 1;
    if constexpr (Shape::kQueriesInRegisters) {
      const int lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp % 4 * 16 + lane % 16;
#pragma unroll
      for (int step = 0; step < kWidth / kStep; ++step) {
        const int swizzled = (step % kPanelSteps * 2 + lane / 16) ^ row % 8;
        const int offset = (step / kPanelSteps * kRows + row) * kRowBytes + swizzled * kVectorBytes;
        ptx::load_matrices<false>(queries_[step], Memory<Shape>::queries(index_) + offset);
      }
    }
  }

  __device__ __forceinline__ int await_tile() {
    const int slot = cursor_.slot;
    ptx::barrier_wait(address_of(&control().tile_full[slot]), cursor_.parity);
    cursor_.advance(params_);
    return slot;
  }

  __device__ __forceinline__ uint64_t descriptor_of(int slot) const {
    return ptx::matrix_descriptor(Memory<Shape>::tile(params_, slot), kRowBytes, kTile * kRowBytes);
  }

  __device__ __forceinline__ void start_scores(int slot) {
    const uint64_t keys = descriptor_of(slot);
    const uint64_t queries = ptx::matrix_descriptor(Memory<Shape>::queries(index_), kRowBytes, 0);
    ptx::undefine(scores_);
    ptx::wgmma_begin();
#pragma unroll
    for (int step = 0; step < kWidth / kStep; ++step) {
      const auto at = [&](uint64_t matrix, int rows) {
        return ptx::advanced(
            matrix, step / kPanelSteps * rows * kRowBytes + step % kPanelSteps * kStepBytes);
      };
      if constexpr (Shape::kQueriesInRegisters) {
        ptx::wgmma<Element, false>(scores_, queries_[step], at(keys, kTile), step > 0);
      } else {
        ptx::wgmma<Element, false, false>(scores_, at(queries, kRows), at(keys, kTile), step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void end_scores(const Work& work, const Range& range, int slot,
                                             int start) {
    ptx::pin(scores_);
    release(control().tile_empty[slot]);
    if (Shape::kQueriesInRegisters ? start == range.begin : start + kTile >= range.end) {
      release(control().queries_empty);
    }
    if (start >= range.all_low && start + kTile <= range.all_high) return;
    if (work.is_plain) return hide_outside(scores_, start, low_, high_);
    const int query[] = {Row(params_, work, index_, first_row()).query,
                         Row(params_, work, index_, first_row() + 8).query};
    add_mask<Element>(scores_, params_, work.batch, work.head, query, start, low_, high_);
  }

  __device__ __forceinline__ void round_weights() {
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i) {
      weights_[i / 4][i % 4] = rounded_pair<Element>(scores_[2 * i], scores_[2 * i + 1]);
    }
  }

  // Starts to add the weighted values to the sums, or to zero.
  __device__ __forceinline__ void start_sums(int slot, const float (&decay)[2], bool continues) {
    if (continues) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums_[i] = __fmul_rn(sums_[i], decay[i / 2 % 2]);
    }
    const uint64_t values = descriptor_of(slot);
    ptx::pin(sums_);
#pragma unroll
    for (auto& step : weights_) ptx::pin(step);
    ptx::wgmma_begin();
#pragma unroll
    for (int step = 0; step < kTile / kStep; ++step) {
#pragma unroll
      for (int column = 0; column < kWidth; column += kSpan) {
        const int row = column / kPanel * kTile + step * kStep;
        ptx::wgmma<Element, true>(reinterpret_cast<float (&)[kSpan / 2]>(sums_[column / 2]),
                                  weights_[step], ptx::advanced(values, row * kRowBytes),
                                  continues || step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void end_sums(int slot) {
    ptx::wgmma_wait<0>();
    ptx::pin(sums_);
    release(control().tile_empty[slot]);
  }

  __device__ __forceinline__ void await_turn() const {
    if (Shape::kConsumers == 1 || params_.consumers == 1) return;
    index_ ? ptx::named_barrier_wait<2>(2 * kWarpgroup)
           : ptx::named_barrier_wait<1>(2 * kWarpgroup);
  }

  __device__ __forceinline__ void pass_turn() const {
    if (Shape::kConsumers == 1 || params_.consumers == 1) return;
    index_ ? ptx::named_barrier_signal<1>(2 * kWarpgroup)
           : ptx::named_barrier_signal<2>(2 * kWarpgroup);
  }

  const Params& params_;
  const int index_;
  Cursor cursor_;
  uint32_t queries_parity_ = 0;
  int low_[2], high_[2];
  uint32_t queries_[Shape::kQueriesInRegisters ? kWidth / kStep : 1][4], weights_[kTile / kStep][4];
  float scores_[kTile / 2], sums_[kWidth / 2];
};

}  // namespace pmpp::attention
