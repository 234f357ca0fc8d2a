// The two warps that feed a block. One plans each item and loads its queries, a whole item ahead.
// The other loads keys and values.
#pragma once

#include "../ptx/pdl.cuh"
#include "../ptx/tma.cuh"
#include "block.cuh"
#include "mask.cuh"

namespace pmpp::attention {

// Late queries see the most keys, so they come first, in each section of heads that the cache
// holds.
__device__ __forceinline__ Work locate(const Params& params, uint32_t item) {
  Work work;
  uint32_t rank = params.chunk_items.take(item);
  const uint32_t section = min(params.window.quotient(rank), params.last_section);
  rank -= section * params.window.divisor;
  const Divider& members = section < params.last_section ? params.members : params.last_members;
  uint32_t pack = section * params.members.divisor + members.take(rank);
  work.head = params.packs.take(pack) * params.packed.divisor;
  work.batch = pack;
  // The places that a section leaves empty in its window get no queries.
  work.query = rank < params.blocks
                   ? (params.blocks - 1 - rank) * params.consumers * params.consumer_queries
                   : params.output.queries;
  work.chunk = item;
  return work;
}

// Finds the tiles that the work's queries see. The whole warp takes part.
template <int kTile>
__device__ __forceinline__ void find_tiles(const Params& params, Work& work) {
  const int lane = threadIdx.x % kWarp;
  const int last =
      min(work.query + params.consumers * params.consumer_queries, params.output.queries);
  int low = 0, high = params.is_causal ? min(params.keys, last) : params.keys;
  work.origin = work.all_low = 0, work.is_plain = true;
  work.all_high = params.is_causal ? min(params.keys, work.query + 1) : params.keys;

  if (params.mask.type != MaskType::kNone) {
    const Extents& extents = params.extents;
    const int64_t matrix = matrix_of(extents, work.batch, work.head);
    const int* votes = extents.votes + matrix * extents.votes_per_matrix;
    int origin = lane < extents.votes_per_matrix ? votes[lane] : kNoKey;
    low = kNoKey, high = 0;
#pragma unroll
    for (int row = 0; row < kMostConsumers * kRows; row += kWarp) {
      const Extent extent = extent_of(extents, matrix, min(work.query + row + lane, last - 1));
      low = min(low, extent.low), work.all_low = max(work.all_low, extent.low);
      high = max(high, extent.high), work.all_high = min(work.all_high, extent.high);
      work.is_plain &= extent.is_plain;
    }
#pragma unroll 8
    for (int i = kWarp + lane; i < extents.votes_per_matrix; i += kWarp)
      origin = min(origin, votes[i]);
    origin = __reduce_min_sync(kAllLanes, origin);
    work.origin = origin == kNoKey ? 0 : origin;
    high = __reduce_max_sync(kAllLanes, high);
    low = min(__reduce_min_sync(kAllLanes, low), high);
    work.is_plain = __all_sync(kAllLanes, work.is_plain);
    work.all_low = __reduce_max_sync(kAllLanes, work.all_low);
    work.all_high = work.is_plain ? __reduce_min_sync(kAllLanes, work.all_high) : 0;
  }

  work.begin = work.origin + ((low - work.origin) & -kTile);
  work.end = low < high && work.query < last ? high : work.begin;
  if (params.output.parts) {
    // Keys before the origin, which only padded queries see, join the first chunk.
    const int start = work.origin + work.chunk * (params.chunk_mask + 1);
    if (work.chunk) work.begin = max(work.begin, start);
    work.end = min(work.end, start + params.chunk_mask + 1);
  }
}

template <typename Shape>
__device__ __forceinline__ void load_queries(const Params& params, const Work& work, int round) {
  const auto corner = [&](int consumer, int panel) -> ptx::Corner {
    return {panel * kPanel, work.head, work.query + consumer * params.consumer_queries, work.batch,
            0};
  };
  if (round) {
    for (int consumer = 0; consumer < params.consumers; ++consumer) {
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        ptx::tma_prefetch_to_l2(params.q, corner(consumer, panel));
      }
    }
  }
  const uint32_t full = address_of(&control().queries_full);
  const int rows = params.consumers * params.consumer_queries * params.packed.divisor;
  ptx::barrier_wait(address_of(&control().queries_empty), (round + 1) % 2);
  ptx::barrier_expect(full, rows * Shape::kPanels * kRowBytes);
  for (int consumer = 0; consumer < params.consumers; ++consumer) {
    for (int panel = 0; panel < Shape::kPanels; ++panel) {
      const uint32_t to = Memory<Shape>::queries(consumer) + panel * kRows * kRowBytes;
      ptx::tma_load(to, params.q, corner(consumer, panel), full);
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void plan(const Params& params) {
  int loaded = 0;
  for (int round = 0; item_of(round) < params.items; ++round) {
    Work work = locate(params, item_of(round));
    if (round == 0) ptx::pdl_wait();
    find_tiles<Shape::kTile>(params, work);
    if (ptx::elect_one()) {
      ptx::barrier_wait(address_of(&control().work_empty[round % 2]), (round / 2 + 1) % 2);
      control().work[round % 2] = work;
      ptx::barrier_arrive_locally(address_of(&control().work_full[round % 2]));
      if (work.begin < work.end) load_queries<Shape>(params, work, loaded);
    }
    loaded += work.begin < work.end;
    __syncwarp();
  }
}

// Runs in one thread.
template <typename Shape>
__device__ __forceinline__ void load_tiles(const Params& params) {
  Cursor cursor;
  ptx::pdl_wait();
  for (int round = 0; item_of(round) < params.items; ++round) {
    const Work work = await_work(round);
    ptx::barrier_arrive_locally(address_of(&control().work_empty[round % 2]));
    const int head = params.group.quotient(work.head);
    const auto load = [&](const CUtensorMap& map, int start) {
      const uint32_t full = address_of(&control().tile_full[cursor.slot]);
      ptx::barrier_wait(address_of(&control().tile_empty[cursor.slot]), cursor.parity ^ 1);
      ptx::barrier_expect(full, Shape::kTileBytes);
#pragma unroll
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        const uint32_t to =
            Memory<Shape>::tile(params, cursor.slot) + panel * Shape::kTile * kRowBytes;
        ptx::tma_load(to, map, {panel * kPanel, start, head, work.batch, 0}, full);
      }
      cursor.advance(params);
    };
    if (work.begin < work.end) load(params.k, work.begin);
    for (int start = work.begin; start < work.end; start += Shape::kTile) {
      if (start + Shape::kTile < work.end) load(params.k, start + Shape::kTile);
      load(params.v, start);
    }
  }
}

}  // namespace pmpp::attention
