// Inclusive prefix sums. A row is cut into segments that are counted from its first non-zero
// element, so leading zeros change no bit. A warp scans a segment with shuffles, and the segments'
// totals are added in order, in fp64.
#pragma once

#include "rows.cuh"

namespace pmpp::reduce {
namespace {

// A segment is `kTiles` tiles of one element for each lane. Changing its length changes results.
constexpr int kTiles = 8, kSegment = 32 * kTiles;

struct ScanParams {
  Rows rows;
  Output out;
  // 2^log2_warps warps share a row.
  int log2_warps;
  int64_t length, x_stride, out_stride;
  const void* x = nullptr;
};

// Loads the segment at `start`, with zeros outside the row.
template <typename T>
__device__ __forceinline__ void load_segment(const T* x, int64_t step, int64_t length,
                                             int64_t start, float (&values)[kTiles]) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int64_t at = start + 32 * tile + threadIdx.x % 32;
    values[tile] = at >= 0 && at < length ? convert<float>(x[at * step]) : 0.0f;
  }
}

// The start of the first segment: at or before 0, such that the first non-zero element starts one.
template <typename T>
__device__ __forceinline__ int find_origin(const T* x, int64_t step, int64_t length) {
  for (int64_t start = 0; start < length; start += kSegment) {
    float values[kTiles];
    load_segment(x, step, length, start, values);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (const unsigned found = __ballot_sync(kFullMask, values[tile] != 0.0f)) {
        return (32 * tile + __ffs(found) - 1 - kSegment) % kSegment;
      }
    }
  }
  return 0;
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) scan(const __grid_constant__ ScanParams params) {
  __shared__ float totals[2][kMaxThreads / 32];
  ptx::pdl_launch_dependents();
  const int lane = threadIdx.x % 32, warps = 1 << params.log2_warps;
  const int warp = threadIdx.x / 32, warp_in_row = warp & (warps - 1);
  const int64_t row = (int64_t{blockIdx.x} * (blockDim.x / 32) + warp) >> params.log2_warps;
  const int64_t length = row < params.rows.count ? params.length : 0;
  const Offsets offsets = params.rows[length ? row : 0];
  const T* const x = static_cast<const T*>(params.x) + offsets.x;
  ptx::pdl_wait();

  const int origin = find_origin(x, params.x_stride, length) + warp_in_row * kSegment;
  double carry = 0.0;
  int buffer = 0;
  // Every row of the CTA takes the same number of rounds, since they share barriers.
  for (int64_t round = 0; round < params.length + kSegment - 1;
       round += warps * kSegment, buffer ^= 1) {
    const int64_t start = origin + round;
    float values[kTiles], total = 0.0f;
    load_segment(x, params.x_stride, length, start, values);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (start + 32 * tile <= -32 || start + 32 * tile >= length) continue;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(kFullMask, values[tile], distance);
        if (lane >= distance) values[tile] += earlier;
      }
      values[tile] += total;
      total = __shfl_sync(kFullMask, values[tile], 31);
    }
    double before = carry;
    if (warps == 1) {
      carry += total;
    } else {
      if (lane == 0) totals[buffer][warp] = total;
      __syncthreads();
      for (int other = 0; other < warps; ++other) {
        if (other == warp_in_row) before = carry;
        carry += totals[buffer][warp - warp_in_row + other];
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int64_t at = start + 32 * tile + lane;
      if (at >= 0 && at < length) {
        params.out.store(offsets.out + at * params.out_stride, before + values[tile]);
      }
    }
  }
}

// The buffers are x and out.
template <typename T>
Step prepare_scan(const Settings& settings) {
  const ScanParams planned{Rows(settings),
                           Output(settings),
                           static_cast<int>(settings.integer("log2_warps")),
                           settings.integer("length"),
                           settings.integer("x_stride"),
                           settings.integer("out_stride")};
  const Launcher launch(scan<T>, settings.integer("blocks"), settings.integer("threads"));
  return [=](const Call& call) {
    ScanParams params = planned;
    params.x = call.buffers[0];
    params.out.data = call.buffers[1];
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::reduce
