// Linear attention, one token after the other, with a head's fp32 state in registers. A token meets
// the same instructions in prefill and in decode, wherever its sequence starts.
//
// The columns of a state are independent, so a CTA takes a slice of them. Producer warps convert
// and normalize the next few tokens into shared memory while the consumer warps walk the last few.
#pragma once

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
  Dtype dtype, out_dtype;
  Vectors state_vectors, final_vectors;
  bool fp32_beta, normalize;
  float scale;
};

// A lane holds `kRows` by `kColumns` of the state.
template <Rule kRule_, int kRows_, int kColumns_>
struct Shape {
  static constexpr Rule kRule = kRule_;
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr int kSlice = kConsumers / kParts * kColumns, kTokens = kRows > 16 ? 8 : 16;
  // The padding spreads the four tokens that a producer warp writes over all banks.
  static constexpr int kPitch = kRows * kParts + 8;

  struct alignas(16) Stage {
    float q[kTokens][kPitch], k[kTokens][kPitch], v[kTokens][kSlice + 8];
    float row_decay[kRule == Rule::kRowDelta ? kTokens : 1][kPitch];
    float out[kTokens][kSlice + 8];
    float2 decay_and_beta[kTokens];
    int is_start[kTokens];
  };
};

struct Place {
  int batch, head, first_column;
};

// Every `kParts`th element from `part` on, with zeros from `count` on.
template <int kCount, typename T>
__device__ Vector<float, kCount> load_part(T* from, int part, int count) {
  Vector<float, kCount> values;
  // Unless it is pinned, the whole address is computed again for each load.
  char* address = reinterpret_cast<char*>(from + part);
  ptx::pin(address);
  from = reinterpret_cast<T*>(address);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] =
        convert<float>(i * kParts < count - part ? from[i * kParts] : convert<T>(0.f));
  }
  return values;
}

template <int kCount>
__device__ float inverse_norm(const Vector<float, kCount>& values) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum = fmaf(values[i], values[i], sum);
#pragma unroll
  for (int mask = 1; mask < kParts; mask *= 2) sum += __shfl_xor_sync(kAllLanes, sum, mask);
  return rsqrtf(sum + 1e-6f);
}

// Fills a stage with the tokens from `first` on. `kParts` lanes take each token.
template <typename S, typename T>
__device__ void produce(const Params& p, Place place, int first, typename S::Stage& stage) {
  const int thread = threadIdx.x - kConsumers, part = thread % kParts;
  const int count = min(S::kTokens, p.tokens - first);
  const auto [batch, head, column] = place;
  // A warp stays whole for its shuffles, so lanes past the end repeat the last token.
  for (int slot = thread / kParts; slot / 4 * 4 < count;
       slot += (blockDim.x - kConsumers) / kParts) {
    const int token = first + min(slot, count - 1), key = head / p.heads_per_key;
    const auto q = load_part<S::kRows>(p.q.at<T>(batch, token, key), part, p.rows);
    const auto k = load_part<S::kRows>(p.k.at<T>(batch, token, key), part, p.rows);
    const auto v = load_part<S::kSlice / kParts>(p.v.at<T>(batch, token, head) + column, part,
                                                 p.columns - column);
    constexpr bool kPerRow = S::kRule == Rule::kRowDelta;
    const auto g = load_part<kPerRow ? S::kRows : 1>(p.g.at<float>(batch, token, head), part,
                                                     kPerRow ? p.rows : 1);
    const float beta = p.fp32_beta ? *p.beta.at<float>(batch, token, head)
                                   : convert<float>(*p.beta.at<T>(batch, token, head));
    const bool is_start =
        p.sequences.data && token > 0 &&
        *p.sequences.at<int64_t>(batch, token, 0) != *p.sequences.at<int64_t>(batch, token - 1, 0);

    const float q_factor = p.normalize ? inverse_norm(q) * p.scale : p.scale;
    const float k_factor = p.normalize ? inverse_norm(k) : 1.f;
#pragma unroll
    for (int i = 0; i < S::kRows; ++i) {
      stage.q[slot][i * kParts + part] = q[i] * q_factor;
      stage.k[slot][i * kParts + part] = k[i] * k_factor;
      if constexpr (kPerRow) stage.row_decay[slot][i * kParts + part] = expf(g[i]);
    }
#pragma unroll
    for (int i = 0; i < S::kSlice / kParts; ++i) stage.v[slot][i * kParts + part] = v[i];
    if (part == 0) {
      stage.decay_and_beta[slot] = {expf(g[0]), beta};
      stage.is_start[slot] = is_start;
    }
  }
}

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

  __device__ void decay_rows(const Vector<float, kRows>& decay) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) state[i][c] = __fmul_rn(state[i][c], decay[i]);
    }
  }

  // Takes in one token, and gives this lane's part of its output.
  __device__ Row step(const typename S::Stage& stage, int slot) {
    const auto k = own_rows(stage.k[slot]);
    const auto [decay, beta] = stage.decay_and_beta[slot];
    Row update = *reinterpret_cast<const Row*>(&stage.v[slot][column]);
    constexpr bool kPerRow = S::kRule == Rule::kRowDelta;
    if constexpr (kPerRow) decay_rows(own_rows(stage.row_decay[slot]));
    if constexpr (S::kRule != Rule::kAdd) {
      Row predicted = read(k);
#pragma unroll
      for (int mask = 16; mask >= 4; mask /= 2) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          predicted[c] += __shfl_xor_sync(kAllLanes, predicted[c], mask);
        }
      }
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        update[c] = fmaf(predicted[c], kPerRow ? -1.f : -decay, update[c]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const float kept = kPerRow ? state[i][c] : __fmul_rn(state[i][c], decay);
        state[i][c] = fmaf(k[i], __fmul_rn(update[c], beta), kept);
      }
    }
    return read(own_rows(stage.q[slot]));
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
      // Each output is added up during the next token, whose work hides the shuffles' latency.
      const int own = column + part * kColumns / kParts;
      const bool is_writer = part % (kParts / kColumns) == 0;
      Row sums = step(stage, slot);
#pragma unroll 1
      for (++slot; slot < end; ++slot) {
        const float last = add_parts(sums);
        sums = step(stage, slot);
        if (is_writer) stage.out[slot - 1][own] = last;
      }
      const float last = add_parts(sums);
      if (is_writer) stage.out[slot - 1][own] = last;
    }
  }
};

// Stores the outputs of a stage, whose tokens are those from `first` on.
template <typename S, typename T>
__device__ void store(const Params& p, Place place, int first, const typename S::Stage& stage) {
  const int thread = threadIdx.x - kConsumers, part = thread % kParts;
  const int count = min(S::kTokens, p.tokens - first);
  for (int slot = thread / kParts; slot < count; slot += (blockDim.x - kConsumers) / kParts) {
    T* const to = p.out.at<T>(place.batch, first + slot, place.head) + place.first_column + part;
#pragma unroll
    for (int i = 0; i < S::kSlice; i += kParts) {
      if (i < p.columns - place.first_column - part) to[i] = convert<T>(stage.out[slot][part + i]);
    }
  }
}

template <typename Function>
__device__ void with_type(Dtype dtype, Function function) {
  if (dtype == Dtype::kBFloat16) return function(__nv_bfloat16{});
  return dtype == Dtype::kFloat16 ? function(__half{}) : function(0.f);
}

// Both kinds of warp meet here, from branches of their own.
__device__ void swap_stages() { __barrier_sync(0); }

template <typename S>
__global__ void __launch_bounds__(2 * kConsumers, S::kRows > 16 ? 1 : 2)
    recur(const __grid_constant__ Params p) {
  extern __shared__ float4 shared[];
  auto* const stages = reinterpret_cast<typename S::Stage*>(shared);
  const int slice = blockIdx.x % p.slices, head = blockIdx.x / p.slices;
  const Place place{head / p.heads, head % p.heads, slice * S::kSlice};
  const int rounds = (p.tokens + S::kTokens - 1) / S::kTokens;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  if (threadIdx.x < kConsumers) {
    Consumer<S> consumer;
    if (p.state.data) consumer.template move_state<false>(p, p.state, p.state_vectors, place);
    swap_stages();
    for (int round = 0; round < rounds; ++round) {
      consumer.consume(stages[round % 2], min(S::kTokens, p.tokens - round * S::kTokens));
      swap_stages();
    }
    consumer.template move_state<true>(p, p.final_state, p.final_vectors, place);
    return;
  }
  for (int round = 0; round < rounds + 2; ++round) {
    auto& stage = stages[round % 2];
    if (round < rounds) {
      with_type(p.dtype,
                [&](auto x) { produce<S, decltype(x)>(p, place, round * S::kTokens, stage); });
    }
    if (round >= 2) {
      const int first = (round - 2) * S::kTokens;
      with_type(p.out_dtype, [&](auto x) { store<S, decltype(x)>(p, place, first, stage); });
    }
    if (round <= rounds) swap_stages();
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
  planned.out_dtype = static_cast<Dtype>(settings.integer("out_dtype"));
  planned.state_vectors = static_cast<Vectors>(settings.integer("state_vectors"));
  planned.final_vectors = static_cast<Vectors>(settings.integer("final_vectors"));
  planned.fp32_beta = settings.integer("fp32_beta");
  planned.normalize = settings.integer("normalize");
  const int stages = planned.tokens > S::kTokens ? 2 : 1;
  const Launcher launch(recur<S>, settings.integer("batch") * planned.heads * planned.slices,
                        kConsumers + settings.integer("producers"),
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
