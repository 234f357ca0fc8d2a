// The order in which persistent CTAs take their work: the longest first, and evenly shared.
#pragma once

#include "params.cuh"

namespace pmpp::attention {

// The index of this CTA's work in wave `wave`. Waves are dealt to the CTAs forwards and backwards
// in turn, which evens out their shares of a list that is sorted by cost.
__device__ __forceinline__ int work_index(int wave) {
  return wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// The batch, heads, queries and KV chunk of a work index. Packs of heads are taken a section at a
// time, which is as many as have their keys and values in L2 together. Within a section the last
// queries come first, since they see the most keys. The CTAs of a cluster take one pack's chunks.
template <bool kMayCluster>
__device__ __forceinline__ Work work_at(const Params& params, uint32_t index) {
  Work work;
  const uint32_t cta_rank = kMayCluster ? params.cluster.take(index) : 0;
  uint32_t rank = params.works_per_chunk.take(index);
  const uint32_t section = min(params.section_stride.quotient(rank), params.last_section);
  rank -= section * params.section_stride.divisor;
  const Divider& packs =
      section < params.last_section ? params.section_packs : params.last_section_packs;
  uint32_t pack = section * params.section_packs.divisor + packs.take(rank);
  work.head = params.packs.take(pack) * params.packed_heads.divisor;
  work.batch = pack;
  // A section is padded up to its stride with work that has no queries.
  work.query = rank < params.m_blocks
                   ? (params.m_blocks - 1 - rank) * params.consumers * params.consumer_queries
                   : params.output.queries;
  work.chunk = index + cta_rank;
  return work;
}

}  // namespace pmpp::attention
