// Finds the sequences and the holes in a mask whose rows have been scanned, and writes their spans.
//
// A sequence starts at a real row whose extent does not overlap that of the real row before it. A
// hole is a key that no real row sees, between keys that they do. A matrix with holes gets a key
// list, which puts the holes last, as if they were padding at the end.
#pragma once

#include "../ptx/pdl.cuh"
#include "mask.cuh"

namespace pmpp::attention {

constexpr int kMaxSequenceWarps = 32;

// Models let a padded query see nothing or only itself (narrow), or every key, perhaps under a
// large penalty (wide). Such rows are not real: they start no sequence, and fill no hole. A real
// query that is narrow loses nothing by this, since a sum of one term is the same in any tile.
enum class Role { kNarrow, kWide, kSolid, kGapped };

struct alignas(8) Note {
  Role role;
  // The row's visible entries that are true or zero.
  int neutral;
};

struct ScanParams {
  Mask mask;
  Extents extents;
  Band band;
  Indices seqused_k;
  int heads, keys;
  // Whether a key list is written even if nothing reads it, as it is in the result of an op.
  bool fills_lists;
  // Scratch: a note for each row, each key's place in its list, and a counter for each matrix.
  Note* notes;
  int *places, *finished;

  void bind(void* const* buffers) {
    mask.data = buffers[0];
    extents.bind(buffers[1]);
    seqused_k.data = static_cast<const int*>(buffers[2]);
    notes = static_cast<Note*>(buffers[3]);
    places = reinterpret_cast<int*>(notes + int64_t{extents.matrices} * extents.rows_per_matrix);
    finished = places + int64_t{extents.matrices} * keys;
  }

  template <typename Entry>
  __device__ const Entry* row(int matrix, int query) const {
    return static_cast<const Entry*>(mask.data) + matrix / heads * mask.batch +
           matrix % heads * mask.head + query * mask.row;
  }
};

// An exclusive scan over the CTA's threads. It starts from `carry`, which becomes the total.
template <typename Join>
__device__ int scan_threads(int value, int& carry, Join join) {
  __shared__ int of_warps[kMaxSequenceWarps];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const auto scan_lanes = [&](int own) {
    for (int step = 1; step < kWarp; step *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, own, step);
      if (lane >= step) own = join(earlier, own);
    }
    return own;
  };
  value = scan_lanes(value);
  __syncthreads();
  if (lane == kWarp - 1) of_warps[warp] = value;
  __syncthreads();
  const int totals = join(carry, scan_lanes(of_warps[min(lane, warps - 1)]));
  const int before_warp = warp ? __shfl_sync(kAllLanes, totals, warp - 1) : carry;
  const int before_lane = __shfl_up_sync(kAllLanes, value, 1);
  carry = __shfl_sync(kAllLanes, totals, warps - 1);
  return lane ? join(before_warp, before_lane) : before_warp;
}

// Writes the matrix's key list and each key's place in it, and returns whether there are holes.
template <typename IsSeen>
__device__ bool list_keys(const ScanParams& params, int64_t matrix, IsSeen is_seen) {
  constexpr int kPerThread = 8;
  int* list = params.extents.key_lists + matrix * params.keys;
  int* places = params.places + matrix * params.keys;
  int count = 0;
  for (int start = 0; start < params.keys; start += kPerThread * blockDim.x) {
    const int first = start + kPerThread * threadIdx.x;
    uint32_t seen = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      seen |= (first + i < params.keys && is_seen(first + i)) << i;
    int before = scan_threads(__popc(seen), count, [](int x, int y) { return x + y; });
    for (int key = first; key < min(first + kPerThread, params.keys); ++key, seen /= 2) {
      const int place = seen % 2 ? before++ : params.keys - 1 - (key - before);
      list[place] = key, places[key] = place;
    }
  }
  __syncthreads();
  return list[count - 1] - list[0] >= count;
}

__device__ inline void fill_key_list(const ScanParams& params, int64_t matrix) {
  if (!params.fills_lists) return;
  for (int key = threadIdx.x; key < params.keys; key += blockDim.x) {
    params.extents.key_lists[matrix * params.keys + key] = key;
  }
}

// Sets `places` to whether any real row sees the key. The matrix's CTAs share the keys, 32 at a
// time, and a CTA's warps share the rows. The last rows come first, since they see the most.
template <typename Entry>
__device__ void mark_seen_keys(const ScanParams& params, int matrix) {
  constexpr int kLoadsInFlight = 4;
  __shared__ uint32_t seen;
  const int rows = params.extents.rows_per_matrix, warps = blockDim.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  for (int first = blockIdx.y * kWarp; first < params.keys; first += gridDim.y * kWarp) {
    if (threadIdx.x == 0) seen = 0;
    __syncthreads();
    uint32_t lanes = 0;
    for (int last = rows - 1 - threadIdx.x / kWarp; last >= 0 && lanes != kAllLanes;
         last -= kLoadsInFlight * warps) {
      bool is_seen = false;
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int query = max(last - i * warps, 0);
        const int64_t index = row_of(params.extents, matrix, query);
        is_seen |=
            (params.notes[index].role >= Role::kSolid) &
            shows(params.row<Entry>(matrix, query), params.extents.rows[index], first + lane);
      }
      lanes |= __ballot_sync(kAllLanes, is_seen);
    }
    if (lane == 0) atomicOr(&seen, lanes);
    __syncthreads();
    if (threadIdx.x < min(kWarp, params.keys - first)) {
      params.places[int64_t{matrix} * params.keys + first + lane] = seen >> lane & 1;
    }
    __syncthreads();
  }
}

// The grid is (matrices, CTAs that share one). Unless a row has gaps, only the first CTA has work.
template <typename Entry>
__global__ void __launch_bounds__(kMaxSequenceWarps* kWarp)
    attention_sequences(const __grid_constant__ ScanParams params) {
  __shared__ int first_real;
  const int matrix = blockIdx.x, rows = params.extents.rows_per_matrix;
  const int64_t base = int64_t{matrix} * rows;
  const Extent* extents = params.extents.rows + base;
  const Note* notes = params.notes + base;
  const int* places = params.places + int64_t{matrix} * params.keys;
  // A row that sees every key is real if the next two each see one fewer, as under `key >= query`.
  const auto is_real = [&](int row) {
    if (notes[row].role != Role::kWide) return notes[row].role != Role::kNarrow;
    return row + 1 < rows && extents[row].is_interval && extents[row + 1].low == 1 &&
           (row + 2 == rows || extents[row + 2].low == 2);
  };
  if (threadIdx.x == 0) first_real = rows;
  __syncthreads();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  bool has_gaps = false, has_holes = false;
  int own_first = rows;
  for (int row = threadIdx.x; row < rows; row += blockDim.x) {
    has_gaps |= notes[row].role == Role::kGapped;
    if (own_first == rows && is_real(row)) own_first = row;
  }
  own_first = __reduce_min_sync(kAllLanes, own_first);
  if (threadIdx.x % kWarp == 0) atomicMin(&first_real, own_first);
  if (__syncthreads_or(has_gaps)) {
    mark_seen_keys<Entry>(params, matrix);
    // The CTA that finishes last goes on.
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 &&
                          atomicAdd(params.finished + matrix, 1) + 1 == gridDim.y))
      return;
    __threadfence();
    has_holes = list_keys(params, matrix, [&](int key) { return __ldcg(places + key) != 0; });
  } else {
    if (blockIdx.y > 0) return;
    fill_key_list(params, matrix);
  }

  const auto place_of = [&](int key) { return has_holes ? places[key] : key; };
  const auto later = [](int x, int y) { return max(x, y); };
  // Padded rows join the sequence before them, or else the first.
  int last_real = -1, last_start = first_real < rows ? first_real : -1;
  for (int row = threadIdx.x; row - threadIdx.x < rows; row += blockDim.x) {
    const bool real = row < rows && is_real(row);
    const Extent extent = extents[min(row, rows - 1)];
    const int before = scan_threads(real ? row : -1, last_real, later);
    const bool starts = real && before >= 0 &&
                        (extent.low >= extents[before].high || extent.high <= extents[before].low);
    const int own = starts ? row : -1, first = max(own, scan_threads(own, last_start, later));
    if (row >= rows) continue;
    Interval keys = {extent.low, extent.high};
    if (has_holes && notes[row].role == Role::kWide) {
      keys = {0, params.keys};
    } else if (keys.low < keys.high) {
      keys = {place_of(keys.low), place_of(keys.high - 1) + 1};
    }
    const bool is_interval = notes[row].neutral >= keys.high - keys.low;
    params.extents.spans[base + row] = {keys.low, keys.high,
                                        first < 0 ? 0 : place_of(extents[first].low),
                                        Span::pack(is_interval, has_holes, max(first, 0))};
  }
}

}  // namespace pmpp::attention
