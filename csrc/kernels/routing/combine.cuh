// Adds up each token's rows, times their weights, in fp32 and in the order of its choices.
#pragma once

#include "../driver.h"
#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "../step.h"

namespace pmpp::routing {
namespace {

// A word is what one thread loads at a time. `width` and the steps of `rows` count words.
struct CombineParams {
  int64_t words, width, choices, row_step, column_step;
  int64_t last_row, place_steps[2], weight_steps[2];
  bool fp32_weights;
  const void *rows = nullptr, *weights = nullptr;
  const int* places = nullptr;
  void* out = nullptr;
};

template <typename T, int kCount>
__global__ void combine(const __grid_constant__ CombineParams params) {
  using Word = Vector<T, kCount>;
  ptx::pdl_launch_dependents();
  const int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t token = at / params.width, column = at % params.width;
  ptx::pdl_wait();
  if (at >= params.words) return;

  const Word* const rows = static_cast<const Word*>(params.rows) + column * params.column_step;
  float sums[kCount] = {};
#pragma unroll 4
  for (int choice = 0; choice < params.choices; ++choice) {
    const int64_t place =
        params.places[token * params.place_steps[0] + choice * params.place_steps[1]];
    const Word word = rows[min(max(place, int64_t{0}), params.last_row) * params.row_step];
    const int64_t own = token * params.weight_steps[0] + choice * params.weight_steps[1];
    const float weight = params.fp32_weights
                             ? static_cast<const float*>(params.weights)[own]
                             : convert<float>(static_cast<const T*>(params.weights)[own]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = __fadd_rn(sums[i], __fmul_rn(convert<float>(word[i]), weight));
    }
  }
  Word result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) result[i] = convert<T>(sums[i]);
  static_cast<Word*>(params.out)[at] = result;
}

// The buffers are rows, places, weights and out.
template <typename T, int kCount>
Step prepare_combine(const Settings& settings) {
  const auto places = settings.integers("place_steps"), weights = settings.integers("weight_steps");
  const CombineParams planned{settings.integer("words"),
                              settings.integer("width"),
                              settings.integer("choices"),
                              settings.integer("row_step"),
                              settings.integer("column_step"),
                              settings.integer("last_row"),
                              {places.at(0), places.at(1)},
                              {weights.at(0), weights.at(1)},
                              settings.integer("fp32_weights") != 0};
  const Launcher launch(combine<T, kCount>, settings.integer("blocks"),
                        settings.integer("threads"));
  return [=](const Call& call) {
    CombineParams params = planned;
    params.rows = call.buffers[0];
    params.places = static_cast<const int*>(call.buffers[1]);
    params.weights = call.buffers[2];
    params.out = call.buffers[3];
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::routing
