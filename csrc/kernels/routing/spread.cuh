// The dispatch of a mixture of experts: sorts the tokens' `top_k` choices by expert, and copies
// each token to the row of each of its choices. `places` holds those rows.
#pragma once

#include "../driver.h"
#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "../step.h"

namespace pmpp::routing {
namespace {

struct SortParams {
  int count, top_k, experts;
  int64_t token_stride, choice_stride;
  const int64_t* index = nullptr;
  int *offsets = nullptr, *places = nullptr;

  // An index out of range counts as an extra expert after the last.
  __device__ __forceinline__ int expert(int at) const {
    const int64_t given = index[at / top_k * token_stride + at % top_k * choice_stride];
    return given >= 0 && given < experts ? given : experts;
  }
};

// A stable counting sort, with one CTA for each expert. Each warp counts, in its share of the
// choices, those of lower experts and those of this one. A prefix sum then gives its first row.
__global__ void __launch_bounds__(1024) sort_by_expert(const __grid_constant__ SortParams params) {
  __shared__ int warp_less[32], warp_equal[32];
  ptx::pdl_launch_dependents();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int per_warp = (params.count + warps - 1) / warps, expert = blockIdx.x;
  const int start = warp * per_warp, end = min(start + per_warp, params.count);
  ptx::pdl_wait();

  int less = 0, equal = 0;
#pragma unroll 8
  for (int at = start + lane; at < end; at += 32) {
    const int found = params.expert(at);
    less += found < expert, equal += found == expert;
  }
  less = __reduce_add_sync(~0u, less), equal = __reduce_add_sync(~0u, equal);
  if (lane == 0) warp_less[warp] = less, warp_equal[warp] = equal;
  __syncthreads();

  const int before = (lane < warps ? warp_less[lane] : 0) + (lane < warp ? warp_equal[lane] : 0);
  int place = __reduce_add_sync(~0u, before);
  if (threadIdx.x == blockDim.x - 1 && expert < params.experts) {
    params.offsets[expert] = place + equal;
  }
  if (equal == 0) return;
#pragma unroll 4
  for (int first = start; first < end; first += 32) {
    const bool is_own = first + lane < end && params.expert(first + lane) == expert;
    const uint32_t lanes = __ballot_sync(~0u, is_own);
    if (is_own) params.places[first + lane] = place + __popc(lanes & ((1u << lane) - 1));
    place += __popc(lanes);
  }
}

// The buffers are index, offsets and places.
Step prepare_sort(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const SortParams planned{get("count"), get("top_k"), get("experts"),
                           settings.integer("token_stride"), settings.integer("choice_stride")};
  const Launcher launch(sort_by_expert, planned.experts + 1, get("threads"));
  return [=](const Call& call) {
    SortParams params = planned;
    params.index = static_cast<const int64_t*>(call.buffers[0]);
    params.offsets = static_cast<int*>(call.buffers[1]);
    params.places = static_cast<int*>(call.buffers[2]);
    launch(&params, call);
  };
}

// A word is what one thread copies at a time. Sizes and strides count words.
template <typename Word>
struct SpreadParams {
  int64_t num_words, width, top_k, row_stride, column_stride;
  const Word* x = nullptr;
  const int* places = nullptr;
  Word* rows = nullptr;
};

template <typename Word>
__global__ void spread(const __grid_constant__ SpreadParams<Word> params) {
  ptx::pdl_launch_dependents();
  const int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t token = at / params.width, column = at % params.width;
  ptx::pdl_wait();
  if (at >= params.num_words) return;
  const Word word = params.x[token * params.row_stride + column * params.column_stride];
  const int* __restrict__ const places = params.places + token * params.top_k;
  Word* __restrict__ const rows = params.rows + column;
#pragma unroll 4
  for (int choice = 0; choice < params.top_k; ++choice) rows[places[choice] * params.width] = word;
}

// The buffers are x, places and rows.
template <typename Word>
Step prepare_spread(const Settings& settings) {
  const SpreadParams<Word> planned{settings.integer("num_words"), settings.integer("width"),
                                   settings.integer("top_k"), settings.integer("row_stride"),
                                   settings.integer("column_stride")};
  const Launcher launch(spread<Word>, settings.integer("blocks"), settings.integer("threads"));
  return [=](const Call& call) {
    SpreadParams<Word> params = planned;
    params.x = static_cast<const Word*>(call.buffers[0]);
    params.places = static_cast<const int*>(call.buffers[1]);
    params.rows = static_cast<Word*>(call.buffers[2]);
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::routing
