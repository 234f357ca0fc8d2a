// The split-K reduction: adds the slices' partial results and applies the epilogue. With no slices
// it serves K = 0. A thread adds up to 32 partials for four neighbouring columns, and the threads
// that share those columns then add their results through shared memory.
//
// The order is a tree: partials are added in order from +0 in groups of 32, and the groups' results
// likewise. Trailing partials of zero, and the levels that they add, thus change no bit.
#pragma once

#include "../../divider.cuh"
#include "../../driver.h"
#include "../../ptx/pdl.cuh"
#include "../../ptx/pin.cuh"
#include "direct_epilogue.cuh"

namespace pmpp::gemm {
namespace {

// A run is the neighbouring columns that one thread takes.
constexpr int kThreads = 256, kRun = 4, kFewCtas = 64;

struct Params {
  TensorRef partials;  // its outer index is `outer * count + slice`; rows are padded to whole runs
  int count;
  int subtree;  // partials for each matrix of `out`, whose outer index counts subtrees fastest
  int groups;   // threads that share a run: a power of two
  uint32_t runs;
  Divider lanes, runs_per_row, rows, inner, subtrees;
  DirectEpilogue epilogue;
  // Unless this is none, a second output gets this function of `out`, in the same layout.
  Activation second;
  int64_t second_offset;  // bytes from `out`
};

// Adds the first `count` of up to `kRadix` runs, `stride` bytes apart, with many loads in flight.
__device__ __forceinline__ float4 add_group(const char* from, int64_t stride, int count) {
  constexpr int kLoadsInFlight = 16;
  float4 sum = {};
#pragma unroll 1
  for (count = min(count, kRadix); count > 0; count -= kLoadsInFlight) {
    float4 partials[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, from += stride) {
      partials[i] = i < count ? *reinterpret_cast<const float4*>(from) : float4{};
    }
#pragma unroll
    for (const float4& x : partials) sum.x += x.x, sum.y += x.y, sum.z += x.z, sum.w += x.w;
  }
  return sum;
}

template <typename Format>
__global__ void __launch_bounds__(kThreads, 2) reduce(const __grid_constant__ Params params) {
  __shared__ float4 level[kThreads];
  const DirectEpilogue& epilogue = params.epilogue;
  const int lanes = params.lanes.divisor;
  uint32_t group = threadIdx.x;
  const uint32_t lane = params.lanes.take(group);
  uint32_t index = blockIdx.x * lanes + lane;
  const bool inside = index < params.runs;
  Coord coord;
  coord.column = params.runs_per_row.take(index) * kRun;
  coord.row = params.rows.take(index);
  coord.inner = params.inner.take(index);
  coord.outer = index;

  const int start = params.subtrees.take(index) * params.subtree;
  const int count = inside ? min(params.count - start, params.subtree) : 0;
  Coord first = coord;
  first.outer = index * params.count + start + group * kRadix;
  // Computed before the PDL wait, which hides the constant-cache misses on these parameters.
  char* to = epilogue.out.at(coord);
  int is_fused = epilogue.is_fused();
  ptx::pin(to), ptx::pin_each(is_fused);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  float4 sum =
      add_group(params.partials.at(first), params.partials.outer, count - int(group) * kRadix);
#pragma unroll 1
  for (int left = params.groups; left > 1; left = (left + kRadix - 1) / kRadix) {
    level[threadIdx.x] = sum;
    __syncthreads();
    sum = add_group(reinterpret_cast<const char*>(level + lane) + group * kRadix * lanes * 16,
                    lanes * 16, left - int(group) * kRadix);
    __syncthreads();
  }
  if (!inside || group > 0) return;

  float values[kRun] = {sum.x, sum.y, sum.z, sum.w};
  if (__builtin_expect(is_fused, false)) epilogue.fuse_run<Format>(values, coord);
  epilogue.store_run<Format>(values, to, epilogue.n - coord.column);
  if constexpr (Format::kIs16Bit) {
    if (params.second == Activation::kNone) return;
    round_to<Format>(values);
    activate<Format>(values, params.second);
    epilogue.store_run<Format>(values, to + params.second_offset, epilogue.n - coord.column);
  }
}

// The buffers are the partials, out, bias, residual and second output.
template <typename Format>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const auto batch = settings.integers("batch");
  const int count = get("count"), subtree = get("subtree"), groups = get("groups");
  const int runs_per_row = (get("n") + kRun - 1) / kRun;
  const uint32_t runs = runs_per_row * get("m") * batch[0] * batch[1];
  // A small result gets small CTAs, which spread it over more SMs.
  int threads = groups > 1 ? kThreads : 64;
  while (threads > std::max(groups, 32) && int64_t{runs} * groups < kFewCtas * threads)
    threads /= 2;
  const int lanes = threads / groups;
  const Params planned{{settings, "partials"},
                       count,
                       subtree,
                       groups,
                       runs,
                       Divider(lanes),
                       Divider(runs_per_row),
                       Divider(get("m")),
                       Divider(batch[0]),
                       Divider(count > subtree ? (count + subtree - 1) / subtree : 1),
                       DirectEpilogue(settings),
                       static_cast<Activation>(get("second")),
                       0};
  const Launcher launch(reduce<Format>, (runs + lanes - 1) / lanes, threads);
  return [=](const Call& call) {
    Params params = planned;
    params.partials.bind(call.buffers[0]);
    params.epilogue.bind(call.buffers + 1);
    if (params.second != Activation::kNone) {
      params.second_offset = static_cast<char*>(call.buffers[4]) - params.epilogue.out.data;
    }
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::gemm
