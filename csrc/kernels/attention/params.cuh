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
constexpr int kScanWarps = 8, kMaxCluster = 8;
constexpr int kNoKey = INT_MAX;

// Keys in a KV tile, for heads of up to `head_dim` columns.
constexpr int block_n_for(int head_dim) { return head_dim <= 128 ? 128 : 64; }

// (batch, heads, rows, columns), with dense rows. Strides count elements, and may be 0.
struct TensorRef {
  void* data;
  int64_t batch, head, row;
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

// The extents of all of a mask's distinct rows.
struct Extents {
  // (matrices, rows)
  Extent* rows;
  // (matrices, origins_per_matrix): the first key of the sequence, as judged from `kScanWarps`
  // rows. The least of a matrix's entries is its origin, from which KV tiles are counted.
  int* origins;
  // `rows_per_matrix` is 1 if all queries share a row.
  int rows_per_matrix, origins_per_matrix;
  // The mask's matrix for a batch and a head is `batch * batch_step + head * head_step`.
  int batch_step, head_step;
  int matrices;

  void bind(void* memory) {
    rows = static_cast<Extent*>(memory);
    origins = reinterpret_cast<int*>(rows + int64_t{matrices} * rows_per_matrix);
  }
};

struct ScanParams {
  Mask mask;
  Extents extents;
  int heads, keys;
  bool is_causal;
};

// Where a row's result goes.
struct Output {
  TensorRef out;
  float* log_sum_exp;
  // The (batch, heads, queries, chunks) partial results that the split-KV combine kernel reads;
  // null if there is no such launch. Each has `value_size` accumulators, a row_max and a row_sum,
  // and is padded to 16 bytes.
  float* partials;
  int heads, queries, value_size, chunks;
  bool is_fp32;

  __host__ __device__ int partial_floats() const { return value_size + 4; }

  // A step's first three buffers are the result, the log-sum-exp and the partial results. With no
  // partial results, the third repeats the first.
  void bind(void* const* buffers) {
    out.data = buffers[0];
    log_sum_exp = static_cast<float*>(buffers[1]);
    partials = buffers[2] == out.data ? nullptr : static_cast<float*>(buffers[2]);
  }
};

struct Params {
  CUtensorMap q, k, v;
  Mask mask;
  Extents extents;
  Output output;
  int keys, work_count, consumers, stages, consumer_queries;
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
  // The softmax scale times log2(e), and the inverse of the softmax scale.
  float scale_log2, inverse_scale;
  // The least score that `scale_log2` keeps finite.
  float lowest;
  bool is_causal;
  // Whether the mask can be read in aligned pairs of entries. That needs a call that is not also
  // causal, since a pair is read if either of its keys is visible.
  bool has_mask_pairs;
  // One less than the keys in a chunk, which are a power of two.
  int chunk_mask;
};

// The keys that a CTA visits for one block of queries.
struct KeyRange {
  // KV tiles run from `begin` to `end`, and chunks are counted from `origin`.
  int origin, begin, end;
  // Every query sees every key between these, so tiles there need no masking.
  int unmasked_low, unmasked_high;
};

// A CTA's unit of work: a block of queries of one pack, with all of its keys or one chunk of them.
struct Work : KeyRange {
  int batch, head, query, chunk, is_interval;
};

// The start of shared memory. Q, the consumers' saved accumulators and the KV stages follow.
struct alignas(sm90::kSwizzleAlignment) Control {
  // A full and an empty mbarrier for each stage of three pipelines.
  uint64_t kv_barriers[kMaxStages][2], work_barriers[kWorkStages][2], q_barriers[2];
  // Completes when the other CTAs of the cluster have sent their chunks.
  uint64_t chunks_barrier;
  Work work[kWorkStages];
};

// Bytes of shared memory: a consumer's Q and its saved fp32 accumulators, and a KV stage.
struct Sizes {
  int q, saved, stage;

  constexpr explicit Sizes(int head_dim)
      : q(kBlockM * head_dim * 2),
        saved(kBlockM * head_dim * 4),
        stage(block_n_for(head_dim) * head_dim * 2) {}
};

}  // namespace pmpp::attention
