// Loads tokens, converts them to fp32 and normalizes them.
#pragma once

#include "../ptx/pdl.cuh"
#include "../ptx/pin.cuh"
#include "params.cuh"

namespace pmpp::recurrence {
namespace {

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

  // `function` of each of this lane's elements, in fp32.
  template <typename Function>
  __device__ Vector<float, kCount / kParts> map(Function function) const {
    Vector<float, kCount / kParts> values;
#pragma unroll
    for (int i = 0; i < kCount / kParts; ++i)
      values[i] = function(convert<float>(runs[i / 4][i % 4]));
    return values;
  }

  // The lanes that share the token are `kApart` from one to the next.
  template <int kApart>
  __device__ float inverse_norm() const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kCount / kParts; ++i) {
      const float value = convert<float>(runs[i / 4][i % 4]);
      sums[i % 4] = fmaf(value, value, sums[i % 4]);
    }
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
#pragma unroll
    for (int mask = 1; mask < kParts; mask *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, mask * kApart);
    return rsqrtf(sum + 1e-6f);
  }
};

// A lane's part of a token, less its value.
template <typename S, typename T, int kApart>
struct Token {
  Runs<T, S::kKey> q, k;
  Runs<float, S::kKey> row_g;
  float g, fp32_beta;
  T narrow_beta;

  __device__ void load(const Params& p, const Place& at, int token, int first) {
    const int rows = p.rows - first;
    q.load(p.q.at<T>(at.batch, token, at.key_head) + first, rows, p.is_aligned);
    k.load(p.k.at<T>(at.batch, token, at.key_head) + first, rows, p.is_aligned);
    const float* const decays = p.g.at<float>(at.batch, token, at.head);
    if constexpr (S::kPerRow) row_g.load(decays + first, rows, p.is_aligned);
    g = *decays;
    if (p.fp32_beta) fp32_beta = *p.beta.at<float>(at.batch, token, at.head);
    if (!p.fp32_beta) narrow_beta = *p.beta.at<T>(at.batch, token, at.head);
  }

  __device__ auto query(const Params& p) const {
    const float norm = q.template inverse_norm<kApart>();
    return q.map([factor = p.normalize ? norm * p.scale : p.scale](float x) { return x * factor; });
  }

  __device__ auto key(const Params& p) const {
    const float norm = k.template inverse_norm<kApart>();
    return k.map([factor = p.normalize ? norm : 1.f](float x) { return x * factor; });
  }

  __device__ auto row_decays() const {
    return row_g.map([](float x) { return expf(x); });
  }
  __device__ float decay() const { return expf(g); }
  __device__ float beta(const Params& p) const {
    return p.fp32_beta ? fp32_beta : convert<float>(narrow_beta);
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
  Token<S, T, 1> next;
  Runs<T, S::kSlice> v;
  int64_t sequence = 0, sequence_before = 0;

  // A warp stays whole for its shuffles, so lanes past the end repeat the last token.
  __device__ void load(int round) {
    const int token = min(round * S::kTokens + slot, p.tokens - 1);
    next.load(p, at, token, first);
    v.load(p.v.at<T>(at.batch, token, at.head) + column, p.columns - column, p.is_aligned);
    if (p.sequences.data) {
      sequence = *p.sequences.at<int64_t>(at.batch, token, 0);
      sequence_before = *p.sequences.at<int64_t>(at.batch, max(token - 1, 0), 0);
    }
  }

  template <int kCount>
  __device__ void put(float* all, const Vector<float, kCount>& own) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      *reinterpret_cast<float4*>(all + first + i * kParts) = {own[i], own[i + 1], own[i + 2],
                                                              own[i + 3]};
    }
  }

  __device__ void fill(typename S::Stage& stage) const {
    put(stage.q[slot], next.query(p));
    put(stage.k[slot], next.key(p));
    put(stage.v[slot], v.map([](float x) { return x; }));
    if constexpr (S::kPerRow) put(stage.row_decay[slot], next.row_decays());
    // A token's lanes all write the same values.
    stage.decay_and_beta[slot] = {next.decay(), next.beta(p)};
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

}  // namespace
}  // namespace pmpp::recurrence
