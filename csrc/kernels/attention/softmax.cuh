// Masking and the online softmax, on a tile of scores S in a consumer's registers.
//
// A thread has two rows, eight apart. Entry `i` is in row `i / 2 % 2`, and in the column that lies
// `i / 4 * 8 + i % 2` past the thread's first.
#pragma once

#include "../ptx/pdl.cuh"
#include "mask.cuh"
#include "softmax_state.cuh"

namespace pmpp::attention {

__device__ __forceinline__ int first_column() { return threadIdx.x % 4 * 2; }

// A bit for each of the thread's entries in a row, set if its column is under `limit`.
template <int kBlockN>
__device__ __forceinline__ uint32_t columns_under(int limit) {
  limit = min(max(limit, 0), kBlockN);
  const int count = limit / 8 * 2 + min(max(limit % 8 - first_column(), 0), 2);
  return __funnelshift_lc(~0u, 0, count);
}

// The same for the keys from `low` to `high`, in the tile whose first key is `start`.
template <int kBlockN>
__device__ __forceinline__ uint32_t visible(int start, int low, int high) {
  return columns_under<kBlockN>(high - start) & ~columns_under<kBlockN>(min(low, high) - start);
}

// Turns each score x into cap × tanh(x / cap). The hardware's own tanh has only 11 good bits.
template <int kRows, int kCount>
__device__ __forceinline__ void apply_softcap(float (&scores)[kCount], const Params& params) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i / 2 % 2 >= kRows) continue;
    const float power = ptx::exp2(__fmul_rn(scores[i], params.softcap_exponent));
    scores[i] =
        __fmaf_rn(ptx::reciprocal(__fadd_rn(power, 1.f)), -2 * params.softcap, params.softcap);
  }
}

// Hides the keys of a row that have no bit in `inside`.
template <int kCount>
__device__ __forceinline__ void hide_others(float (&scores)[kCount], int row, uint32_t inside) {
#pragma unroll
  for (int bit = 0; bit < kCount / 2; ++bit) {
    if (!(inside >> bit & 1)) scores[bit / 2 * 4 + row * 2 + bit % 2] = -INFINITY;
  }
}

// One row of a mask that its extent does not fully describe, as a thread reads it for a tile.
template <typename Entry>
class MaskRow {
 public:
  __device__ __forceinline__ MaskRow(const Params& params, const Work& work, int query, int start)
      : params_(params), key_(start + first_column()) {
    const Mask& mask = params.mask;
    const int64_t matrix = matrix_of(params.extents, work.batch, work.head);
    extent_ = extent_of(params.extents, matrix, query);
    entries_ = static_cast<const Entry*>(mask.data) + work.batch * mask.batch +
               work.head * mask.head + query * mask.row;
    list_ = work.table_row < 0 ? nullptr : params.extents.key_lists + matrix * params.capacity;
  }

  // Those of the bits `inside` whose keys the row shows.
  template <int kBlockN>
  __device__ __forceinline__ uint32_t shown(uint32_t inside) const {
    constexpr int kLoadsInFlight = 8;
    uint32_t bits = 0;
    if (sizeof(Entry) == 1 && has_pairs()) {
#pragma unroll
      for (int bit = 0; bit < kBlockN / 4; bit += 2) {
        const auto* pair = reinterpret_cast<const uint16_t*>(entries_ + key_ + bit * 4);
        const uint32_t word = inside >> bit & 3 ? *pair : 0;
        bits |= (word & 0xff ? 1u << bit : 0) | (word >> 8 ? 2u << bit : 0);
      }
      return bits & inside;
    }
#pragma unroll 1
    for (int first = 0; first < kBlockN / 4; first += kLoadsInFlight) {
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        // A key that is not inside stands in as key 0, so that no load needs a branch.
        const bool is_inside = inside >> (first + i) & 1;
        int key = key_ + first * 4 + i / 2 * 8 + i % 2;
        if (list_ && is_inside) key = list_[key];
        const bool is_needed = is_inside && key >= extent_.low && key < extent_.high;
        const float bias = bias_of(entries_[is_needed ? key : 0]);
        bits |= (is_needed && !(bias <= extent_.threshold)) << (first + i);
      }
    }
    return bits;
  }

  // Adds the row's entries to the scores that have a bit in `inside`. A zero changes no bit.
  template <int kCount>
  __device__ __forceinline__ void add(float (&scores)[kCount], int row, uint32_t& inside) const {
    if (__builtin_expect(list_ != nullptr, false)) inside = shown<2 * kCount>(inside);
    // The row's four threads have L2 fetch its next tile, whose loads would otherwise wait for
    // DRAM.
    const int ahead = key_ - first_column() + 2 * kCount + threadIdx.x % 4 * kCount / 2;
    if (ahead >= extent_.low && ahead < extent_.high) ptx::prefetch_to_l2(entries_ + ahead);
    if (has_pairs()) {
      add<2>(scores, row, inside, [&](int at) { return entries_ + key_ + at; });
    } else {
      add<1>(scores, row, inside,
             [&](int at) { return entries_ + (list_ ? list_[key_ + at] : key_ + at); });
    }
  }

 private:
  __device__ __forceinline__ bool has_pairs() const {
    return params_.has_mask_pairs && key_ % 2 == 0 && !list_;
  }

  // Each load takes `kPerLoad` neighbouring entries, and is skipped if none of them is inside.
  template <int kPerLoad, int kCount, typename Address>
  __device__ __forceinline__ void add(float (&scores)[kCount], int row, uint32_t inside,
                                      Address address) const {
    using Word = Unsigned<kPerLoad * sizeof(Entry)>;
#pragma unroll
    for (int first = 0; first < kCount / 2; first += kPerLoad) {
      Word word = 0;
      if (inside >> first & (2 * kPerLoad - 1)) {
        word = *reinterpret_cast<const Word*>(address(first / 2 * 8 + first % 2));
      }
#pragma unroll
      for (int bit = first; bit < first + kPerLoad; ++bit) {
        const float bias = bias_of(bit_cast<Entry>(word >> (bit - first) * 8 * sizeof(Entry)));
        float& score = scores[bit / 2 * 4 + row * 2 + bit % 2];
        // A row that holds only the dtype's lowest value weighs its keys evenly, as in torch.
        const float addend = bias * params_.inverse_scale;
        score = __fadd_rn(score, addend < params_.lowest ? params_.lowest : addend);
        if (bias <= extent_.threshold) score = -INFINITY;
      }
    }
  }

  const Params& params_;
  const int key_;
  Extent extent_;
  const Entry* entries_;
  const int* list_;
};

// Turns scores into unnormalized probabilities and updates `state`, whose row_sum is this thread's
// share. `rescale` becomes the factor for the rows' earlier accumulators. Only the first `kRows` of
// the thread's rows are computed. `midway` is called before the exponentials.
template <int kRows, int kCount, typename Midway>
__device__ __forceinline__ void online_softmax(float (&scores)[kCount], float scale_log2,
                                               SoftmaxState (&state)[2], float (&rescale)[kRows],
                                               Midway midway) {
  // The exponent is one FMA, score * scale - row_max, so the rounding error of row_max stays in it.
  // Past this bound that error could overflow exp2, and the scores are scaled and rounded first.
  constexpr float kLarge = 1 << 20;
  float offset[kRows], factor[2] = {scale_log2, scale_log2};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 4 + 2 * row; i < kCount; i += 4) {
      even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
    }
    float row_max = fmaxf(even, odd);
    row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 1));
    row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 2));
    row_max = fmaxf(state[row].row_max, __fmul_rn(row_max, scale_log2));
    offset[row] = max_or_zero(row_max);
    rescale[row] = ptx::exp2(__fsub_rn(state[row].row_max, offset[row]));
    state[row].row_max = row_max;
  }
  if (__any_sync(kAllLanes, fmaxf(fabsf(offset[0]), fabsf(offset[kRows - 1])) > kLarge)) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const bool is_large = fabsf(offset[row]) > kLarge;
      const float prescale = is_large ? scale_log2 : 1.f;
      factor[row] = is_large ? 1.f : scale_log2;
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) {
        scores[i] = __fmul_rn(scores[i], prescale),
        scores[i + 1] = __fmul_rn(scores[i + 1], prescale);
      }
    }
  }
  midway();
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i / 2 % 2 >= kRows) continue;
    scores[i] = ptx::exp2(__fmaf_rn(scores[i], factor[i / 2 % 2], -offset[i / 2 % 2]));
    sums[i % 4] = i < 4 ? scores[i] : __fadd_rn(sums[i % 4], scores[i]);
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float sum = __fadd_rn(sums[2 * row], sums[2 * row + 1]);
    state[row].row_sum = __fmaf_rn(state[row].row_sum, rescale[row], sum);
  }
}

// A row's state, from those of the four threads that share the row.
__device__ __forceinline__ SoftmaxState quad_reduce(SoftmaxState share) {
  const float pair = __fadd_rn(share.row_sum, __shfl_xor_sync(kAllLanes, share.row_sum, 1));
  return {share.row_max, __fadd_rn(pair, __shfl_xor_sync(kAllLanes, pair, 2))};
}

}  // namespace pmpp::attention
