// Sorts the tokens' choices by expert, and copies each token to the rows that it is given.
#pragma once

#include "../driver.h"
#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "../step.h"

namespace pmpp::routing {
namespace {

struct OrderParams {
  int count, choices, experts;
  int64_t token_step, choice_step;
  const int64_t* index = nullptr;
  int *offsets = nullptr, *places = nullptr;

  // A choice that names no expert counts as one after the last.
  __device__ __forceinline__ int expert(int at) const {
    const int64_t given = index[at / choices * token_step + at % choices * choice_step];
    return given >= 0 && given < experts ? given : experts;
  }
};

// A stable counting sort. Each block places one expert's choices, and each warp a span of those.
__global__ void __launch_bounds__(1024) order(const __grid_constant__ OrderParams params) {
  __shared__ int earlier[32], own[32];
  ptx::pdl_launch_dependents();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int span = (params.count + warps - 1) / warps, expert = blockIdx.x;
  const int start = warp * span, end = min(start + span, params.count);
  ptx::pdl_wait();

  int fewer = 0, equal = 0;
#pragma unroll 8
  for (int at = start + lane; at < end; at += 32) {
    const int found = params.expert(at);
    fewer += found < expert, equal += found == expert;
  }
  fewer = __reduce_add_sync(~0u, fewer), equal = __reduce_add_sync(~0u, equal);
  if (lane == 0) earlier[warp] = fewer, own[warp] = equal;
  __syncthreads();

  const int before = (lane < warps ? earlier[lane] : 0) + (lane < warp ? own[lane] : 0);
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
Step prepare_order(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const OrderParams planned{get("count"), get("choices"), get("experts"),
                            settings.integer("token_step"), settings.integer("choice_step")};
  const Launcher launch(order, planned.experts + 1, get("threads"));
  return [=](const Call& call) {
    OrderParams params = planned;
    params.index = static_cast<const int64_t*>(call.buffers[0]);
    params.offsets = static_cast<int*>(call.buffers[1]);
    params.places = static_cast<int*>(call.buffers[2]);
    launch(&params, call);
  };
}

// Sizes and steps count words.
template <typename Word>
struct SpreadParams {
  int64_t words, width, choices, row_step, column_step;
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
  if (at >= params.words) return;
  const Word word = params.x[token * params.row_step + column * params.column_step];
  const int* __restrict__ const places = params.places + token * params.choices;
  Word* __restrict__ const rows = params.rows + column;
#pragma unroll 4
  for (int choice = 0; choice < params.choices; ++choice)
    rows[places[choice] * params.width] = word;
}

// The buffers are x, places and rows.
template <typename Word>
Step prepare_spread(const Settings& settings) {
  const SpreadParams<Word> planned{settings.integer("words"), settings.integer("width"),
                                   settings.integer("choices"), settings.integer("row_step"),
                                   settings.integer("column_step")};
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
