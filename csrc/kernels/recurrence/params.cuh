// The recurrent kernels' parameters, and the part of a state that each CTA and lane holds.
#pragma once

#include "../divider.cuh"
#include "../element.cuh"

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
  int tokens, rows, columns;
  Divider heads, heads_per_key, slices;
  Dtype dtype;
  Vectors state_vectors, final_vectors;
  bool fp32_beta, fp32_out, normalize;
  // Whether the heads of q, k, v and a decay for each row are made of aligned runs of four.
  bool is_aligned;
  float scale;
};

// A lane holds `kRows` by `kColumns` of the state.
template <Rule kRule_, int kRows_, int kColumns_>
struct Shape {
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

template <typename S>
__device__ Place place_of(const Params& p) {
  uint32_t index = blockIdx.x;
  const int slice = p.slices.take(index), head = p.heads.take(index);
  return {int(index), head, int(p.heads_per_key.quotient(head)), slice * S::kSlice};
}

// Both kinds of warp meet here, from branches of their own.
__device__ void swap_stages() { __barrier_sync(0); }

}  // namespace
}  // namespace pmpp::recurrence
