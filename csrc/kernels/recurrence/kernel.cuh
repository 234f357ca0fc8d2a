// Linear attention, one token after the other, with a head's fp32 state in registers. A token meets
// the same instructions in prefill and in decode, wherever its sequence starts.
//
// The columns of a state are independent, so a CTA takes a slice of them. Producer warps convert
// and normalize the next few tokens into shared memory while the consumer warps walk the last few.
#pragma once

#include <algorithm>
#include <iterator>

#include "../driver.h"
#include "../element.cuh"
#include "../ptx/pdl.cuh"
#include "../ptx/pin.cuh"
#include "../step.h"

namespace pmpp::recurrence {
namespace {

// Mamba-2 adds each value to the state. The delta rule first subtracts what the state predicts,
// and Kimi's form of it has a decay for each row.
enum class Rule { kAdd, kDelta, kRowDelta };
enum class Dtype { kFloat16, kBFloat16, kFloat32 };
// The axis along which a state is made of aligned vectors.
enum class Vectors { kNone, kRows, kColumns };

constexpr int kConsumers = 128;
// The lanes that share a column. This fixes the order of its sums, so it is never tuned.
constexpr int kParts = 8;
constexpr unsigned kAllLanes = ~0u;

// The axes are batch, token, head and a dense width. A state's are batch, head, row and column.
struct Tensor {
  void* data;
  int64_t strides[4];

  template <typename T>
  __device__ T* at(int64_t first, int64_t second, int64_t third) const {
    return static_cast<T*>(data) + first * strides[0] + second * strides[1] + third * strides[2];
  }
};

struct Params {
  Tensor q, k, v, g, beta, state, sequences, out, final_state;
  int tokens, heads, heads_per_key, rows, columns, slices;
  Dtype dtype;
  Vectors state_vectors, final_vectors;
  bool fp32_beta, fp32_out, normalize;
  // Whether the heads of q, k, v and a decay for each row are made of aligned runs of four.
  bool is_aligned;
  float scale;
};

// A lane holds `kRows` by `kColumns` of the state.
template <Rule kRule_, int kRows_, int kColumns_, int kStyle_ = 0>
struct Shape {
  static constexpr int kStyle = kStyle_;
  static constexpr Rule kRule = kRule_;
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr int kSlice = kConsumers / kParts * kColumns, kTokens = kRows > 16 ? 8 : 16;
  static constexpr int kKey = kRows * kParts;
  static constexpr bool kPerRow = kRule == Rule::kRowDelta;

  struct alignas(16) Stage {
    float q[kTokens][kKey], k[kTokens][kKey];
    float row_decay[kPerRow ? kTokens : 1][kKey];
    float v[kTokens][kSlice], out[kTokens][kSlice + kParts];
    float2 decay_and_beta[kTokens];
    int is_start[kTokens];
  };
};

struct Place {
  int batch, head, key_head, first_column;
};

// Both kinds of warp meet here, from branches of their own.
__device__ void swap_stages() { __barrier_sync(0); }

// One of a token's `kParts` lanes takes every `kParts`th run of four elements.
template <typename T, int kCount>
struct Runs {
  static constexpr int kStep = 4 * kParts;
  Vector<T, 4> runs[kCount / kStep];

  // `from` is this lane's first element, and those from `count` on are zeros.
  __device__ void load(const T* from, int count, bool is_aligned) {
#pragma unroll
    for (int i = 0; i < kCount; i += kStep) {
      auto& run = runs[i / kStep] = {};
      if (is_aligned && i < count) run = *reinterpret_cast<const Vector<T, 4>*>(from + i);
    }
    if (is_aligned) return;
    // Unless it is pinned, each element's address keeps registers throughout the caller's loop.
    char* address = reinterpret_cast<char*>(const_cast<T*>(from));
    ptx::pin(address);
    from = reinterpret_cast<T*>(address);
#pragma unroll
    for (int i = 0; i < kCount / kParts; ++i) {
      if (const int at = i / 4 * kStep + i % 4; at < count) runs[i / 4][i % 4] = from[at];
    }
  }

  // Writes `function` of each element, in fp32. `to` is this lane's first element.
  template <typename Function>
  __device__ void stage(float* to, Function function) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kStep) {
      Vector<float, 4> run;
#pragma unroll
      for (int j = 0; j < 4; ++j) run[j] = function(convert<float>(runs[i / kStep][j]));
      *reinterpret_cast<Vector<float, 4>*>(to + i) = run;
    }
  }

  __device__ float inverse_norm() const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kCount / kParts; ++i) {
      const float value = convert<float>(runs[i / 4][i % 4]);
      sums[i % 4] = fmaf(value, value, sums[i % 4]);
    }
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
#pragma unroll
    for (int mask = 1; mask < kParts; mask *= 2) sum += __shfl_xor_sync(kAllLanes, sum, mask);
    return rsqrtf(sum + 1e-6f);
  }
};

// `kParts` lanes stage each token, and store its output two rounds later.
template <typename S, typename T>
struct Producer {
  const Params& p;
  const Place at;
  const int slot = (threadIdx.x - kConsumers) / kParts, first = threadIdx.x % kParts * 4;
  const int column = at.first_column + first;

  // The next token to be staged. Its loads have a whole round to arrive.
  Runs<T, S::kKey> q, k;
  Runs<T, S::kSlice> v;
  Runs<float, S::kKey> row_g;
  float g, fp32_beta;
  T beta;
  int64_t sequence = 0, sequence_before = 0;

  // A warp stays whole for its shuffles, so lanes past the end repeat the last token.
  __device__ void load(int round) {
    const int token = min(round * S::kTokens + slot, p.tokens - 1), rows = p.rows - first;
    q.load(p.q.at<T>(at.batch, token, at.key_head) + first, rows, p.is_aligned);
    k.load(p.k.at<T>(at.batch, token, at.key_head) + first, rows, p.is_aligned);
    v.load(p.v.at<T>(at.batch, token, at.head) + column, p.columns - column, p.is_aligned);
    const float* const decays = p.g.at<float>(at.batch, token, at.head);
    if constexpr (S::kPerRow) row_g.load(decays + first, rows, p.is_aligned);
    g = *decays;
    if (p.fp32_beta) fp32_beta = *p.beta.at<float>(at.batch, token, at.head);
    if (!p.fp32_beta) beta = *p.beta.at<T>(at.batch, token, at.head);
    if (p.sequences.data) {
      sequence = *p.sequences.at<int64_t>(at.batch, token, 0);
      sequence_before = *p.sequences.at<int64_t>(at.batch, max(token - 1, 0), 0);
    }
  }

  __device__ void fill(typename S::Stage& stage) const {
    const float q_norm = q.inverse_norm(), k_norm = k.inverse_norm();
    const float q_factor = p.normalize ? q_norm * p.scale : p.scale;
    const float k_factor = p.normalize ? k_norm : 1.f;
    q.stage(stage.q[slot] + first, [=](float x) { return x * q_factor; });
    k.stage(stage.k[slot] + first, [=](float x) { return x * k_factor; });
    v.stage(stage.v[slot] + first, [](float x) { return x; });
    if constexpr (S::kPerRow) {
      row_g.stage(stage.row_decay[slot] + first, [](float x) { return expf(x); });
    }
    // A token's lanes all write the same values.
    stage.decay_and_beta[slot] = {expf(g), p.fp32_beta ? fp32_beta : convert<float>(beta)};
    stage.is_start[slot] = sequence != sequence_before;
  }

  template <typename Out>
  __device__ void drain(const typename S::Stage& stage, int token) const {
    Out* const to = p.out.at<Out>(at.batch, token, at.head) + at.first_column;
#pragma unroll
    for (int i = 0; i < S::kSlice; i += kParts) {
      const int own = i + first / 4;
      if (own < p.columns - at.first_column) to[own] = convert<Out>(stage.out[slot][own]);
    }
  }

  __device__ void run(typename S::Stage* stages, int rounds) {
    ptx::pdl_wait();
#pragma unroll 1
    for (int round = -1; round < rounds + 2; ++round) {
      auto& stage = stages[round & 1];
      if (0 <= round && round < rounds) fill(stage);
      if (round + 1 < rounds) load(round + 1);
      if (const int token = (round - 2) * S::kTokens + slot; round >= 2 && token < p.tokens) {
        p.fp32_out ? drain<float>(stage, token) : drain<T>(stage, token);
      }
      if (0 <= round && round <= rounds) swap_stages();
    }
  }
};

// A lane's part of the state. Its rows come in runs of four, so that they load as vectors.
template <typename S>
struct Consumer {
  static constexpr int kRows = S::kRows, kColumns = S::kColumns;
  using Run = Vector<float, 4>;
  using Row = Vector<float, kColumns>;

  const int part = threadIdx.x % 32 / 4;
  const int column = (threadIdx.x / 32 * 4 + threadIdx.x % 4) * kColumns;
  Row state[kRows] = {};

  __device__ int row_of(int i) const { return (i / 4 * kParts + part) * 4 + i % 4; }

  template <bool kStore>
  __device__ void move_state(const Params& p, const Tensor& tensor, Vectors vectors, Place place) {
    const auto move = [](auto& held, auto* stored) {
      if constexpr (kStore)
        *stored = held;
      else
        held = *stored;
    };
    const int first = place.first_column + column;
    float* const base = tensor.at<float>(place.batch, place.head, 0) + first * tensor.strides[3];
    if (vectors == Vectors::kColumns) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        Row* const row = reinterpret_cast<Row*>(base + row_of(i) * tensor.strides[2]);
        if (row_of(i) < p.rows && first < p.columns) move(state[i], row);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kRows; i += 4) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        if (row_of(i) >= p.rows || first + c >= p.columns) continue;
        float* const at = base + row_of(i) * tensor.strides[2] + c * tensor.strides[3];
        Run run = {state[i][c], state[i + 1][c], state[i + 2][c], state[i + 3][c]};
        if (vectors == Vectors::kRows) {
          move(run, reinterpret_cast<Run*>(at));
        } else {
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            if (row_of(i + j) < p.rows) move(run[j], at + j * tensor.strides[2]);
          }
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) state[i + j][c] = run[j];
      }
    }
  }

  __device__ Vector<float, kRows> own_rows(const float* all) const {
    Vector<float, kRows> own;
#pragma unroll
    for (int i = 0; i < kRows; i += 4) {
      *reinterpret_cast<Run*>(&own[i]) = *reinterpret_cast<const Run*>(all + row_of(i));
    }
    return own;
  }

  // This lane's part of `vector` times the state.
  __device__ Row read(const Vector<float, kRows>& vector) const {
    Row sums = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) sums[c] = fmaf(vector[i], state[i][c], sums[c]);
    }
    return sums;
  }

  // A token's key, its decays, and this lane's part of what the state predicts for it.
  struct Key {
    Vector<float, kRows> rows, decays;
    Row predicted;
  };

  __device__ Key look_up(const typename S::Stage& stage, int slot) const {
    Key key{own_rows(stage.k[slot])};
    auto decayed = key.rows;
    if constexpr (S::kPerRow) {
      key.decays = own_rows(stage.row_decay[slot]);
#pragma unroll
      for (int i = 0; i < kRows; ++i) decayed[i] *= key.decays[i];
    }
    if constexpr (S::kRule != Rule::kAdd) key.predicted = read(decayed);
    return key;
  }

  // What a token adds to each column, for each unit of its key.
  __device__ Row update_of(const typename S::Stage& stage, int slot, Row predicted) const {
    const auto [decay, beta] = stage.decay_and_beta[slot];
    Row update = *reinterpret_cast<const Row*>(&stage.v[slot][column]);
    if constexpr (S::kRule != Rule::kAdd) {
#pragma unroll
      for (int mask = 16; mask >= 4; mask /= 2) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          predicted[c] += __shfl_xor_sync(kAllLanes, predicted[c], mask);
        }
      }
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        update[c] = fmaf(predicted[c], S::kPerRow ? -1.f : -decay, update[c]);
      }
    }
#pragma unroll
    for (int c = 0; c < kColumns; ++c) update[c] = __fmul_rn(update[c], beta);
    return update;
  }

  __device__ void absorb(const typename S::Stage& stage, int slot, const Key& key, Row update) {
    const float decay = stage.decay_and_beta[slot].x;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const float kept = __fmul_rn(state[i][c], S::kPerRow ? key.decays[i] : decay);
        state[i][c] = fmaf(key.rows[i], update[c], kept);
      }
    }
  }

  // Adds up the parts of column `part * kColumns / kParts`. While a lane has several columns, it
  // hands half of them to its partner in each round.
  __device__ float add_parts(Row sums) const {
#pragma unroll
    for (int mask = 16, half = kColumns / 2; mask >= 4; mask /= 2, half /= 2) {
      const bool is_upper = threadIdx.x & mask;
#pragma unroll
      for (int c = 0; c < max(half, 1); ++c) {
        const float low = sums[c], high = sums[c + half];
        sums[c] = (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, mask);
      }
    }
    return sums[0];
  }

  // Walks the first `count` tokens of a stage, and leaves their outputs there for the producers.
  __device__ void consume(typename S::Stage& stage, int count) {
    const int lane = threadIdx.x % 32;
    const unsigned starts = __ballot_sync(kAllLanes, lane < count && stage.is_start[lane]);
    for (int slot = 0; slot < count;) {
      if (starts >> slot & 1) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) state[i] = {};
      }
      const int end = slot + __ffs((starts | 1u << count) >> (slot + 1));
      // A token's output is computed during the next token's shuffles, to hide their latency.
      const int own = column + part * kColumns / kParts;
      const bool is_writer = part % (kParts / kColumns) == 0;
      Key key = look_up(stage, slot);
      absorb(stage, slot, key, update_of(stage, slot, key.predicted));
      if constexpr (S::kStyle == 1) {
        if (++slot < end) key = look_up(stage, slot);
#pragma unroll 1
        for (; slot < end; ++slot) {
          const Row update = update_of(stage, slot, key.predicted);
          const float out = add_parts(read(own_rows(stage.q[slot - 1])));
          absorb(stage, slot, key, update);
          key = look_up(stage, min(slot + 1, end - 1));
          if (is_writer) stage.out[slot - 1][own] = out;
        }
      } else {
#pragma unroll(S::kStyle == 2 ? 3 : 1)
        for (++slot; slot < end; ++slot) {
          key = look_up(stage, slot);
          const Row update = update_of(stage, slot, key.predicted);
          const float out = add_parts(read(own_rows(stage.q[slot - 1])));
          absorb(stage, slot, key, update);
          if (is_writer) stage.out[slot - 1][own] = out;
        }
      }
      const float out = add_parts(read(own_rows(stage.q[slot - 1])));
      if (is_writer) stage.out[slot - 1][own] = out;
    }
  }
};

template <typename S>
__global__ void __launch_bounds__(2 * kConsumers, S::kRows > 16 ? 1 : 2)
    recur(const __grid_constant__ Params p) {
  extern __shared__ float4 shared[];
  auto* const stages = reinterpret_cast<typename S::Stage*>(shared);
  const int slice = blockIdx.x % p.slices, head = blockIdx.x / p.slices;
  const Place place{head / p.heads, head % p.heads, head % p.heads / p.heads_per_key,
                    slice * S::kSlice};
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
  planned.heads = settings.integer("heads");
  planned.heads_per_key = settings.integer("heads_per_key");
  planned.rows = settings.integer("rows");
  planned.columns = settings.integer("columns");
  planned.slices = (planned.columns + S::kSlice - 1) / S::kSlice;
  planned.dtype = static_cast<Dtype>(settings.integer("dtype"));
  planned.fp32_out = settings.integer("fp32_out");
  planned.state_vectors = static_cast<Vectors>(settings.integer("state_vectors"));
  planned.final_vectors = static_cast<Vectors>(settings.integer("final_vectors"));
  planned.fp32_beta = settings.integer("fp32_beta");
  planned.is_aligned = settings.integer("is_aligned");
  planned.normalize = settings.integer("normalize");
  // With no idle producers, an SM holds more states in flight.
  const int stages = planned.tokens > S::kTokens ? 2 : 1;
  const Launcher launch(recur<S>, settings.integer("batch") * planned.heads * planned.slices,
                        kConsumers + (std::min(planned.tokens, S::kTokens) * kParts + 31) / 32 * 32,
                        stages * sizeof(typename S::Stage));
  return [=](const Call& call) {
    Params params = planned;
    for (size_t i = 0; i < std::size(kTensors); ++i) (params.*kTensors[i]).data = call.buffers[i];
    params.scale = call.scalars[0];
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::recurrence
