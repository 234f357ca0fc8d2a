// The combine of a mixture of experts: adds up each token's `top_k` rows, times their router
// weights, in fp32 and in the order of the token's choices.
#pragma once

#include "../driver.h"
#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "../step.h"

namespace pmpp::routing {
namespace {

// A word is what one thread loads at a time. `width` and the strides of `rows` count words.
// `places` holds the row of each choice.
struct CombineParams {
  int64_t num_words, width, top_k, row_stride, column_stride;
  int64_t last_row, place_strides[2], weight_strides[2];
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
  if (at >= params.num_words) return;

  const Word* const rows = static_cast<const Word*>(params.rows) + column * params.column_stride;
  float acc[kCount] = {};
#pragma unroll 4
  for (int choice = 0; choice < params.top_k; ++choice) {
    const int64_t place =
        params.places[token * params.place_strides[0] + choice * params.place_strides[1]];
    const Word word = rows[min(max(place, int64_t{0}), params.last_row) * params.row_stride];
    const int64_t weight_offset =
        token * params.weight_strides[0] + choice * params.weight_strides[1];
    const float weight = params.fp32_weights
                             ? static_cast<const float*>(params.weights)[weight_offset]
                             : convert<float>(static_cast<const T*>(params.weights)[weight_offset]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      acc[i] = __fadd_rn(acc[i], __fmul_rn(convert<float>(word[i]), weight));
    }
  }
  Word result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) result[i] = convert<T>(acc[i]);
  static_cast<Word*>(params.out)[at] = result;
}

// The buffers are rows, places, weights and out.
template <typename T, int kCount>
Step prepare_combine(const Settings& settings) {
  const auto places = settings.integers("place_strides"),
             weights = settings.integers("weight_strides");
  const CombineParams planned{settings.integer("num_words"),
                              settings.integer("width"),
                              settings.integer("top_k"),
                              settings.integer("row_stride"),
                              settings.integer("column_stride"),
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
