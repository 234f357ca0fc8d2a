// The order in which persistent CTAs take their blocks of queries: the longest first, and evenly
// shared.
#pragma once

#include "params.cuh"

namespace pmpp::attention {

// A block of one sequence's queries, for one pack of heads and one chunk of keys. Queries are
// counted through the whole batch, row after row.
struct Block {
  int head, chunk, sequence;
  // The block's queries, of which there may be none, and its sequence's.
  int first, end, sequence_first, sequence_end;
  // The sequence's keys, and the batch entry that they lie in.
  Interval keys;
  int key_batch;
};

__device__ __forceinline__ int clamp(int value, int low, int high) {
  return max(min(value, high), low);
}

// The index of this CTA's block in wave `wave`. Waves are dealt to the CTAs forwards and backwards
// in turn, which evens out their shares of a list that is sorted by cost.
__device__ __forceinline__ int block_index(int wave) {
  return wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// A block of a batch in which each entry is a sequence. Packs of heads are taken a section at a
// time, which is as many as have their keys and values in L2 together. Within a section the last
// queries come first, since they see the most keys. The CTAs of a cluster take one pack's chunks.
template <bool kMayCluster>
__device__ __forceinline__ Block dense_block(const Params& params, uint32_t index) {
  Block block;
  const uint32_t cta_rank = kMayCluster ? params.cluster.take(index) : 0;
  uint32_t rank = params.works_per_chunk.take(index);
  const uint32_t section = min(params.section_stride.quotient(rank), params.last_section);
  rank -= section * params.section_stride.divisor;
  const Divider& packs =
      section < params.last_section ? params.section_packs : params.last_section_packs;
  uint32_t pack = section * params.section_packs.divisor + packs.take(rank);
  block.head = params.packs.take(pack) * params.packed_heads.divisor;
  block.chunk = index + cta_rank;
  block.sequence = pack;
  block.sequence_first = pack * params.queries.divisor;
  block.sequence_end = block.sequence_first + params.queries.divisor;
  // A section is padded up to its stride with blocks that have no queries.
  block.first = rank < params.m_blocks ? block.sequence_first + (params.m_blocks - 1 - rank) *
                                                                    params.block_queries.divisor
                                       : block.sequence_end;
  block.end = min(block.first + params.block_queries.divisor, block.sequence_end);
  block.keys = {0, params.capacity}, block.key_batch = pack;
  return block;
}

// The blocks of sequences that cumulative lengths describe. A sequence that starts at query q has
// the slots from q / block_queries + sequence on. That leaves room for all of its blocks and at
// most one more, so a slot's sequence can be found by bisection, with no list made beforehand.
class PackedBlocks {
 public:
  PackedBlocks() = default;

  // Empty sequences at the end are dropped, and the queries after the last make up one more.
  __device__ __forceinline__ explicit PackedBlocks(const Params& params) {
    const int end = start_of(params, params.sequences);
    const auto is_before_end = [&](int at) { return start_of(params, at - 1) < end; };
    sequences_ = is_before_end(params.sequences) ? params.sequences
                                                 : last_where(params.sequences, is_before_end);
    slots_ = params.block_queries.quotient(total(params)) + sequences_ + 1;
  }

  __device__ __forceinline__ int count(const Params& params) const {
    return slots_ * params.packs.divisor * params.output.chunks;
  }

  __device__ __forceinline__ Block at(const Params& params, uint32_t index) const {
    Block block;
    block.head = params.packs.take(index) * params.packed_heads.divisor;
    block.chunk = index / slots_;
    const int slot = slots_ - 1 - index % slots_, size = params.block_queries.divisor;
    const auto first_slot = [&](int sequence) -> int {
      return params.block_queries.quotient(start_of(params, sequence)) + sequence;
    };
    const int sequence = last_where(sequences_, [&](int at) { return first_slot(at) <= slot; });
    const bool is_real = sequence < sequences_;
    block.sequence = min(sequence, params.sequences - 1);
    block.sequence_first = start_of(params, sequence);
    block.sequence_end = is_real ? start_of(params, sequence + 1) : total(params);
    block.first = block.sequence_first + min(slot - first_slot(sequence), params.m_blocks) * size;
    block.end = min(block.first + size, block.sequence_end);

    int start = 0, count = params.capacity;
    block.key_batch = 0;
    if (params.cu_seqlens_k.data) {
      start = max(params.cu_seqlens_k(block.sequence), 0);
      if (!params.seqused_k.data) count = max(params.cu_seqlens_k(block.sequence + 1), 0) - start;
      if (!params.table.pages.data) {
        block.key_batch = min(params.keys.quotient(start), params.batches - 1);
        start -= block.key_batch * params.capacity;
      }
      start = min(start, params.capacity);
    }
    block.keys = {start, start + (is_real ? clamp(count, 0, params.capacity - start) : 0)};
    return block;
  }

 private:
  static __device__ __forceinline__ int total(const Params& params) {
    return params.batches * params.queries.divisor;
  }

  static __device__ __forceinline__ int start_of(const Params& params, int sequence) {
    return sequence ? clamp(params.cu_seqlens_q(sequence), 0, total(params)) : 0;
  }

  // The last of 1 to `high` that passes `test`, which all before it also pass; or else 0.
  template <typename Test>
  static __device__ __forceinline__ int last_where(int high, Test test) {
    int low = 0;
#pragma unroll 1
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      test(middle) ? low = middle : high = middle - 1;
    }
    return low;
  }

  int sequences_;
  uint32_t slots_;
};

// Cuts the block's keys down to those that its sequence uses.
__device__ __forceinline__ void apply_seqused(const Params& params, Block& block) {
  if (!params.seqused_k.data) return;
  Interval& keys = block.keys;
  keys.high = keys.low + clamp(params.seqused_k(block.sequence), 0, keys.high - keys.low);
}

}  // namespace pmpp::attention
