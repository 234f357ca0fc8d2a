// The scheduling warp. It turns blocks of queries into units of work and loads their Q, a whole
// unit ahead of the consumers.
#pragma once

#include "../ptx/pdl.cuh"
#include "../ptx/tma.cuh"
#include "mask.cuh"
#include "shared_memory.cuh"
#include "tile_scheduler.cuh"

namespace pmpp::attention {

// A sequence's first real query, counted through the whole batch, and the keys that it sees.
struct Anchor {
  uint32_t query;
  Interval keys;
};

// Finds the keys of the work's queries from the mask's spans, and ends the work where another
// sequence begins. The whole warp takes part.
template <typename Shape>
__device__ __forceinline__ Anchor read_spans(const Params& params, Work& work) {
  constexpr int kLoads = Shape::kDecode ? 1 : Shape::kConsumers * kBlockM / kWarp;
  const int64_t matrix = matrix_of(params.extents, work.batch, work.head);
  const Span first = span_of(params.extents, matrix, work.query);
  int low = kNoKey, high = 0, end = work.query_end;
  work.unmasked_low = 0, work.unmasked_high = kNoKey, work.is_interval = true;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int query = min(work.query + i * kWarp + threadIdx.x % kWarp, work.query_end - 1);
    const Span span = span_of(params.extents, matrix, query);
    if (span.first_row() != first.first_row()) {
      end = min(end, query);
    } else {
      low = min(low, span.low), work.unmasked_low = max(work.unmasked_low, span.low);
      high = max(high, span.high), work.unmasked_high = min(work.unmasked_high, span.high);
      work.is_interval &= span.is_interval();
    }
  }
  work.query_end = __reduce_min_sync(kAllLanes, end);
  work.low = __reduce_min_sync(kAllLanes, low), work.end = __reduce_max_sync(kAllLanes, high);
  work.is_interval = __all_sync(kAllLanes, work.is_interval);
  work.unmasked_low = __reduce_max_sync(kAllLanes, work.unmasked_low);
  work.unmasked_high = work.is_interval ? __reduce_min_sync(kAllLanes, work.unmasked_high) : 0;
  work.origin = first.origin, work.table_row = first.has_holes() ? matrix : -1;
  if (!params.positions.data) return {};
  const Span anchor = span_of(params.extents, matrix, first.first_row());
  return {work.batch * params.queries.divisor + first.first_row(), {anchor.low, anchor.high}};
}

// The work that starts at the block's first query. It ends with the block, the batch entry or the
// mask's sequence, whichever comes first.
template <typename Shape>
__device__ __forceinline__ Work work_of(const Params& params, const Block& block) {
  Work work = {};
  work.batch = params.queries.quotient(block.first);
  const int base = work.batch * params.queries.divisor;
  work.query = block.first - base, work.query_end = min(block.end - base, params.queries.divisor);
  work.head = block.head, work.chunk = block.chunk;
  Anchor anchor;
  if (params.mask.type != MaskType::kNone) {
    anchor = read_spans<Shape>(params, work);
    work.key_batch = work.batch;
  } else {
    const Band& band = params.band;
    work.keys = block.keys, work.key_batch = block.key_batch;
    work.diagonal = base + (band.lower_right ? block.keys.high - block.sequence_end
                                             : block.keys.low - block.sequence_first);
    const Interval first = band.around(work.query + work.diagonal, work.keys),
                   last = band.around(work.query_end - 1 + work.diagonal, work.keys);
    work.low = first.low, work.unmasked_high = first.high;
    work.end = last.high, work.unmasked_low = last.low;
    work.origin = work.keys.low, work.is_interval = true, work.table_row = -1;
    if (params.table.pages.data) work.table_row = block.sequence, work.key_batch = 0;
    anchor.query = block.sequence_first;
    anchor.keys = band.around(block.sequence_first - base + work.diagonal, work.keys);
  }
  if (params.positions.data && anchor.keys.low < anchor.keys.high) {
    const int query = params.queries.take(anchor.query);
    const int position = clamp(params.positions(query, anchor.query), 0, Band::kUnbounded);
    work.origin = min(anchor.keys.low, anchor.keys.high - 1 - position);
  }

  if (work.low >= work.end) work.low = work.end = work.origin;
  // Chunks before the first key change nothing, so the origin moves past them.
  const int chunk = params.chunk.divisor;
  work.origin += max(work.low - work.origin, 0) & -chunk;
  work.begin = work.origin + ((work.low - work.origin) & -Shape::kBlockN);
  if (params.output.chunks > 1) {
    work.chunks = params.chunk.quotient(max(work.end - work.origin - 1, 0)) + 1;
    // Keys before the origin, which only padded queries see, join the first chunk.
    if (work.chunk) work.begin = work.origin + work.chunk * chunk;
    work.end = min(work.end, work.origin + (work.chunk + 1) * chunk);
  }
  return work;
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

// The first wave from `wave` on in which this CTA's block has queries and may have keys, or else a
// wave past its last. Most chunks of most sequences are empty, so each lane tries another wave.
__device__ __forceinline__ int next_busy_wave(const Params& params, const PackedBlocks& blocks,
                                              int wave) {
#pragma unroll 1
  for (;; wave += kWarp) {
    const int index = block_index(wave + threadIdx.x % kWarp);
    bool stops = index >= blocks.count(params);
    if (!stops) {
      Block block = blocks.at(params, index);
      apply_seqused(params, block);
      // Positions can move the origin back by less than a chunk.
      const int passed = (block.chunk - (params.positions.data != nullptr)) * params.chunk.divisor;
      stops = block.first < block.end &&
              (block.chunk == 0 || passed < block.keys.high - block.keys.low);
    }
    if (const uint32_t lanes = __ballot_sync(kAllLanes, stops)) return wave + __ffs(lanes) - 1;
  }
}

template <typename Shape>
__device__ __forceinline__ void schedule_and_load_q(const Params& params) {
  const bool is_packed = !Shape::kDecode && params.cu_seqlens_q.data;
  PackedBlocks packed;
  if (__builtin_expect(is_packed, false)) ptx::pdl_wait(), packed = PackedBlocks(params);
  // A block may hold several units of work, and `done` of its queries are in those so far. It is
  // found anew for each, since this warp has too few registers to keep it.
  int posted = 0, loaded = 0, done = 0;
#pragma unroll 1
  for (int wave = 0;; wave += done == 0) {
    Block block;
    if (__builtin_expect(is_packed, false)) {
      wave = next_busy_wave(params, packed, wave);
      if (block_index(wave) >= packed.count(params)) break;
      block = packed.at(params, block_index(wave));
    } else {
      if (block_index(wave) >= params.work_count) break;
      block = dense_block<Shape::kDecode>(params, block_index(wave));
    }
    if ((block.first += done) >= block.end) continue;
    if (posted == 0) ptx::pdl_wait();
    apply_seqused(params, block);
    const Work work = work_of<Shape>(params, block);
    const int count = work.query_end - work.query;
    done = block.first + count < block.end ? done + count : 0;
    if (params.output.skips_chunks && work.chunk >= work.chunks) continue;
    if (ptx::elect_one()) {
      const sm90::Pipeline pipeline = work_pipeline(posted);
      pipeline.producer_acquire();
      control().work[pipeline.stage] = work;
      ptx::mbarrier_arrive(pipeline.full());
      sm90::Pipeline q = q_pipeline();
      q.skip(loaded);
      if (work.begin < work.end) load_q<Shape>(params, work, q, loaded == 0);
    }
    ++posted, loaded += work.begin < work.end;
    __syncwarp();
  }
  if (ptx::elect_one()) {
    const sm90::Pipeline pipeline = work_pipeline(posted);
    pipeline.producer_acquire();
    control().work[pipeline.stage].batch = -1;
    ptx::mbarrier_arrive(pipeline.full());
  }
}

}  // namespace pmpp::attention
