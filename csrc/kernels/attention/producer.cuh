// The two producer warps. One schedules each unit of work and loads its Q, a whole unit ahead of
// the consumers. The other loads K and V.
#pragma once

#include "../ptx/pdl.cuh"
#include "../ptx/tma.cuh"
#include "mask.cuh"
#include "shared_memory.cuh"
#include "tile_scheduler.cuh"

namespace pmpp::attention {

// Finds the KV tiles that the work's queries see. The whole warp takes part.
template <int kBlockN>
__device__ __forceinline__ void find_tiles(const Params& params, Work& work) {
  const int lane = threadIdx.x % kWarp;
  const int last =
      min(work.query + params.consumers * params.consumer_queries, params.output.queries);
  int low = 0, high = params.is_causal ? min(params.keys, last) : params.keys;
  work.origin = work.unmasked_low = 0, work.is_interval = true;
  work.unmasked_high = params.is_causal ? min(params.keys, work.query + 1) : params.keys;

  if (params.mask.type != MaskType::kNone) {
    const Extents& extents = params.extents;
    const int64_t matrix = matrix_of(extents, work.batch, work.head);
    const int* origins = extents.origins + matrix * extents.origins_per_matrix;
    int origin = lane < extents.origins_per_matrix ? origins[lane] : kNoKey;
    low = kNoKey, high = 0;
#pragma unroll
    for (int row = 0; row < kMaxConsumers * kBlockM; row += kWarp) {
      const Extent extent = extent_of(extents, matrix, min(work.query + row + lane, last - 1));
      low = min(low, extent.low), work.unmasked_low = max(work.unmasked_low, extent.low);
      high = max(high, extent.high), work.unmasked_high = min(work.unmasked_high, extent.high);
      work.is_interval &= extent.is_interval;
    }
#pragma unroll 8
    for (int i = kWarp + lane; i < extents.origins_per_matrix; i += kWarp)
      origin = min(origin, origins[i]);
    origin = __reduce_min_sync(kAllLanes, origin);
    work.origin = origin == kNoKey ? 0 : origin;
    high = __reduce_max_sync(kAllLanes, high);
    low = min(__reduce_min_sync(kAllLanes, low), high);
    work.is_interval = __all_sync(kAllLanes, work.is_interval);
    work.unmasked_low = __reduce_max_sync(kAllLanes, work.unmasked_low);
    work.unmasked_high = work.is_interval ? __reduce_min_sync(kAllLanes, work.unmasked_high) : 0;
  }

  work.begin = work.origin + ((low - work.origin) & -kBlockN);
  work.end = low < high && work.query < last ? high : work.begin;
  if (params.output.chunks > 1) {
    // Keys before the origin, which only padded queries see, join the first chunk.
    const int start = work.origin + work.chunk * (params.chunk_mask + 1);
    if (work.chunk) work.begin = max(work.begin, start);
    work.end = min(work.end, start + params.chunk_mask + 1);
  }
}

template <typename Shape>
__device__ __forceinline__ void load_q(const Params& params, const Work& work,
                                       const sm90::Pipeline& pipeline, bool is_first) {
  const auto coord = [&](int consumer, int panel) -> ptx::TmaCoord {
    return {panel * kPanel, work.head, work.query + consumer * params.consumer_queries, work.batch,
            0};
  };
  // The consumers still use the Q before this one, so L2 can fetch it in the meantime.
  if (!is_first) {
    for (int consumer = 0; consumer < params.consumers; ++consumer) {
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        ptx::tma_prefetch_to_l2(params.q, coord(consumer, panel));
      }
    }
  }
  const int rows = params.consumers * params.consumer_queries * params.packed_heads.divisor;
  pipeline.producer_acquire();
  ptx::mbarrier_expect_tx(pipeline.full(), rows * Shape::kPanels * kRowBytes);
  for (int consumer = 0; consumer < params.consumers; ++consumer) {
    for (int panel = 0; panel < Shape::kPanels; ++panel) {
      const uint32_t to = Memory<Shape>::q(consumer) + panel * kBlockM * kRowBytes;
      ptx::tma_load(to, params.q, coord(consumer, panel), pipeline.full());
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void schedule_and_load_q(const Params& params) {
  sm90::Pipeline q = q_pipeline();
  bool is_first = true;
  for (int wave = 0; work_index(wave) < params.work_count; ++wave) {
    Work work = work_at<Shape::kDecode>(params, work_index(wave));
    if (wave == 0) ptx::pdl_wait();
    find_tiles<Shape::kBlockN>(params, work);
    if (ptx::elect_one()) {
      const sm90::Pipeline pipeline = work_pipeline(wave);
      pipeline.producer_acquire();
      control().work[pipeline.stage] = work;
      ptx::mbarrier_arrive(pipeline.full());
      if (work.begin < work.end) load_q<Shape>(params, work, q, is_first);
    }
    if (work.begin < work.end) q.advance(), is_first = false;
    __syncwarp();
  }
}

// The box of the KV tile at `start`. The tensor maps see the keys through a window of one tile,
// which is placed to stop at `end`. TMA fills the rest of the tile with zeros, and so does not read
// the unused part of a static cache from DRAM.
template <int kBlockN>
__device__ __forceinline__ ptx::TmaCoord kv_coord(int panel, int start, int end, int head,
                                                  int batch) {
  const int window = max(min(start, end - kBlockN), 0);
  return {panel * kPanel, start - window, head, batch, window};
}

// Runs in one thread. The first loads of K and V must wait for the mask's extents, so in the
// meantime L2 fetches the first keys, which is where most sequences start.
template <typename Shape>
__device__ __forceinline__ void prefetch_first_work(const Params& params) {
  const Work work = work_at<Shape::kDecode>(params, work_index(0));
  if (params.mask.type != MaskType::kNone) {
    const Extents& extents = params.extents;
    const int64_t matrix = matrix_of(extents, work.batch, work.head);
    ptx::prefetch_to_l2(extents.rows + matrix * extents.rows_per_matrix);
    ptx::prefetch_to_l2(extents.origins + matrix * extents.origins_per_matrix);
  }
  if (work.chunk != 0) return;
  const int head = params.group.quotient(work.head);
  for (int panel = 0; panel < Shape::kPanels; ++panel) {
    const ptx::TmaCoord at = kv_coord<Shape::kBlockN>(panel, 0, params.keys, head, work.batch);
    ptx::tma_prefetch_to_l2(params.k, at);
    ptx::tma_prefetch_to_l2(params.v, at);
  }
}

// Runs in one thread.
template <typename Shape>
__device__ __forceinline__ void load_kv(const Params& params) {
  sm90::Pipeline pipeline = Memory<Shape>::kv_pipeline(params);
  ptx::pdl_wait();
  for (int wave = 0; work_index(wave) < params.work_count; ++wave) {
    const Work work = wait_work(wave);
    ptx::mbarrier_arrive(work_pipeline(wave).empty());
    const int head = params.group.quotient(work.head);
    const auto load = [&](const CUtensorMap& map, int start) {
      pipeline.producer_acquire();
      ptx::mbarrier_expect_tx(pipeline.full(), Shape::kStageBytes);
#pragma unroll
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        const uint32_t to = pipeline.buffer() + panel * Shape::kBlockN * kRowBytes;
        const ptx::TmaCoord at = kv_coord<Shape::kBlockN>(panel, start, work.end, head, work.batch);
        if (Shape::kDecode && params.evict_first) {
          ptx::tma_load_evict_first(to, map, at, pipeline.full());
        } else {
          ptx::tma_load(to, map, at, pipeline.full());
        }
      }
      pipeline.advance();
    };
    if (work.begin < work.end) load(params.k, work.begin);
#pragma unroll 1
    for (int start = work.begin; start < work.end; start += Shape::kBlockN) {
      if (start + Shape::kBlockN < work.end) load(params.k, start + Shape::kBlockN);
      load(params.v, start);
    }
  }
}

}  // namespace pmpp::attention
