// The mask scan: a kernel that finds the extent of each row of a mask, with one warp for each row.
// Causal, padding and window masks are fully described by their extents, so they are read here
// once, and not again for every head.
#pragma once

#include "../ptx/pdl.cuh"
#include "launch.cuh"
#include "mask.cuh"

namespace pmpp::attention {

// An additive mask hides the keys that it puts this far below the row's largest entry. Their
// probabilities would be zero anyway, unless the scores were as large. It is under 10000, a common
// stand-in for infinity.
constexpr float kGap = 8192.f;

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
    for (int step = 1; step < kWarp; step *= 2) {
      value = join(value, __shfl_xor_sync(kAllLanes, value, step));
    }
    if (size_ == kWarp) return value;
    __shared__ Value of_warps[kScanWarps];
    __syncthreads();
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < kScanWarps; ++warp) value = join(value, of_warps[warp]);
    return value;
  }

 private:
  int size_;
};

template <typename Entry>
__device__ Extent scan_row(const Team& team, const Entry* row, int count) {
  float threshold = -INFINITY;
  if constexpr (sizeof(Entry) > 1) {
    float largest = -INFINITY;
    team.for_each(row, count, [&](int, float bias) { largest = fmaxf(largest, bias); });
    largest = team.reduce(largest, [](float x, float y) { return fmaxf(x, y); });
    if (isfinite(largest)) threshold = __fsub_rd(largest, kGap);
  }
  int low = kNoKey, high = 0, neutral = 0;
  team.for_each(row, count, [&](int key, float bias) {
    if (bias <= threshold) return;
    low = min(low, key), high = max(high, key + 1), neutral += bias == 0.f;
  });
  low = team.reduce(low, [](int x, int y) { return min(x, y); });
  high = team.reduce(high, [](int x, int y) { return max(x, y); });
  neutral = team.reduce(neutral, [](int x, int y) { return x + y; });
  return {low, high, threshold, neutral >= high - low};
}

// A CTA takes `kScanWarps` rows, and writes one candidate for the sequence's origin.
template <typename Entry>
__global__ void __launch_bounds__(kScanWarps* kWarp)
    attention_scan(const __grid_constant__ ScanParams params) {
  const Mask& mask = params.mask;
  const Extents& extents = params.extents;
  const int rows = extents.rows_per_matrix, matrix = blockIdx.x / extents.origins_per_matrix;
  const int query = blockIdx.x % extents.origins_per_matrix * kScanWarps + threadIdx.x / kWarp;
  const int row = min(query, rows - 1),
            count = params.is_causal ? min(params.keys, row + 1) : params.keys;
  const int64_t offset =
      matrix / params.heads * mask.batch + matrix % params.heads * mask.head + row * mask.row;
  const Team team(rows == 1);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  const Extent extent = scan_row(team, static_cast<const Entry*>(mask.data) + offset, count);
  if (query < rows && team.rank() == 0) extents.rows[int64_t{matrix} * rows + row] = extent;

  // The origin is the first key of any real query, so the rows of padded queries are left out.
  // Models let such a query see every key, or put a large penalty on all, or let it see only
  // itself. Leaving out a real query with one key does no harm: a sum of one term is the same in
  // any tile.
  const bool is_penalized = extent.threshold <= -2 * kGap && !extent.is_interval && rows > 1;
  const bool is_padding = is_penalized || extent.high - 1 == extent.low ||
                          (extent.low == 0 && extent.high == params.keys);
  int origin = is_padding ? kNoKey : extent.low;
  if (rows > 1) origin = Team(true).reduce(origin, [](int x, int y) { return min(x, y); });
  if (threadIdx.x == 0) extents.origins[blockIdx.x] = origin;
}

template <typename Entry>
Step prepare_scan(const Settings& settings) {
  const ScanParams params = {read_mask(settings), read_extents(settings),
                             static_cast<int>(settings.integers("mask_shape")[1]),
                             static_cast<int>(settings.integer("keys")),
                             settings.integer("is_causal") != 0};
  const int ctas = params.extents.matrices * params.extents.origins_per_matrix;
  return [params,
          launch = Launcher(attention_scan<Entry>, ctas, kScanWarps * kWarp)](const Call& call) {
    ScanParams bound = params;
    bound.mask.data = call.buffers[0];
    bound.extents.bind(call.buffers[1]);
    launch(&bound, call);
  };
}

}  // namespace pmpp::attention
