// The producer warp. It claims units of work, finds the tiles that each needs, and loads them.
#pragma once

#include "../../ptx/tma.cuh"
#include "shared_memory.cuh"

namespace pmpp::attention::backward {

// Work goes section by section, each of which has as many heads as fit in L2. Within a section it
// goes block by block, starting with the blocks that a causal mask leaves the most to do.
template <typename Shape>
__device__ __forceinline__ Work work_at(const Params& params, uint32_t index) {
  Work work = {};
  work.split = params.splits.take(index);
  const uint32_t section = min(params.section_works.quotient(index), params.last_section);
  const Divider& heads =
      section == params.last_section ? params.last_section_heads : params.section_heads;
  index -= section * params.section_works.divisor;
  uint32_t matrix = section * params.section_heads.divisor + heads.take(index);
  work.head = params.heads.take(matrix), work.batch = matrix;
  work.row = (Shape::kOfKeys ? index : params.blocks - 1 - index) * Shape::kBlockRows;
  return work;
}

// The streamed rows that the work's block needs, from `x` to `y`. The whole warp takes part.
template <typename Shape>
__device__ __forceinline__ int2 find_range(const Params& params, const Work& work) {
  const auto keys_of = [](const QueryTile& tile) {
    return __ldcg(reinterpret_cast<const int2*>(&tile.low));
  };
  const Records& records = params.records;
  const int lane = threadIdx.x % kWarp;
  int2 range = {INT_MAX, 0};
  if constexpr (Shape::kOfKeys) {
    const int group = params.group.divisor;
#pragma unroll 1
    for (int head = 0; head < (params.mask.head ? group : 1); ++head) {
      const QueryTile* tiles = records.of(work.batch, work.head * group + head);
#pragma unroll 4
      for (int tile = lane; tile < records.tiles_per_head; tile += kWarp) {
        const int2 keys = keys_of(tiles[tile]);
        if (keys.x < work.row + Shape::kBlockRows && keys.y > work.row) {
          range = {min(range.x, tile * kTileRows), max(range.y, (tile + 1) * kTileRows)};
        }
      }
    }
  } else {
    range = keys_of(
        records.of(work.batch, work.head)[work.row / kTileRows + lane % Shape::kQueryTiles]);
  }
  const int high = __reduce_max_sync(kAllLanes, range.y);
  return {min(__reduce_min_sync(kAllLanes, range.x), high), high};
}

// Fills a stage with `kRows` rows of two tensors, and with their records if they are queries.
template <typename Shape, int kRows, bool kAreQueries>
__device__ __forceinline__ void load_stage(const Params& params, const sm90::Pipeline& pipeline,
                                           const CUtensorMap (&maps)[2], int batch, int head,
                                           int row) {
  using Memory = SharedMemory<Shape>;
  constexpr int kPanelBytes = kRows * kRowBytes, kRecordBytes = sizeof(Memory::queries[0]);
  ptx::mbarrier_expect_tx(pipeline.full(), pipeline.stage_bytes + kAreQueries * kRecordBytes);
#pragma unroll
  for (int i = 0; i < 2 * Shape::kPanels; ++i) {
    ptx::tma_load(pipeline.buffer() + i * kPanelBytes, maps[i / Shape::kPanels],
                  {i % Shape::kPanels * kPanel, row, head, batch, 0}, pipeline.full());
  }
  if constexpr (kAreQueries) {
    ptx::tma_load_bytes(Memory::address(Memory::get().queries[pipeline.stage]),
                        params.records.of(batch, head) + row / kTileRows, kRecordBytes,
                        pipeline.full());
  }
}

// Any CTA may claim any work, but one CTA does all of it, so the sums are the same on every run.
template <typename Shape>
__device__ __forceinline__ void produce(const Params& params) {
  using Memory = SharedMemory<Shape>;
  constexpr bool kOfKeys = Shape::kOfKeys;
  sm90::Pipeline own = Memory::own_pipeline(), streamed = Memory::streamed_pipeline();
  const bool is_leader = ptx::elect_one();
  const auto publish = [&](const Work& work) {
    own.producer_acquire();
    Memory::get().work[own.stage] = work;
    if (work.count > 0) {
      load_stage<Shape, Shape::kBlockRows, !kOfKeys>(params, own, params.own, work.batch, work.head,
                                                     work.row);
    } else {
      ptx::mbarrier_arrive(own.full());
    }
    own.advance();
  };

  while (true) {
    uint32_t index = is_leader ? atomicAdd(params.records.counters + kOfKeys, 1) : 0;
    index = __reduce_max_sync(kAllLanes, index);
    if (index >= params.work_count) break;
    Work work = work_at<Shape>(params, index);
    if (is_leader) {
      for (int i = 0; i < 2 * Shape::kPanels; ++i) {
        ptx::tma_prefetch_to_l2(params.own[i / Shape::kPanels],
                                {i % Shape::kPanels * kPanel, work.row, work.head, work.batch, 0});
      }
    }
    const int2 range = find_range<Shape>(params, work);
    const int tiles = (range.y - range.x + Shape::kBlockN - 1) / Shape::kBlockN;
    int head = params.group.quotient(work.head), tile = 0;
    work.begin = range.x, work.count = tiles;
    if constexpr (kOfKeys) {
      // The tiles of the group's query heads form one list, of which each split takes a part.
      const int total = tiles * params.group.divisor;
      const int share = params.splits.quotient(total + params.splits.divisor - 1);
      const int first = min(work.split * share, total), heads_before = first / max(tiles, 1);
      work.count = min(share, total - first);
      head = work.head * params.group.divisor + heads_before, tile = first - heads_before * tiles;
    }
    if (is_leader) {
      if (work.count == 0) publish(work);
#pragma unroll 1
      for (int i = 0; i < work.count; ++i, streamed.advance()) {
        streamed.producer_acquire();
        load_stage<Shape, Shape::kBlockN, kOfKeys>(params, streamed, params.streamed, work.batch,
                                                   head, work.begin + tile * Shape::kBlockN);
        // This may wait for the work before to end, so the first tile is requested ahead of it.
        if (i == 0) publish(work);
        if (++tile == tiles) tile = 0, ++head;
      }
    }
    __syncwarp();
  }
  if (is_leader) publish({0, 0, 0, 0, 0, -1});
}

}  // namespace pmpp::attention::backward
