// A consumer warpgroup: the main loop over the KV tiles, for 64 rows. For each tile it computes the
// scores S = Q Kᵀ, their softmax P, and O += P V.
//
// The softmax of one tile overlaps P V of the tile before. Two consumers also play ping-pong. A
// turn ends just before the exponentials, which then overlap the other's wgmmas and row maxima.
#pragma once

#include "../ptx/pdl.cuh"
#include "../ptx/wgmma.cuh"
#include "epilogue.cuh"

namespace pmpp::attention {

template <typename Shape>
class Consumer {
  using Element = typename Shape::Element;
  static constexpr int kHeadDim = Shape::kHeadDim, kValueDim = Shape::kValueDim,
                       kBlockN = Shape::kBlockN, kRows = Shape::kThreadRows;
  // The K extent of one wgmma, in elements and in bytes.
  static constexpr int kMmaK = 16, kMmaKBytes = kMmaK * sizeof(Element),
                       kPanelSteps = kPanel / kMmaK;
  // Columns of V in one wgmma. ptxas spills around a wider one.
  static constexpr int kMmaN = kHeadDim < 128 ? kHeadDim : 128;

 public:
  __device__ __forceinline__ Consumer(const Params& params, int index)
      : params_(params), index_(index), kv_(Memory<Shape>::kv_pipeline(params)) {}

  __device__ __forceinline__ void run() {
    if (index_ == 1) pass_turn();
    ptx::pdl_wait();
    for (int wave = 0;; ++wave) {
      const Work& work = wait_work(wave);
      if (work.batch < 0) break;
      Epilogue<Shape> epilogue(params_, index_);
      SoftmaxState state[2];
      if (work.begin < work.end) {
        mainloop(work, state, epilogue);
      } else {
#pragma unroll
        for (float& value : acc_o_) value = 0.f;
      }
      epilogue.finish(work, acc_o_, state);
      ptx::mbarrier_arrive(work_pipeline(wave).empty());
    }
  }

 private:
  // Hands each chunk but the last to `epilogue`, and leaves the last in `acc_o_` and `state`.
  __device__ __forceinline__ void mainloop(const Work& work, SoftmaxState (&state)[2],
                                           Epilogue<Shape>& epilogue) {
    const KeyRange range = work;  // A copy in registers, since the loop branches on it.
    int start = range.begin;
    float rescale[kRows];
    load_extents(work);
    wait_q();
    int stage = wait_kv();
    wait_turn();
    issue_qk(stage);
    ptx::wgmma_wait<0>();
    finish_qk(work, range, stage, start);
    online_softmax(acc_s_, params_.scale_log2, state, rescale, [&] { pass_turn(); });
    convert_p();

    bool continues = false;  // whether the tile in P adds to O, and does not start a chunk
    ptx::undefine(acc_o_);
    stage = wait_kv();
    while ((start += kBlockN) < range.end) {
      wait_turn();
      issue_qk(stage);
      const int v_stage = wait_kv();
      issue_pv(v_stage, rescale, continues);
      ptx::wgmma_wait<1>();
      finish_qk(work, range, stage, start);
      const SoftmaxState before[2] = {state[0], state[1]};
      continues = start <= range.origin || ((start - range.origin) & (params_.chunk.divisor - 1));
      if (!continues) state[0] = state[1] = {};
      online_softmax(acc_s_, params_.scale_log2, state, rescale, [&] { pass_turn(); });
      // A row_sum is never negative, so this changes nothing. It makes the next wait depend on the
      // softmax, which ptxas would otherwise schedule after the waits, where it overlaps nothing.
      kv_.phase ^= __any_sync(kAllLanes, state[0].row_sum + state[1].row_sum < 0.f);
      stage = wait_kv();
      finish_pv(v_stage);
      convert_p();
      if (!continues) epilogue.add(acc_o_, before);
    }
    issue_pv(stage, rescale, continues);
    finish_pv(stage);
  }

  __device__ __forceinline__ void load_extents(const Work& work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = Row(params_, work, index_, first_row() + 8 * half).query;
      const Interval keys = keys_of(params_, work, query);
      low_[half] = keys.low, high_[half] = keys.high;
    }
  }

  __device__ __forceinline__ void wait_q() {
    q_.consumer_wait();
    q_.advance();
    if constexpr (Shape::kQueriesInRegisters) {
      const int lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp % 4 * 16 + lane % 16;
#pragma unroll
      for (int step = 0; step < kHeadDim / kMmaK; ++step) {
        const int swizzled = (step % kPanelSteps * 2 + lane / 16) ^ row % 8;
        const int offset =
            (step / kPanelSteps * kBlockM + row) * kRowBytes + swizzled * kVectorBytes;
        ptx::ldmatrix<false>(q_fragments_[step], Memory<Shape>::q(index_) + offset);
      }
    }
  }

  __device__ __forceinline__ int wait_kv() {
    const int stage = kv_.stage;
    kv_.consumer_wait();
    kv_.advance();
    return stage;
  }

  __device__ __forceinline__ uint64_t descriptor_of(int stage) const {
    return ptx::matrix_descriptor(kv_.buffer(stage), kRowBytes, kBlockN * kRowBytes);
  }

  __device__ __forceinline__ void issue_qk(int stage) {
    const uint64_t keys = descriptor_of(stage);
    const uint64_t queries = ptx::matrix_descriptor(Memory<Shape>::q(index_), kRowBytes, 0);
    ptx::undefine(acc_s_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kHeadDim / kMmaK; ++step) {
      const auto at = [&](uint64_t matrix, int rows) {
        return ptx::advance_descriptor(
            matrix, step / kPanelSteps * rows * kRowBytes + step % kPanelSteps * kMmaKBytes);
      };
      if constexpr (Shape::kQueriesInRegisters) {
        ptx::wgmma<Element, false>(acc_s_, q_fragments_[step], at(keys, kBlockN), step > 0);
      } else {
        ptx::wgmma<Element, false, false>(acc_s_, at(queries, kBlockM), at(keys, kBlockN),
                                          step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  // Once S has arrived: releases K, and Q if it is no longer needed, and caps and masks S.
  __device__ __forceinline__ void finish_qk(const Work& work, const KeyRange& range, int stage,
                                            int start) {
    ptx::pin(acc_s_);
    release(kv_.empty(stage));
    if (Shape::kQueriesInRegisters ? start == range.begin : start + kBlockN >= range.end) {
      release(q_.empty());
    }
    if (Shape::kBiased && params_.softcap != 0.f) apply_softcap<kRows>(acc_s_, params_);
    if (start >= range.unmasked_low && start + kBlockN <= range.unmasked_high) return;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      uint32_t inside = visible<kBlockN>(start, low_[row], high_[row]);
      if (__builtin_expect(!work.is_interval, false)) read_mask(work, row, start, inside);
      hide_others(acc_s_, row, inside);
    }
  }

  __device__ __forceinline__ void read_mask(const Work& work, int row, int start,
                                            uint32_t& inside) {
    const int query = Row(params_, work, index_, first_row() + 8 * row).query;
    if (!Shape::kBiased || params_.mask.type == MaskType::kBool) {
      inside = MaskRow<uint8_t>(params_, work, query, start).shown<kBlockN>(inside);
    } else if (params_.mask.type == MaskType::kElement) {
      MaskRow<Element>(params_, work, query, start).add(acc_s_, row, inside);
    } else {
      MaskRow<float>(params_, work, query, start).add(acc_s_, row, inside);
    }
  }

  __device__ __forceinline__ void convert_p() {
#pragma unroll
    for (int i = 0; i < kBlockN / 4; ++i) {
      p_fragments_[i / 4][i % 4] =
          i % 2 >= kRows ? 0 : pack_pair<Element>(acc_s_[2 * i], acc_s_[2 * i + 1]);
    }
  }

  // Rescales O and issues O += P V, or at the start of a chunk issues O = P V.
  __device__ __forceinline__ void issue_pv(int stage, const float (&rescale)[kRows],
                                           bool continues) {
    if (continues) {
#pragma unroll
      for (int i = 0; i < kValueDim / 2; ++i) {
        if (i / 2 % 2 < kRows) acc_o_[i] = __fmul_rn(acc_o_[i], rescale[i / 2 % 2]);
      }
    }
    const uint64_t values = descriptor_of(stage);
    ptx::pin(acc_o_);
#pragma unroll
    for (auto& step : p_fragments_) ptx::pin(step);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kBlockN / kMmaK; ++step) {
#pragma unroll
      for (int column = 0; column < kValueDim; column += kMmaN) {
        const int row = column / kPanel * kBlockN + step * kMmaK;
        ptx::wgmma<Element, true>(
            reinterpret_cast<float (&)[kMmaN / 2]>(acc_o_[column / 2]), p_fragments_[step],
            ptx::advance_descriptor(values, row * kRowBytes), continues || step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_pv(int stage) {
    ptx::wgmma_wait<0>();
    ptx::pin(acc_o_);
    release(kv_.empty(stage));
  }

  __device__ __forceinline__ void wait_turn() const {
    if (Shape::kConsumers > 1 && params_.consumers > 1) sm90::wait_turn(index_);
  }

  __device__ __forceinline__ void pass_turn() const {
    if (Shape::kConsumers > 1 && params_.consumers > 1) sm90::pass_turn(index_);
  }

  const Params& params_;
  const int index_;
  sm90::Pipeline kv_, q_ = q_pipeline();
  int low_[2], high_[2];
  uint32_t q_fragments_[Shape::kQueriesInRegisters ? kHeadDim / kMmaK : 1][4],
      p_fragments_[kBlockN / kMmaK][4];
  float acc_s_[kBlockN / 2], acc_o_[kValueDim / 2];
};

}  // namespace pmpp::attention
