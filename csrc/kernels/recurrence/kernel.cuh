// Linear attention, one token after the other, with a head's fp32 state in registers. A token meets
// the same instructions in prefill and in decode, wherever its sequence starts.
//
// The columns of a state are independent, so a CTA takes a slice of them. Producer warps convert
// and normalize the next few tokens into shared memory while the consumer warps walk the last few.
#pragma once

#include <algorithm>
#include <climits>
#include <iterator>

#include "../driver.h"
#include "../step.h"
#include "consumer.cuh"
#include "producer.cuh"

namespace pmpp::recurrence {
namespace {

template <typename S>
__global__ void __launch_bounds__(2 * kConsumers, S::kRows > 16 ? 1 : 2)
    recur(const __grid_constant__ Params p) {
  extern __shared__ float4 shared[];
  auto* const stages = reinterpret_cast<typename S::Stage*>(shared);
  const Place place = place_of<S>(p);
  const int rounds = (p.tokens + S::kTokens - 1) / S::kTokens;
  ptx::pdl_launch_dependents();

  if (threadIdx.x < kConsumers) {
    Consumer<S> consumer;
    ptx::pdl_wait();
    if (p.state.data) consumer.template move_state<false>(p, p.state, p.state_vectors, place);
    swap_stages();
    for (int round = 0; round < rounds; ++round) {
      consumer.consume(stages[round % 2], min(S::kTokens, p.tokens - round * S::kTokens));
      swap_stages();
    }
    consumer.template move_state<true>(p, p.final_state, p.final_vectors, place);
  } else if (p.dtype == Dtype::kBFloat16) {
    Producer<S, __nv_bfloat16>{p, place}.run(stages, rounds);
  } else if (p.dtype == Dtype::kFloat16) {
    Producer<S, __half>{p, place}.run(stages, rounds);
  } else {
    Producer<S, float>{p, place}.run(stages, rounds);
  }
}

// For one token, whose lanes load it themselves. Its time is mostly that of its instructions, so it
// takes only a square, dense state, and tells the compiler what that implies.
template <typename S, typename T>
__global__ void __launch_bounds__(kConsumers, S::kRows > 16 || S::kPerRow ? 2 : 4)
    decode(const __grid_constant__ Params given) {
  Params p = given;
  p.is_aligned = true, p.rows = S::kKey, p.columns = INT_MAX;
  for (Tensor* each : {&p.state, &p.final_state}) each->strides[2] = S::kKey, each->strides[3] = 1;
  const Place at = place_of<S>(p);
  Consumer<S> lane;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  Token<S, T, 4> token;
  token.load(p, at, 0, lane.part * 4);
  const auto v = *reinterpret_cast<const Vector<T, S::kColumns>*>(p.v.at<T>(at.batch, 0, at.head) +
                                                                  at.first_column + lane.column);
  lane.template move_state<false>(p, p.state, Vectors::kColumns, at);
  __syncwarp();  // No load is put off until the arithmetic needs it.

  typename Consumer<S>::Row value;
#pragma unroll
  for (int c = 0; c < S::kColumns; ++c) value[c] = convert<float>(v[c]);
  typename Consumer<S>::Key key{token.key(p), {}, token.decay()};
  if constexpr (S::kPerRow) key.decays = token.row_decays();
  const auto query = token.query(p);
  lane.absorb(key, lane.update_of(key, value, token.beta(p)));
  lane.template move_state<true>(p, p.final_state, Vectors::kColumns, at);
  const float out = lane.add_parts(lane.read(query));
  if (!lane.is_writer()) return;
  const int column = at.first_column + lane.own_column();
  if (p.fp32_out) p.out.at<float>(at.batch, 0, at.head)[column] = out;
  if (!p.fp32_out) p.out.at<T>(at.batch, 0, at.head)[column] = convert<T>(out);
}

// The buffers are the tensors of `Params`, in order.
template <typename S>
Step prepare(const Settings& settings) {
  static constexpr Tensor Params::* kTensors[] = {
      &Params::q,     &Params::k,         &Params::v,   &Params::g,          &Params::beta,
      &Params::state, &Params::sequences, &Params::out, &Params::final_state};
  Params planned{};
  const auto strides = settings.integers("strides");
  for (size_t i = 0; i < 4 * std::size(kTensors); ++i) {
    (planned.*kTensors[i / 4]).strides[i % 4] = strides.at(i);
  }
  planned.tokens = settings.integer("tokens");
  planned.heads = Divider(settings.integer("heads"));
  planned.heads_per_key = Divider(settings.integer("heads_per_key"));
  planned.rows = settings.integer("rows");
  planned.columns = settings.integer("columns");
  planned.slices = Divider((planned.columns + S::kSlice - 1) / S::kSlice);
  planned.dtype = static_cast<Dtype>(settings.integer("dtype"));
  planned.fp32_out = settings.integer("fp32_out");
  planned.state_vectors = static_cast<Vectors>(settings.integer("state_vectors"));
  planned.final_vectors = static_cast<Vectors>(settings.integer("final_vectors"));
  planned.fp32_beta = settings.integer("fp32_beta");
  planned.is_aligned = settings.integer("is_aligned");
  planned.normalize = settings.integer("normalize");
  const int64_t ctas = settings.integer("batch") * planned.heads.divisor * planned.slices.divisor;
  const auto decoder =
      planned.dtype == Dtype::kBFloat16 ? decode<S, __nv_bfloat16> : decode<S, __half>;
  // With no idle producers, an SM holds more states in flight.
  const int producers = (std::min(planned.tokens, S::kTokens) * kParts + 31) / 32 * 32;
  const int stages = planned.tokens > S::kTokens ? 2 : 1;
  const Launcher launch =
      settings.integer("decodes")
          ? Launcher(decoder, ctas, kConsumers)
          : Launcher(recur<S>, ctas, kConsumers + producers, stages * sizeof(typename S::Stage));
  return [=](const Call& call) {
    Params params = planned;
    for (size_t i = 0; i < std::size(kTensors); ++i) (params.*kTensors[i]).data = call.buffers[i];
    params.scale = call.scalars[0];
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::recurrence
