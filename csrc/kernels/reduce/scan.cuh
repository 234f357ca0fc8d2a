// Running sums. A row is cut into spans that are counted from its first element other than zero,
// so zeros before it move nothing. A warp sums a span, and spans are added in order, in fp64.
#pragma once

#include "rows.cuh"

namespace pmpp::reduce {
namespace {

// Tiles of one element for each lane. Changing their number changes results.
constexpr int kTiles = 8, kSpan = 32 * kTiles;

struct ScanParams {
  Rows rows;
  Output out;
  // `1 << warp_bits` warps share a row.
  int warp_bits;
  int64_t length, x_step, out_step;
  const void* x = nullptr;
};

// Zero outside the row.
template <typename T>
__device__ __forceinline__ void load_span(const T* x, int64_t step, int64_t length, int64_t start,
                                          float (&values)[kTiles]) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int64_t at = start + 32 * tile + threadIdx.x % 32;
    values[tile] = at >= 0 && at < length ? convert<float>(x[at * step]) : 0.0f;
  }
}

// Where the spans start: at or before 0, and in step with the first element other than zero.
template <typename T>
__device__ __forceinline__ int find_origin(const T* x, int64_t step, int64_t length) {
  for (int64_t start = 0; start < length; start += kSpan) {
    float values[kTiles];
    load_span(x, step, length, start, values);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (const unsigned found = __ballot_sync(kAllLanes, values[tile] != 0.0f)) {
        return (32 * tile + __ffs(found) - 1 - kSpan) % kSpan;
      }
    }
  }
  return 0;
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) scan(const __grid_constant__ ScanParams params) {
  __shared__ float totals[2][kMaxThreads / 32];
  ptx::pdl_launch_dependents();
  const int lane = threadIdx.x % 32, warps = 1 << params.warp_bits;
  const int warp = threadIdx.x / 32, own = warp & (warps - 1);
  const int64_t row = (int64_t{blockIdx.x} * (blockDim.x / 32) + warp) >> params.warp_bits;
  const int64_t length = row < params.rows.count ? params.length : 0;
  const Place place = params.rows[length ? row : 0];
  const T* const x = static_cast<const T*>(params.x) + place.x;
  ptx::pdl_wait();

  const int origin = find_origin(x, params.x_step, length) + own * kSpan;
  double carry = 0.0;
  int side = 0;
  // Every row of the block takes the same number of rounds, since they share barriers.
  for (int64_t round = 0; round < params.length + kSpan - 1; round += warps * kSpan, side ^= 1) {
    const int64_t start = origin + round;
    float values[kTiles], total = 0.0f;
    load_span(x, params.x_step, length, start, values);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (start + 32 * tile <= -32 || start + 32 * tile >= length) continue;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(kAllLanes, values[tile], distance);
        if (lane >= distance) values[tile] += earlier;
      }
      values[tile] += total;
      total = __shfl_sync(kAllLanes, values[tile], 31);
    }
    double before = carry;
    if (warps == 1) {
      carry += total;
    } else {
      if (lane == 0) totals[side][warp] = total;
      __syncthreads();
      for (int other = 0; other < warps; ++other) {
        if (other == own) before = carry;
        carry += totals[side][warp - own + other];
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int64_t at = start + 32 * tile + lane;
      if (at >= 0 && at < length) {
        params.out.store(place.out + at * params.out_step, before + values[tile]);
      }
    }
  }
}

// The buffers are x and out.
template <typename T>
Step prepare_scan(const Settings& settings) {
  const ScanParams planned{Rows(settings),
                           Output(settings),
                           static_cast<int>(settings.integer("warp_bits")),
                           settings.integer("length"),
                           settings.integer("x_step"),
                           settings.integer("out_step")};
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
