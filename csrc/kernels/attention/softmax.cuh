// Masking and the online softmax, on a tile of scores S in a consumer's registers.
//
// A thread has two rows, eight apart. Entry `i` is in row `i / 2 % 2`, and in the column that lies
// `i / 4 * 8 + i % 2` past the thread's first.
#pragma once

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

// Hides the keys outside each row's extent.
template <int kCount>
__device__ __forceinline__ void mask_outside(float (&scores)[kCount], int start,
                                             const int (&low)[2], const int (&high)[2]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const uint32_t inside = visible<2 * kCount>(start, low[row], high[row]);
#pragma unroll
    for (int bit = 0; bit < kCount / 2; ++bit) {
      float& score = scores[bit / 2 * 4 + row * 2 + bit % 2];
      if (!(inside >> bit & 1)) score = -INFINITY;
    }
  }
}

// Applies one row of the mask, with `kPerLoad` neighbouring entries in each load. A load is skipped
// if none of its keys has a bit in `inside`.
template <int kPerLoad, typename Entry, int kCount>
__device__ __forceinline__ void apply_mask_row(float (&scores)[kCount], int row,
                                               const Params& params, const Entry* entries,
                                               uint32_t inside, float threshold) {
  using Word = Unsigned<kPerLoad * sizeof(Entry)>;
  Vector<Entry, kPerLoad> masked_entries = {};
  if constexpr (sizeof(Entry) > 1) {
    for (Entry& entry : masked_entries.values) entry = convert<Entry>(-INFINITY);
  }
  const Word hidden = bit_cast<Word>(masked_entries);
#pragma unroll
  for (int first = 0; first < kCount / 2; first += kPerLoad) {
    const auto* from = reinterpret_cast<const Word*>(entries + first / 2 * 8 + first % 2);
    const Word word = inside >> first & (2 * kPerLoad - 1) ? *from : hidden;
#pragma unroll
    for (int bit = first; bit < first + kPerLoad; ++bit) {
      const float bias = bias_of(bit_cast<Entry>(word >> (bit - first) * 8 * sizeof(Entry)));
      float& score = scores[bit / 2 * 4 + row * 2 + bit % 2];
      if constexpr (sizeof(Entry) > 1) {
        // A row that holds only the dtype's lowest value weighs its keys evenly, as in torch.
        const float addend = bias * params.inverse_scale;
        score = __fadd_rn(score, addend < params.lowest ? params.lowest : addend);
      }
      if (bias <= threshold) score = -INFINITY;
    }
  }
}

// Applies a mask that its extents do not fully describe. A true or zero entry changes no bit.
template <typename Element, int kCount>
__device__ __forceinline__ void apply_mask(float (&scores)[kCount], const Params& params, int batch,
                                           int head, const int (&query)[2], int start,
                                           const int (&low)[2], const int (&high)[2]) {
  const Mask& mask = params.mask;
  const int64_t matrix = matrix_of(params.extents, batch, head);
  const int64_t first = batch * mask.batch + head * mask.head + start + first_column();
  with_entries<Element>(mask, [&](auto* all) {
    const auto add_rows = [&](auto per_load) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float threshold =
            sizeof *all > 1 ? extent_of(params.extents, matrix, query[row]).threshold : -INFINITY;
        apply_mask_row<decltype(per_load)::value>(
            scores, row, params, all + first + query[row] * mask.row,
            visible<2 * kCount>(start, low[row], high[row]), threshold);
      }
    };
    const bool by_pairs = params.has_mask_pairs && start % 2 == 0;
    by_pairs ? add_rows(std::integral_constant<int, 2>())
             : add_rows(std::integral_constant<int, 1>());
  });
}

// Turns scores into unnormalized probabilities and updates `state`, whose row_sum is this thread's
// share. `rescale` becomes the factor for the rows' earlier accumulators. Only the first `kRows` of
// the thread's rows are computed.
template <int kRows, int kCount>
__device__ __forceinline__ void online_softmax(float (&scores)[kCount], float scale_log2,
                                               SoftmaxState (&state)[2], float (&rescale)[kRows]) {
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
