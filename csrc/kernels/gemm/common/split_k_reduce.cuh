// Adds the partial sums of K's spans and applies the epilogue. With none at all it serves K = 0.
//
// The order is a tree: parts are added in order from +0 in groups of 32, and the groups' sums
// likewise. Parts of zero at the end, and the levels that they bring, thus change nothing.
#pragma once

#include "../../driver.h"
#include "../../ptx/pdl.cuh"
#include "../../ptx/pin.cuh"
#include "epilogue.cuh"

namespace pmpp::gemm {
namespace {

// A thread adds one group of parts for a run of neighbouring columns.
constexpr int kThreads = 256, kRun = 4, kFewBlocks = 64;

struct Params {
  Strided parts;  // its outer index is `outer * count + part`; rows are padded to whole runs
  int count;
  int subtree;  // parts for each matrix of `out`, whose outer index counts subtrees fastest
  int groups;   // threads that share a run: a power of two
  uint32_t runs;
  Divider lanes, across, down, inner, subtrees;
  Epilogue epilogue;
  // Unless this is none, a second output gets this function of `out`, in the same layout.
  Activation second;
  int64_t second_offset;  // bytes from `out`
};

// The first `count` of up to `kRadix` runs, `stride` bytes apart. Loads go ahead of their use.
__device__ __forceinline__ float4 add_group(const char* from, int64_t stride, int count) {
  constexpr int kAhead = 16;
  float4 sum = {};
#pragma unroll 1
  for (count = min(count, kRadix); count > 0; count -= kAhead) {
    float4 parts[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i, from += stride) {
      parts[i] = i < count ? *reinterpret_cast<const float4*>(from) : float4{};
    }
#pragma unroll
    for (const float4& x : parts) sum.x += x.x, sum.y += x.y, sum.z += x.z, sum.w += x.w;
  }
  return sum;
}

template <typename Format>
__global__ void __launch_bounds__(kThreads, 2) reduce(const __grid_constant__ Params params) {
  __shared__ float4 level[kThreads];
  const Epilogue& epilogue = params.epilogue;
  const int lanes = params.lanes.divisor;
  uint32_t group = threadIdx.x;
  const uint32_t lane = params.lanes.take(group);
  uint32_t index = blockIdx.x * lanes + lane;
  const bool inside = index < params.runs;
  Place place;
  place.column = params.across.take(index) * kRun;
  place.row = params.down.take(index);
  place.inner = params.inner.take(index);
  place.outer = index;

  const int start = params.subtrees.take(index) * params.subtree;
  const int count = inside ? min(params.count - start, params.subtree) : 0;
  Place first = place;
  first.outer = index * params.count + start + group * kRadix;
  // Done here, since reading the parameters of the result would wait for the constant cache.
  char* to = epilogue.out.at(place);
  int is_fused = epilogue.is_fused();
  ptx::pin(to), ptx::pin_each(is_fused);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  float4 sum = add_group(params.parts.at(first), params.parts.outer, count - int(group) * kRadix);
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
  if (__builtin_expect(is_fused, false)) epilogue.fuse_run<Format>(values, place);
  epilogue.store_run<Format>(values, to, epilogue.n - place.column);
  if constexpr (Format::kNarrow) {
    if (params.second == Activation::kNone) return;
#pragma unroll
    for (float& x : values) x = Format::unpack(Format::pack(x, 0.f)).x;
    activate(values, params.second);
    epilogue.store_run<Format>(values, to + params.second_offset, epilogue.n - place.column);
  }
}

// The buffers are the partial sums, out, bias, residual and second output.
template <typename Format>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const auto batch = settings.integers("batch");
  const int count = get("count"), subtree = get("subtree"), groups = get("groups");
  const int across = (get("n") + kRun - 1) / kRun;
  const uint32_t runs = across * get("m") * batch[0] * batch[1];
  // Small blocks spread few sums over many multiprocessors.
  int threads = groups > 1 ? kThreads : 64;
  while (threads > std::max(groups, 32) && int64_t{runs} * groups < kFewBlocks * threads)
    threads /= 2;
  const int lanes = threads / groups;
  const Params planned{{settings, "parts"},
                       count,
                       subtree,
                       groups,
                       runs,
                       Divider(lanes),
                       Divider(across),
                       Divider(get("m")),
                       Divider(batch[0]),
                       Divider(count > subtree ? (count + subtree - 1) / subtree : 1),
                       Epilogue(settings),
                       static_cast<Activation>(get("second")),
                       0};
  const Launcher launch(reduce<Format>, (runs + lanes - 1) / lanes, threads);
  return [=](const Call& call) {
    Params params = planned;
    params.parts.bind(call.buffers[0]);
    params.epilogue.bind(call.buffers + 1);
    if (params.second != Activation::kNone) {
      params.second_offset = static_cast<char*>(call.buffers[4]) - params.epilogue.out.data;
    }
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::gemm
