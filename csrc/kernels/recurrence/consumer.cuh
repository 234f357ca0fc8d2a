// The arithmetic of a token, on a state in registers.
#pragma once

#include "params.cuh"

namespace pmpp::recurrence {
namespace {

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

  // A token's key for this lane's rows, and the decays of each of them or else of all.
  struct Key {
    Vector<float, kRows> rows, decays;
    float decay;
  };

  __device__ Key look_up(const typename S::Stage& stage, int slot) const {
    Key key{own_rows(stage.k[slot]), {}, stage.decay_and_beta[slot].x};
    if constexpr (S::kPerRow) key.decays = own_rows(stage.row_decay[slot]);
    return key;
  }

  __device__ Row update_of(const typename S::Stage& stage, int slot, const Key& key) const {
    return update_of(key, *reinterpret_cast<const Row*>(&stage.v[slot][column]),
                     stage.decay_and_beta[slot].y);
  }

  // What a token adds to each column, for each unit of its key. `update` starts as its value.
  __device__ Row update_of(const Key& key, Row update, float beta) const {
    if constexpr (S::kRule != Rule::kAdd) {
      auto decayed = key.rows;
#pragma unroll
      for (int i = 0; i < kRows * S::kPerRow; ++i) decayed[i] *= key.decays[i];
      Row predicted = read(decayed);
#pragma unroll
      for (int mask = 16; mask >= 4; mask /= 2) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          predicted[c] += __shfl_xor_sync(kAllLanes, predicted[c], mask);
        }
      }
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        update[c] = fmaf(predicted[c], S::kPerRow ? -1.f : -key.decay, update[c]);
      }
    }
#pragma unroll
    for (int c = 0; c < kColumns; ++c) update[c] = __fmul_rn(update[c], beta);
    return update;
  }

  __device__ void absorb(const Key& key, Row update) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const float kept = __fmul_rn(state[i][c], S::kPerRow ? key.decays[i] : key.decay);
        state[i][c] = fmaf(key.rows[i], update[c], kept);
      }
    }
  }

  // The column whose output this lane gets. Neighbouring parts get the same, and the first writes.
  __device__ int own_column() const { return column + part * kColumns / kParts; }
  __device__ bool is_writer() const { return part % (kParts / kColumns) == 0; }

  // Adds up the parts of `own_column`. While a lane has several columns, it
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
      Key key = look_up(stage, slot);
      absorb(key, update_of(stage, slot, key));
#pragma unroll 1
      for (++slot; slot < end; ++slot) {
        key = look_up(stage, slot);
        const Row update = update_of(stage, slot, key);
        const float out = add_parts(read(own_rows(stage.q[slot - 1])));
        absorb(key, update);
        if (is_writer()) stage.out[slot - 1][own_column()] = out;
      }
      const float out = add_parts(read(own_rows(stage.q[slot - 1])));
      if (is_writer()) stage.out[slot - 1][own_column()] = out;
    }
  }
};

}  // namespace
}  // namespace pmpp::recurrence
