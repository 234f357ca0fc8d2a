// A consumer warpgroup: the main loop over the streamed tiles, for 64 rows, and the epilogue.
//
// For each tile it computes S = Q Kᵀ and dP = dO Vᵀ, and from them P and dS. It then adds dS K to
// dQ, or in the pass of the keys dSᵀ Q to dK and Pᵀ dO to dV. The two consumers play ping-pong, so
// that the exponentials of one overlap the other's wgmmas.
#pragma once

#include "../../ptx/mma.cuh"
#include "../../ptx/wgmma.cuh"
#include "scores.cuh"

namespace pmpp::attention::backward {

template <typename Shape>
class Consumer {
  using Element = typename Shape::Element;
  using Memory = SharedMemory<Shape>;
  static constexpr bool kOfKeys = Shape::kOfKeys, kOwnInRegisters = Shape::kOwnInRegisters;
  static constexpr int kHeadDim = Shape::kHeadDim, kBlockN = Shape::kBlockN;
  static constexpr int kBlockRows = Shape::kBlockRows, kColumns = Shape::kConsumerColumns;
  // The K extent of one wgmma, and the wgmmas in a panel.
  static constexpr int kMmaK = 16, kPanelSteps = kPanel / kMmaK;

 public:
  __device__ __forceinline__ Consumer(const Params& params, int index)
      : params_(params), index_(index) {}

  __device__ __forceinline__ void run() {
    if (index_ == 1) sm90::pass_turn(index_);
    for (;; own_.advance()) {
      own_.consumer_wait();
      work_ = Memory::get().work[own_.stage];
      // The shuffle tells the compiler that the main loop's branches are uniform.
      work_.count = __shfl_sync(kAllLanes, work_.count, 0);
      if (work_.count < 0) return;
#pragma unroll
      for (auto& gradient : gradients_) {
#pragma unroll
        for (float& value : gradient) value = 0.f;
      }
      work_.count ? mainloop() : ptx::mbarrier_arrive(own_.empty());
      store();
    }
  }

 private:
  // Which rows of the CTA's block the consumer takes, and which columns of their gradients.
  __device__ __forceinline__ int row_tile() const { return Shape::kIsWide ? 0 : index_; }
  __device__ __forceinline__ int first_column() const {
    return Shape::kIsWide ? index_ * kColumns : 0;
  }

  // The first of the thread's two rows, within the CTA's block.
  __device__ __forceinline__ int first_row() const {
    return row_tile() * kTileRows + threadIdx.x / kWarp % 4 * kWarpRows + threadIdx.x % kWarp / 4;
  }

  __device__ __forceinline__ void mainloop() {
    read_own();
    int stage = wait_streamed();
    sm90::wait_turn(index_);
    issue_scores<0>(scores_.s, stage);
    issue_scores<1>(scores_.dp, stage);
    sm90::pass_turn(index_);
    ptx::wgmma_wait<0>();
    while (true) {
      differentiate(stage);
      if (work_.count == 0) break;
      const int next = wait_streamed();
      sm90::wait_turn(index_);
      issue_gradients(stage);
      issue_scores<0>(scores_.s, next);
      // dP takes the registers of P and dS, which are free once S is all that is left to do.
      ptx::wgmma_wait<1>();
      issue_scores<1>(scores_.dp, next);
      sm90::pass_turn(index_);
      finish_gradients(stage);
      ptx::wgmma_wait<0>();
      stage = next;
    }
    issue_gradients(stage);
    ptx::wgmma_wait<0>();
    finish_gradients(stage);
  }

  __device__ __forceinline__ void read_own() {
    if constexpr (kOfKeys) {
      scores_.key = work_.row + first_row();
    } else {
      const QueryTile& tile = Memory::get().queries[own_.stage][row_tile()];
      QueryPair& own = scores_.own;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row() % kTileRows + 8 * half, at = row % 2;
        const QueryPair& pair = tile.pairs[row / 2];
        own.lse[half] = pair.lse[at], own.delta[half] = pair.delta[at];
        own.low[half] = pair.low[at], own.count[half] = pair.count[at];
        own.threshold[half] = pair.threshold[at], own.is_absorbed[half] = pair.is_absorbed[at];
      }
      unmasked_low_ = tile.unmasked_low, unmasked_high_ = tile.unmasked_high;
      has_entries_ = __any_sync(kAllLanes, tile.has_entries);
    }
    if constexpr (kOwnInRegisters) {
      const int lane = threadIdx.x % kWarp, row = (first_row() & -kWarpRows) + lane % kWarpRows;
#pragma unroll
      for (int step = 0; step < 2 * kHeadDim / kMmaK; ++step) {
        const int swizzled = (step % kPanelSteps * 2 + lane / 16) ^ row % 8;
        const int offset =
            (step / kPanelSteps * kBlockRows + row) * kRowBytes + swizzled * kVectorBytes;
        ptx::ldmatrix<false>(own_fragments_[step], own_.buffer() + offset);
      }
    }
  }

  __device__ __forceinline__ int wait_streamed() {
    // The shuffle lets the compiler keep the stage's descriptors in uniform registers.
    const int stage = __shfl_sync(kAllLanes, streamed_.stage, 0);
    streamed_.consumer_wait();
    streamed_.advance();
    if constexpr (Shape::kIsGeneral) fetch_mask(stage);
    return stage;
  }

  __device__ __forceinline__ char* mask_memory() const {
    return Memory::get().masks[threadIdx.x / kWarp % kConsumerWarps];
  }

  __device__ __forceinline__ void fetch_mask(int stage) {
    const int own = work_.row + (first_row() & -kWarpRows);
    int head = work_.head, query = own, key = work_.begin;
    if constexpr (kOfKeys) {
      const QueryTile& tile = Memory::get().queries[stage][0];
      head = tile.head, query = tile.first_query, key = own;
      has_entries_ = __any_sync(kAllLanes, tile.has_entries);
    }
    if (!has_entries_) return;
    const Mask& mask = params_.mask;
    with_entries<Element>(mask, [&](auto* entries) {
      entries += work_.batch * mask.batch + head * mask.head;
      mask_.fetch(params_, entries, query, key, Memory::address(mask_memory()));
    });
  }

  __device__ __forceinline__ uint64_t streamed_matrix(int stage, int matrix) const {
    return ptx::matrix_descriptor(streamed_.buffer(stage) + matrix * Shape::kStreamedBytes,
                                  kRowBytes, kBlockN * kRowBytes);
  }

  // Multiplies the first or the second matrices of the own and the streamed stage: S, or dP.
  template <int kMatrix>
  __device__ __forceinline__ void issue_scores(float (&product)[kBlockN / 2], int stage) {
    const uint64_t streamed = streamed_matrix(stage, kMatrix);
    const uint64_t own = ptx::matrix_descriptor(
        own_.buffer() + kMatrix * Shape::kOwnBytes + row_tile() * kTileRows * kRowBytes, kRowBytes,
        0);
    ptx::undefine(product);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kHeadDim / kMmaK; ++step) {
      const auto at = [&](uint64_t matrix, int rows) {
        return ptx::advance_descriptor(matrix, step / kPanelSteps * rows * kRowBytes +
                                                   step % kPanelSteps * kMmaK * sizeof(Element));
      };
      if constexpr (kOwnInRegisters) {
        ptx::wgmma<Element, false>(product, own_fragments_[kMatrix * kHeadDim / kMmaK + step],
                                   at(streamed, kBlockN), step > 0);
      } else {
        ptx::wgmma<Element, false, false>(product, at(own, kBlockRows), at(streamed, kBlockN),
                                          step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  // Once S and dP have arrived, turns them into the operands of the next products.
  __device__ __forceinline__ void differentiate(int stage) {
    ptx::pin(scores_.s), ptx::pin(scores_.dp);
    if (--work_.count == 0) ptx::mbarrier_arrive(own_.empty());
    bool is_masked = false;
    if constexpr (kOfKeys) {
      scores_.tiles = Memory::get().queries[stage];
      const int first_key = scores_.key & -kWarpRows;
#pragma unroll
      for (const QueryTile& tile : Memory::get().queries[stage]) {
        is_masked |= first_key<tile.unmasked_low | first_key + kWarpRows> tile.unmasked_high;
      }
    } else {
      is_masked = work_.begin<unmasked_low_ | work_.begin + kBlockN> unmasked_high_;
      scores_.key = work_.begin + threadIdx.x % 4 * 2, work_.begin += kBlockN;
    }

    const bool has_cap = Shape::kIsGeneral && params_.cap != 0.f;
    if (!__any_sync(kAllLanes, is_masked || has_cap)) {
      scores_.template differentiate<false>(params_);
      pack();
      return;
    }
    if (scores_.warp_sees_non_finite()) {
      zero_non_finite<Element>(Memory::get().streamed[stage][0], streamed_.stage_bytes);
    }
    if (has_cap) scores_.apply_soft_cap(params_);
    if (Shape::kIsGeneral && has_entries_) {
      mask_.wait();
      with_entries<Element>(params_.mask, [&](auto* entries) {
        scores_.template apply_mask<std::decay_t<decltype(*entries)>>(params_, mask_,
                                                                      mask_memory());
      });
    }
    scores_.template differentiate<true>(params_);
    pack();
  }

  __device__ __forceinline__ void pack() {
#pragma unroll
    for (int i = 0; i < kBlockN / 4; ++i) {
      operands_[0][i / 4][i % 4] = pack_pair<Element>(scores_.dp[2 * i], scores_.dp[2 * i + 1]);
      if constexpr (kOfKeys) {
        operands_[1][i / 4][i % 4] = pack_pair<Element>(scores_.s[2 * i], scores_.s[2 * i + 1]);
      }
    }
#pragma unroll
    for (auto& operand : operands_) {
#pragma unroll
      for (auto& step : operand) ptx::pin(step);
    }
  }

  __device__ __forceinline__ void issue_gradients(int stage) {
#pragma unroll
    for (auto& gradient : gradients_) ptx::pin(gradient);
    ptx::wgmma_fence();
#pragma unroll
    for (int matrix = 0; matrix < Shape::kGradients; ++matrix) {
      const uint64_t streamed = ptx::advance_descriptor(
          streamed_matrix(stage, matrix), first_column() / kPanel * kBlockN * kRowBytes);
#pragma unroll
      for (int step = 0; step < kBlockN / kMmaK; ++step) {
        ptx::wgmma<Element, true>(gradients_[matrix], operands_[matrix][step],
                                  ptx::advance_descriptor(streamed, step * kMmaK * kRowBytes), 1);
      }
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_gradients(int stage) {
#pragma unroll
    for (auto& gradient : gradients_) ptx::pin(gradient);
    // Each thread that has read the stage itself, as it does a query's record, has to arrive.
    if (kOfKeys || ptx::elect_one()) ptx::mbarrier_arrive(streamed_.empty(stage));
  }

  __device__ __forceinline__ void store() const {
    const Gradients& to = params_.gradients;
    const int lane = threadIdx.x % 4, is_odd = lane % 2;
#pragma unroll
    for (int matrix = 0; matrix < Shape::kGradients; ++matrix) {
      const float factor = matrix == 0 ? params_.scale : 1.f;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = work_.row + first_row() + 8 * half;
        const int columns = row < to.rows ? to.columns[matrix] - first_column() : 0;
        const auto pair_at = [&](int column) {
          const float* sums = gradients_[matrix] + column / 2 + 2 * half;
          return make_float2(sums[0] * factor, sums[1] * factor);
        };
        if (kOfKeys && to.splits > 1) {
          float* sums = to.partial_row(work_.split, work_.batch, work_.head, row) +
                        matrix * to.columns[0] + first_column() + 2 * lane;
#pragma unroll
          for (int column = 0; column < kColumns; column += 8) {
            if (column < columns) *reinterpret_cast<float2*>(sums + column) = pair_at(column);
          }
          continue;
        }
        // Neighbouring lanes swap a pair, so that the four lanes of a row fill a 32-byte sector.
        const int first = is_odd * 8 + lane / 2 * 4;
        Element* out = row_of<Element>(to.tensors[matrix], work_.batch, work_.head, row) +
                       first_column() + first;
#pragma unroll
        for (int column = 0; column < kColumns; column += 16) {
          const float2 low = pair_at(column), high = pair_at(column + 8);
          const uint32_t left = pack_pair<Element>(low.x, low.y);
          const uint32_t right = pack_pair<Element>(high.x, high.y);
          const uint32_t other = __shfl_xor_sync(kAllLanes, is_odd ? left : right, 1);
          if (first + column < columns) {
            *reinterpret_cast<uint2*>(out + column) = {is_odd ? other : left,
                                                       is_odd ? right : other};
          }
        }
      }
    }
  }

  const Params& params_;
  const int index_;
  sm90::Pipeline own_ = Memory::own_pipeline(), streamed_ = Memory::streamed_pipeline();
  Work work_;
  // Of the consumer's own queries.
  int unmasked_low_, unmasked_high_;
  // Whether the newest tile needs the mask's entries.
  bool has_entries_;
  typename Shape::WarpMask mask_;
  Scores<Shape> scores_;
  uint32_t own_fragments_[kOwnInRegisters ? 2 * kHeadDim / kMmaK : 1][4];
  // dS and P, rounded to 16 bits.
  uint32_t operands_[Shape::kGradients][kBlockN / kMmaK][4];
  float gradients_[Shape::kGradients][kColumns / 2];
};

}  // namespace pmpp::attention::backward
