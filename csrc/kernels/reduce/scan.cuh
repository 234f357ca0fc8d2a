// Inclusive prefix sums. A row is cut into runs of 16 that are counted from its origin, the first
// element other than zero, so leading zeros change no bit. A run is added up in order. The runs'
// totals are the leaves of a binary tree in fp64, and what lies before a run is the sum of the
// whole subtrees to its left, the largest first. That holds however CTAs share the rows.
#pragma once

#include "rows.cuh"

namespace pmpp::reduce {
namespace {

// A tile has one run for each thread. Changing `kRun` changes results.
constexpr int kRun = 16, kLog2Threads = 8, kThreads = 1 << kLog2Threads, kMaxLog2Tiles = 20;

// Rows that are cut into several spans, one for each CTA, take these launches in turn.
enum class Phase { kOrigins, kTotals, kResults };

struct ScanParams {
  Rows rows;
  Output out;
  Phase phase;
  int64_t length, x_stride, out_stride;
  // A tile has 2^log2_runs runs of each of its rows, and a span has 2^log2_tiles tiles.
  int log2_runs, log2_tiles, spans;
  // Whether neighbouring threads access neighbouring rows, and not neighbours within a row.
  bool loads_across, stores_across;
  // Whether a launch for `kOrigins` has run.
  bool has_origins;
  const void* x = nullptr;
  // For each span of each row.
  int64_t* origins = nullptr;
  double* totals = nullptr;
};

// A thread's row within the tile, and its rank among the threads of that row.
struct Seat {
  int row, rank;

  __device__ __forceinline__ Seat(int log2_runs, bool is_across) {
    const int low_bits = is_across ? kLog2Threads - log2_runs : log2_runs;
    const int low = threadIdx.x & ((1 << low_bits) - 1), high = threadIdx.x >> low_bits;
    row = is_across ? low : high, rank = is_across ? high : low;
  }
};

// The tree over a row's totals, which arrive 2^log2_runs at a time, in neighbouring threads.
struct Tree {
  // One finished subtree for each set bit of the number of the next group of totals.
  double stack[kMaxLog2Tiles + 1];

  // Returns `before` plus all that lies to the left of this thread's total. The whole CTA calls it.
  __device__ __forceinline__ double add(int log2_runs, unsigned group, double total,
                                        double before) {
    __shared__ double warp_totals[kThreads / 32];
    double siblings[kLog2Threads];
#pragma unroll
    for (int level = 0; level < 5; ++level) {
      if (level < log2_runs)
        total += siblings[level] = __shfl_xor_sync(kFullMask, total, 1 << level);
    }
    if (log2_runs > 5) {
      const int warp = threadIdx.x / 32;
      __syncthreads();
      if (threadIdx.x % 32 == 0) warp_totals[warp] = total;
      __syncthreads();
      // Lane i takes the warp whose number differs from this one's by the bits of i.
      total = warp_totals[warp ^ threadIdx.x % (kThreads / 32)];
#pragma unroll
      for (int level = 5; level < kLog2Threads; ++level) {
        if (level >= log2_runs) continue;
        siblings[level] = __shfl_sync(kFullMask, total, 1 << (level - 5));
        total += __shfl_xor_sync(kFullMask, total, 1 << (level - 5));
      }
      total = __shfl_sync(kFullMask, total, 0);
    }
    for (unsigned bits = group; bits;) {
      const int level = 31 - __clz(bits);
      before += stack[level];
      bits ^= 1u << level;
    }
#pragma unroll
    for (int level = kLog2Threads - 1; level >= 0; --level) {
      if (level < log2_runs && threadIdx.x >> level & 1) before += siblings[level];
    }
    int level = 0;
#pragma unroll 1
    for (; group >> level & 1; ++level) total += stack[level];
    stack[level] = total;
    return before;
  }
};

// How many of a thread's elements, which are 2^log2_runs apart, are among the next `left`.
__device__ __forceinline__ int count_within(int64_t left, int log2_runs) {
  return max(min(((left - 1) >> log2_runs) + 1, int64_t{kRun}), int64_t{0});
}

// Zeros follow the first `count` values.
template <typename T, int kCount>
__device__ __forceinline__ void load_strided(const T* x, int64_t step, int count,
                                             float (&values)[kCount]) {
  uint32_t raw[kCount];
  uintptr_t at = reinterpret_cast<uintptr_t>(x);
#pragma unroll
  for (int i = 0; i < kCount; ++i, at += step * sizeof(T)) {
    raw[i] = ptx::load_if_less<sizeof(T)>(i, count, at, 0);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = widen<T>(raw[i]);
}

// Sets `origin`, in shared memory, to the first element other than zero from `begin` to `end`, or
// to the row's length. The whole CTA calls it.
template <typename T>
__device__ __forceinline__ void find_origin(const ScanParams& params, const T* x, int rank,
                                            int64_t begin, int64_t end, long long& origin) {
  if (rank == 0) {
    const bool is_first = begin < end && convert<float>(x[begin * params.x_stride]) != 0.0f;
    origin = is_first ? begin : params.length;
  }
  for (;; begin += kRun << params.log2_runs) {
    __syncthreads();
    const bool searches = begin < end && origin == params.length;
    if (!__syncthreads_or(searches)) return;
    float values[kRun];
    load_strided(x + (begin + rank) * params.x_stride, params.x_stride << params.log2_runs,
                 searches ? count_within(end - begin - rank, params.log2_runs) : 0, values);
    int first = kRun;
#pragma unroll
    for (int i = kRun - 1; i >= 0; --i) first = values[i] != 0.0f ? i : first;
    if (first < kRun) atomicMin(&origin, begin + rank + (first << params.log2_runs));
  }
}

// The code for Blackwell spills if it has to fit four CTAs on an SM.
#if __CUDA_ARCH__ >= 1000
constexpr int kResidents = 3;
#else
constexpr int kResidents = 4;
#endif

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidents)
    scan(const __grid_constant__ ScanParams params) {
  __shared__ float tile[kThreads * (kRun + 1)];
  __shared__ long long origins[kThreads];
  __shared__ double carries[kThreads];
  ptx::pdl_launch_dependents();
  const int log2_runs = params.log2_runs, runs = 1 << log2_runs, width = kRun * runs;
  // The results start with the spans that the launch before has left in L2.
  const unsigned cta = params.phase == Phase::kResults ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int span = cta % params.spans;
  const int64_t first_row = int64_t{cta / params.spans} << (kLog2Threads - log2_runs);
  const int64_t begin = int64_t{span} * width << params.log2_tiles;
  const int64_t end = min(begin + (int64_t{width} << params.log2_tiles), params.length);
  // A thread loads, scans and stores from three seats, so that global accesses are coalesced.
  const Seat loader(log2_runs, params.loads_across), scanner(log2_runs, false),
      storer(log2_runs, params.stores_across);
  const auto exists = [&](const Seat& seat) { return first_row + seat.row < params.rows.count; };
  const auto offsets = [&](const Seat& seat) {
    return params.rows[exists(seat) ? first_row + seat.row : 0];
  };
  const auto spans_of = [&](const Seat& seat) { return (first_row + seat.row) * params.spans; };
  // The padding spreads both a row's runs and the rows over the banks.
  const auto staged = [&](const Seat& seat, int at) -> float& {
    return tile[seat.row * ((width + width / 32) | 1) + at + (at >> 5)];
  };
  const T* const x = static_cast<const T*>(params.x) + offsets(loader).x;
  const int64_t out = offsets(storer).out;
  ptx::pdl_wait();

  long long& origin = origins[loader.row];
  if (params.has_origins) {
    // Nearly always it lies in the first span.
    const int64_t first = exists(loader) ? params.origins[spans_of(loader)] : 0;
    if (loader.rank == 0) origin = first;
    __syncthreads();
    for (int each = loader.rank; each < params.spans && first == params.length; each += runs) {
      const int64_t found = params.origins[spans_of(loader) + each];
      if (found == params.length) continue;
      atomicMin(&origin, found);
      break;
    }
    __syncthreads();
  } else if (params.phase == Phase::kOrigins) {
    find_origin(params, x, loader.rank, begin, exists(loader) ? end : 0, origin);
    if (loader.rank == 0 && exists(loader)) params.origins[spans_of(loader) + span] = origin;
    return;
  } else {
    find_origin(params, x, loader.rank, 0, exists(loader) ? params.length : 0, origin);
  }

  Tree tree;
  double carry = 0.0;
  if (params.phase == Phase::kResults && span > 0) {
    for (int group = 0; group * runs <= span; ++group) {
      const int each = group * runs + scanner.rank;
      const bool is_earlier = each < span && exists(scanner);
      const double total = is_earlier ? params.totals[spans_of(scanner) + each] : 0.0;
      const double before = tree.add(log2_runs, group, total, 0.0);
      if (each == span) carries[scanner.row] = before;
    }
    __syncthreads();
    carry = carries[scanner.row];
  }

  // Where runs are whole vectors, each thread loads its own, and none is staged on its way in.
  using Run = Vector<T, kRun>;
  const bool is_direct = !__syncthreads_or(params.loads_across || params.x_stride != 1 ||
                                           reinterpret_cast<uintptr_t>(x + origin) % alignof(Run));
  float* const run = &staged(scanner, scanner.rank * kRun);
  unsigned number = 0;
  for (int64_t start = begin; start < end; start += width, ++number) {
    float values[kRun];
    const int log2_step = is_direct ? 0 : log2_runs;
    int64_t at = origin + start + (is_direct ? loader.rank * kRun : loader.rank);
    const int count = count_within(params.length - at, log2_step);
    if (is_direct && count == kRun) {
      const auto words = *reinterpret_cast<const Vector<uint32_t, sizeof(Run) / 4>*>(x + at);
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = convert<float>(bit_cast<Run>(words)[i]);
    } else {
      load_strided(x + at * params.x_stride, params.x_stride << log2_step, count, values);
    }
    __syncthreads();  // Others may still be reading the last tile.
    if (!is_direct) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) staged(loader, loader.rank + i * runs) = values[i];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = run[i];
    }
    float sum = 0.0f;
#pragma unroll
    for (float& value : values) value = sum += value;
    const double before = tree.add(log2_runs, number, sum, carry);
    if (params.phase == Phase::kTotals) continue;

    // Two floats stand for the double, so that no element takes fp64 arithmetic.
    const float high = before, low = isfinite(high) ? before - high : 0.0f;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = high + (low + values[i]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = staged(storer, storer.rank + i * runs);
    if (!exists(storer)) continue;
    params.out.as<T>([&](auto* data) {
      const int64_t first = origins[storer.row];
      at = first + start + storer.rank;
      store(data + out + at * params.out_stride, params.out_stride << log2_runs, values, 0,
            count_within(params.length - at, log2_runs));
#pragma unroll 1
      for (at = start + storer.rank; at < min(first, start + width); at += runs) {
        store(data + out + at * params.out_stride, 0, {0.0f}, 0,
              1);  // These lie before the origin.
      }
    });
  }
  // The last span may have no whole tree, and no other span needs its total.
  if (params.phase == Phase::kTotals && span + 1 < params.spans && scanner.rank == 0 &&
      exists(scanner)) {
    params.totals[spans_of(scanner) + span] = tree.stack[params.log2_tiles];
  }
}

// A thread takes a whole row of one run.
template <typename T>
__global__ void __launch_bounds__(kThreads, 6)
    scan_short(const __grid_constant__ ScanParams params) {
  constexpr int kLoads = 4;
  ptx::pdl_launch_dependents();
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const Offsets offsets = params.rows[row];
  const T* const x = static_cast<const T*>(params.x) + offsets.x;
  const int length = row < params.rows.count ? params.length : 0;
  ptx::pdl_wait();
  float sum = 0.0f;
#pragma unroll 1
  for (int at = 0; at < length; at += kLoads) {
    float values[kLoads];
    load_strided(x + at * params.x_stride, params.x_stride, length - at, values);
#pragma unroll
    for (float& value : values) value = sum += value;
    params.out.as<T>([&](auto* data) {
      store(data + offsets.out + at * params.out_stride, params.out_stride, values, 0, length - at);
    });
  }
}

// The buffers are x, out, the origins and the totals.
template <typename T>
Step prepare_scan(const Settings& settings) {
  const auto small = [&](const char* name) { return static_cast<int>(settings.integer(name)); };
  const ScanParams planned{Rows(settings),
                           Output(settings),
                           choose<Phase>(settings, "phase", {"origins", "totals", "results"}),
                           settings.integer("length"),
                           settings.integer("x_stride"),
                           settings.integer("out_stride"),
                           small("log2_runs"),
                           small("log2_tiles"),
                           small("spans"),
                           small("loads_across") != 0,
                           small("stores_across") != 0,
                           small("has_origins") != 0};
  const Launcher launch(planned.length <= kRun ? scan_short<T> : scan<T>,
                        settings.integer("blocks"), kThreads);
  return [=](const Call& call) {
    ScanParams params = planned;
    params.x = call.buffers[0];
    params.out.data = call.buffers[1];
    params.origins = static_cast<int64_t*>(call.buffers[2]);
    params.totals = static_cast<double*>(call.buffers[3]);
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::reduce
