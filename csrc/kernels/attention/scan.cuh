// The mask scan: a kernel that finds the extent of each row of a mask, with one warp for each row.
// Causal, padding and window masks are fully described by their extents, so they are read here
// once, and not again for every head.
#pragma once

#include <algorithm>

#include "launch.cuh"
#include "sequences.cuh"

namespace pmpp::attention {

constexpr int kScanWarps = 8;
// An additive mask hides the keys that it puts this far below the row's largest entry. Their
// probabilities would be zero anyway, unless the scores were as large. It is under 10000, a common
// stand-in for infinity.
constexpr float kGap = 8192.f;
// A row with an entry this close above that threshold slopes down through it, as ALiBi does. Its
// far keys are no padding, so it hides only those that are lower by `kSlopeGap`.
constexpr float kSlopeMargin = 1024.f, kSlopeGap = 1 << 24;

// The threads that read one row: a warp, or the whole CTA if a matrix has no other row.
class Team {
 public:
  __device__ explicit Team(bool is_cta) : size_(is_cta ? kScanWarps * kWarp : kWarp) {}

  __device__ int rank() const { return threadIdx.x & (size_ - 1); }

  // Calls `visit(key, bias)` for the row's first `count` entries, each in one thread.
  template <typename Entry, typename Visit>
  __device__ void for_each(const Entry* row, int count, Visit visit) const {
    constexpr int kCount = kVectorBytes / sizeof(Entry), kLoadsInFlight = 4;
    const int ragged = -reinterpret_cast<uintptr_t>(row) % kVectorBytes / sizeof(Entry);
    const int first = min(ragged, count);
    const int vectors = (count - first) / kCount;
    const int last = first + vectors * kCount + rank();
    const bool has_head = rank() < first, has_tail = last < count;
    const Entry head = has_head ? row[rank()] : Entry{}, tail = has_tail ? row[last] : Entry{};
    for (int start = rank(); start < vectors; start += kLoadsInFlight * size_) {
      Vector<Entry, kCount> loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int at = min(start + i * size_, vectors - 1);
        loaded[i] =
            bit_cast<Vector<Entry, kCount>>(reinterpret_cast<const uint4*>(row + first)[at]);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (start + i * size_ >= vectors) break;
        const int key = first + (start + i * size_) * kCount;
#pragma unroll
        for (int j = 0; j < kCount; ++j) visit(key + j, bias_of(loaded[i][j]));
      }
    }
    if (has_head) visit(rank(), bias_of(head));
    if (has_tail) visit(last, bias_of(tail));
  }

  // An all-reduce over the team.
  template <typename Value, typename Join>
  __device__ Value reduce(Value value, Join join) const {
    using Words = Ints<sizeof(Value) / sizeof(int)>;
    for (int step = 1; step < kWarp; step *= 2) {
      auto other = bit_cast<Words>(value);
      for (int& word : other.values) word = __shfl_xor_sync(kAllLanes, word, step);
      value = join(value, bit_cast<Value>(other));
    }
    if (size_ == kWarp) return value;
    __shared__ Words of_warps[kScanWarps];
    __syncthreads();
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = bit_cast<Words>(value);
    __syncthreads();
    value = bit_cast<Value>(of_warps[0]);
    for (int warp = 1; warp < kScanWarps; ++warp)
      value = join(value, bit_cast<Value>(of_warps[warp]));
    return value;
  }

 private:
  template <int kCount>
  struct Ints {
    int values[kCount];
  };

  int size_;
};

// `largest - gap`, rounded down. Adding zero turns -0 into +0.
__device__ inline float below(float largest, float gap) {
  return __fadd_rn(__fsub_rd(largest, gap), 0.f);
}

// What a pass over a row finds of the keys above its threshold.
struct Tally {
  int low = kNoKey, high = 0, visible = 0, neutral = 0;
  float least = INFINITY;
};

template <typename Entry>
__device__ Tally tally_row(const Team& team, const Entry* row, Interval keys, float threshold) {
  Tally tally;
  team.for_each(row + keys.low, keys.high - keys.low, [&](int index, float bias) {
    if (bias <= threshold) return;
    const int key = keys.low + index;
    tally.low = min(tally.low, key), tally.high = max(tally.high, key + 1), ++tally.visible;
    if constexpr (sizeof(Entry) > 1)
      tally.neutral += bias == 0.f, tally.least = fminf(tally.least, bias);
  });
  if constexpr (sizeof(Entry) == 1) tally.neutral = tally.visible;
  return team.reduce(tally, [](const Tally& x, const Tally& y) -> Tally {
    return {min(x.low, y.low), max(x.high, y.high), x.visible + y.visible, x.neutral + y.neutral,
            fminf(x.least, y.least)};
  });
}

// A CTA takes `kScanWarps` rows, or a matrix that has only one.
template <typename Entry>
__global__ void __launch_bounds__(kScanWarps* kWarp)
    attention_scan(const __grid_constant__ ScanParams params) {
  const Extents& extents = params.extents;
  const int rows = extents.rows_per_matrix, blocks = (rows + kScanWarps - 1) / kScanWarps;
  const int matrix = blockIdx.x / blocks;
  const int query = rows == 1 ? 0 : blockIdx.x % blocks * kScanWarps + threadIdx.x / kWarp;
  const Entry* row = params.row<Entry>(matrix, query);
  const Team team(rows == 1);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (query >= rows) return;

  int used = params.keys;
  if (params.seqused_k.data) used = max(min(params.seqused_k(matrix / params.heads), used), 0);
  Interval keys =
      params.band.around(params.band.lower_right ? query + used - rows : query, {0, used});
  if (keys.low >= keys.high) keys = {0, 0};
  float largest = -INFINITY, threshold = -INFINITY;
  if constexpr (sizeof(Entry) > 1) {
    team.for_each(row + keys.low, keys.high - keys.low,
                  [&](int, float bias) { largest = fmaxf(largest, bias); });
    largest = team.reduce(largest, [](float x, float y) { return fmaxf(x, y); });
    if (isfinite(largest)) threshold = below(largest, kGap);
  }
  Tally tally = tally_row(team, row, keys, threshold);
  if (sizeof(Entry) > 1 && isfinite(largest) && largest - tally.least > kGap - kSlopeMargin) {
    constexpr float kLowest = std::is_same_v<Entry, __half> ? -65504.f : -INFINITY;
    threshold = fminf(threshold, fmaxf(below(largest, kSlopeGap), kLowest));
    tally = tally_row(team, row, keys, threshold);
  }
  const Extent extent = {tally.low, tally.high, threshold, tally.neutral >= tally.high - tally.low};
  const bool is_wide = tally.visible == params.keys || (sizeof(Entry) > 1 && largest <= -kGap);
  const Role role = tally.visible <= 1                       ? Role::kNarrow
                    : is_wide && rows > 1                    ? Role::kWide
                    : tally.visible < tally.high - tally.low ? Role::kGapped
                                                             : Role::kSolid;
  const int64_t index = row_of(extents, matrix, query);
  if (team.rank() == 0) {
    extents.rows[index] = extent, params.notes[index] = {role, tally.neutral};
    if (query == 0) params.finished[matrix] = 0;
  }
  if (rows > 1) return;
  // A lone row is a sequence, so decode needs no second launch.
  const bool has_holes = role == Role::kGapped;
  if (has_holes) {
    list_keys(params, matrix, [&](int key) { return shows(row, extent, key); });
  } else {
    fill_key_list(params, matrix);
  }
  if (threadIdx.x == 0) {
    const int low = has_holes ? 0 : extent.low, high = has_holes ? tally.visible : extent.high;
    extents.spans[index] = {low, high, low < high ? low : 0,
                            Span::pack(tally.neutral >= high - low, has_holes, 0)};
  }
}

// The buffers are the mask, the extents, `seqused_k` and scratch.
template <typename Entry>
Step prepare_scan(const Settings& settings) {
  const ScanParams params = {read_mask(settings),
                             read_extents(settings),
                             read_band(settings),
                             read_indices(settings, "seqused_k"),
                             static_cast<int>(settings.integers("mask_shape")[1]),
                             static_cast<int>(settings.integer("keys")),
                             settings.integer("fills_lists") != 0};
  const int matrices = params.extents.matrices, rows = params.extents.rows_per_matrix;
  const int sharing = settings.integer("sequence_ctas");
  const Launcher scan(attention_scan<Entry>, matrices * ((rows + kScanWarps - 1) / kScanWarps),
                      kScanWarps * kWarp);
  const Launcher find(attention_sequences<Entry>, dim3(matrices, std::max(sharing, 1)),
                      std::min(kMaxSequenceWarps, (rows + kWarp - 1) / kWarp + 3) * kWarp);
  return [=](const Call& call) {
    ScanParams bound = params;
    bound.bind(call.buffers);
    scan(&bound, call);
    if (sharing) find(&bound, call);
  };
}

}  // namespace pmpp::attention
