// The attention kernels' compile-time constants and parameters.
#pragma once

#include <cuda.h>

#include <climits>
#include <cmath>
#include <cstdint>

#include "../divider.cuh"
#include "../sm90/warp_roles.cuh"

namespace pmpp::attention {

using sm90::kWarpgroup;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
// The rows of one consumer. With PackGQA they are several query heads that share a KV head, a pack,
// for each of several queries.
constexpr int kBlockM = 64;
// Shared memory holds matrices in panels of this many columns, one swizzled row of 128 bytes.
constexpr int kPanel = 64, kRowBytes = 128;
constexpr int kMaxConsumers = 2, kMaxStages = 12, kWorkStages = 2;
constexpr int kMaxCluster = 8;
constexpr int kNoKey = INT_MAX;

// Keys in a KV tile, for heads of up to `head_dim` columns.
constexpr int block_n_for(int head_dim) {
  return head_dim <= 128 ? 128 : head_dim <= 256 ? 64 : 32;
}

// The columns of V and O in one launch. The accumulators of more would not fit in registers.
constexpr int value_dim_for(int head_dim) { return head_dim < 256 ? head_dim : 256; }

// (batch, heads, rows, columns), with dense rows. Strides count elements, and may be 0.
struct TensorRef {
  void* data;
  int64_t batch, head, row;
};

// An int32 or int64 tensor, of whose entries the low 32 bits are read. Strides count words.
struct Indices {
  const int* data;
  int64_t row, step;

  __device__ __forceinline__ int operator()(int index, int in_row = 0) const {
    return data[in_row * row + index * step];
  }
};

// The keys from `low` up to `high`. It is empty unless `low < high`.
struct Interval {
  int low, high;
};

// The keys that a query may see to the left and right of its diagonal.
struct Band {
  // No sequence is half as long, so adding this to an index does not overflow.
  static constexpr int kUnbounded = 1 << 30;
  int left, right;
  // Whether the diagonal ends at a sequence's last key. Otherwise it starts at the first.
  bool lower_right;

  __device__ __forceinline__ Interval around(int diagonal, Interval keys) const {
    return {max(keys.low, diagonal - left), min(keys.high, diagonal + right + 1)};
  }
};

// By the bytes in an entry. `kElement` is the queries' type.
enum class MaskType { kNone = 0, kBool = 1, kElement = 2, kFloat32 = 4 };

struct Mask : TensorRef {
  MaskType type;
};

// The keys that one row of a mask lets its query see.
struct alignas(16) Extent {
  // The first visible key and one past the last.
  int low, high;
  // An additive mask hides the keys at or below this.
  float threshold;
  // Whether the row is all true, or all zero, from `low` to `high`, and so need not be read again.
  int is_interval;
};

// A row's extent as the forward pass walks it, and the sequence that the row belongs to. In a
// matrix with holes, keys are counted along the matrix's key list.
struct alignas(16) Span {
  int low, high;
  // The sequence's first key, from which KV tiles are counted.
  int origin;
  // Two flags, and above them the sequence's first row that is not padding.
  uint32_t bits;

  static __device__ uint32_t pack(bool is_interval, bool has_holes, int first_row) {
    return is_interval | has_holes << 1 | first_row << 2;
  }
  __device__ bool is_interval() const { return bits & 1; }
  __device__ bool has_holes() const { return bits & 2; }
  __device__ int first_row() const { return bits >> 2; }
};

// What the scan found for all of a mask's distinct rows.
struct Extents {
  // Both are (matrices, rows).
  Extent* rows;
  Span* spans;
  // (matrices, keys): the keys that real queries see, in order, and then the others.
  int* key_lists;
  // It is 1 if all queries share a row.
  int rows_per_matrix;
  // The mask's matrix for a batch and a head is `batch * batch_step + head * head_step`.
  int batch_step, head_step;
  int matrices;

  void bind(void* memory) {
    const int64_t count = int64_t{matrices} * rows_per_matrix;
    rows = static_cast<Extent*>(memory);
    spans = reinterpret_cast<Span*>(rows + count);
    key_lists = reinterpret_cast<int*>(spans + count);
  }
};

// Where a row's result goes.
struct Output {
  TensorRef out;
  float* log_sum_exp;
  // The (batch, heads, queries, chunks) partial results that the split-KV combine kernel reads;
  // null if there is no such launch. Each has `value_size` accumulators, a row_max, a row_sum and
  // the row's number of chunks, and is padded to 16 bytes.
  float* partials;
  // A logit for each head, in fp32 or in the queries' type; or null.
  const void* sinks;
  int64_t sinks_step;
  int heads, queries, value_size, chunks;
  bool is_fp32, has_fp32_sinks;
  // Whether chunks past a row's last key are left out, and have no partial result.
  bool skips_chunks;

  __host__ __device__ int partial_floats() const { return value_size + 4; }

  // A step's first buffers are the result, the log-sum-exp, the partial results and the sinks. With
  // no partial results, the third repeats the first.
  void bind(void* const* buffers) {
    out.data = buffers[0];
    log_sum_exp = static_cast<float*>(buffers[1]);
    partials = buffers[2] == out.data ? nullptr : static_cast<float*>(buffers[2]);
    sinks = buffers[3];
  }
};

// Says in which row of K and V a key lies: a block table, or a mask's key lists.
struct Table {
  Indices pages;
  Divider page_size;
  uint32_t page_count;
};

struct Params {
  CUtensorMap q, k, v;
  Mask mask;
  Extents extents;
  Output output;
  Band band;
  int work_count, consumers, stages, consumer_queries;
  // Queries and keys in a batch entry, and the queries that a CTA takes at a time.
  Divider queries, keys, block_queries;
  // The most keys that a sequence can have.
  int capacity;
  // Blocks of queries in a sequence. A CTA works on one at a time.
  uint32_t m_blocks;
  // Heads in a pack, packs in a batch entry, and query heads to a key head.
  Divider packed_heads, packs, group;
  // See tile_scheduler.cuh: work indices in a KV chunk and from one section to the next, and packs
  // in a section and in the last one.
  Divider works_per_chunk, section_stride, section_packs, last_section_packs;
  uint32_t last_section;
  // CTAs in a cluster. With more than one, each takes a chunk and the first combines them.
  Divider cluster;
  // Whether one CTA alone reads each key, so that at decode L2 need not keep it.
  bool evict_first;
  // Whether K and V are so small that at decode L2 may fetch keys which turn out to be masked.
  bool prefetches_chunk;
  // The softmax scale times log2(e), and the inverse of the softmax scale.
  float scale_log2, inverse_scale;
  // The least score that `scale_log2` keeps finite.
  float lowest;
  // Whether the mask can be read in aligned pairs of entries.
  bool has_mask_pairs;
  // Keys in a chunk, which are a power of two.
  Divider chunk;
  // The soft cap, and 2 log2(e) over it, both in units of unscaled scores; 0 without one.
  float softcap, softcap_exponent;
  // Each has null data if it is absent.
  Indices cu_seqlens_q, cu_seqlens_k, seqused_k, positions;
  Table table;
  int sequences, batches, key_size;
  // For the tiles that TMA cannot load.
  TensorRef k_rows, v_rows;
};

// The keys that a CTA visits for one block of queries.
struct KeyRange {
  // KV tiles run from `begin` to `end`, and chunks are counted from `origin`.
  int origin, begin, end;
  // Every query sees every key between these, so tiles there need no masking.
  int unmasked_low, unmasked_high;
};

// A CTA's unit of work: queries of one sequence and pack, with all of their keys or one chunk.
struct alignas(16) Work : KeyRange {
  // The first key that any of the queries sees.
  int low;
  // The queries run from `query` to `query_end`. A negative batch ends the CTA's work.
  int batch, head, query, query_end;
  int chunk, chunks, is_interval;
  // The sequence's keys, and the one on the diagonal of query 0.
  Interval keys;
  int diagonal;
  // The batch entry of K and V, and the row of the table, which is negative if none is used.
  int key_batch, table_row;
  // A bit for each query that sees a value which `screen_tiles` had to clear.
  uint32_t poisoned[kMaxConsumers * kBlockM / 32];
};

// A KV tile that goes through `screen_tiles` on its way to the consumers.
struct Screening {
  // A negative stage ends the CTA's screening.
  int8_t stage, work_stage;
  // The rows of the tile that not every query sees.
  uint8_t first_row, end_row;
  int start;
};

// Each screening holds a KV stage, so a longer queue than there are stages never fills.
constexpr int kScreenings = 16;
static_assert(kScreenings > kMaxStages);

// The start of shared memory. Q, the consumers' saved accumulators and the KV stages follow.
struct alignas(sm90::kSwizzleAlignment) Control {
  // A full and an empty mbarrier for each stage of three pipelines.
  uint64_t kv_barriers[kMaxStages][2], work_barriers[kWorkStages][2], q_barriers[2];
  // Completes when the other CTAs of the cluster have sent their chunks.
  uint64_t chunks_barrier;
  // Each completes when the tile of its screening has landed.
  uint64_t screening_barriers[kScreenings];
  // Completes when every screening thread has finished with a tile.
  uint64_t screened_barrier;
  Screening screenings[kScreenings];
  Work work[kWorkStages];
};

// Bytes of shared memory: a consumer's Q and its saved fp32 accumulators, and a KV stage.
struct Sizes {
  int q, saved, stage;

  constexpr explicit Sizes(int head_dim)
      : q(kBlockM * head_dim * 2),
        saved(kBlockM * value_dim_for(head_dim) * 4),
        stage(block_n_for(head_dim) * head_dim * 2) {}
};

}  // namespace pmpp::attention
