// What the kernels of attention's backward pass share: their parameters, and the queries' records.
#pragma once

#include "../mask.cuh"

namespace pmpp::attention::backward {

// The rows of one consumer, which are also the queries in a `QueryTile`.
constexpr int kTileRows = 64, kConsumers = 2;
constexpr int kWarpRows = 16, kConsumerWarps = kConsumers * kTileRows / kWarpRows;
constexpr float kLog2E = M_LOG2E;

// What is known of two queries. A thread needs it for two neighbouring columns or for its two rows.
struct alignas(16) QueryPair {
  // The log-sum-exp in base 2, and the dot product of the result's row with its gradient.
  float lse[2], delta[2];
  // The query sees no key outside the `count` that start at `low`.
  int low[2], count[2];
  // As in `Extent`.
  float threshold[2];
  // Whether the mask's entries are so large that fp32 has no bit left for a score.
  int is_absorbed[2];
};

// The records of `kTileRows` queries of one head. They travel with those rows of Q and dO.
struct alignas(16) QueryTile {
  QueryPair pairs[kTileRows / 2];
  // No query sees a key outside these. They are the same for all heads that share a mask.
  int low, high;
  // Every query sees every key between these, so scores there need no masking.
  int unmasked_low, unmasked_high;
  // Whether the mask must be read, since it has a hole or a bias in some row.
  int has_entries;
  int head, first_query;
};

static_assert(sizeof(QueryTile) == 1568, "The planner reserves this much.");

// The scratch memory that `attention_backward_records` fills.
struct Records {
  // The next work index of each pass.
  uint32_t* counters;
  // (batch, heads, tiles_per_head). A head ends with an empty tile, since tiles are read in pairs.
  QueryTile* tiles;
  int heads, tiles_per_head;

  void bind(void* memory) {
    counters = static_cast<uint32_t*>(memory);
    tiles = reinterpret_cast<QueryTile*>(static_cast<char*>(memory) + kVectorBytes);
  }

  __device__ __forceinline__ QueryTile* of(int batch, int head) const {
    return tiles + (int64_t{batch} * heads + head) * tiles_per_head;
  }
};

// The gradients that a pass writes: dQ alone, or dK and dV.
struct Gradients {
  TensorRef tensors[2];
  int columns[2];
  int batches, heads, rows, splits;
  // With several splits, each stores its sums here: (splits, batches, heads, rows, all columns).
  float* partials;

  // A step names three buffers, and repeats the first in place of those that it lacks.
  void bind(void* const* buffers) {
    tensors[0].data = buffers[0], tensors[1].data = buffers[1];
    partials = static_cast<float*>(buffers[2]);
  }

  __device__ __forceinline__ float* partial_row(int split, int batch, int head, int row) const {
    const int64_t matrix = (int64_t{split} * batches + batch) * heads + head;
    return partials + (matrix * rows + row) * (columns[0] + columns[1]);
  }
};

struct Params {
  // Q and dO, or K and V: the rows that a CTA keeps, and those that stream past them.
  CUtensorMap own[2], streamed[2];
  Mask mask;
  Records records;
  Gradients gradients;
  int queries, keys;
  // Query heads to a key head.
  Divider group;
  // See `work_at`.
  Divider section_works, section_heads, last_section_heads, heads, splits;
  uint32_t work_count, last_section, blocks;
  float scale, scale_log2, inverse_scale;
  // The soft cap over the scale, or 0 for none, and 2 log2(e) over that.
  float cap, inverse_cap;
};

template <typename Element>
__device__ __forceinline__ Element* row_of(const TensorRef& tensor, int batch, int head, int row) {
  return static_cast<Element*>(tensor.data) + batch * tensor.batch + head * tensor.head +
         row * tensor.row;
}

}  // namespace pmpp::attention::backward
