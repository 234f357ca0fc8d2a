// The two warps that keep masked NaN and infinity out of the result. A masked key has a probability
// of zero, but in P V zero times NaN is NaN. So the rows of V that only some of the work's queries
// see are searched before the consumers get them. A value that is not finite is cleared, and the
// queries that do see it are marked, so that their results become NaN.
//
// Gathered tiles also pass through here, for the fence that makes them visible to wgmma.
#pragma once

#include "../ptx/load_store.cuh"
#include "kv_loader.cuh"

namespace pmpp::attention {

constexpr int kScreeningThreads = 2 * kWarp;

// Adds zero times each of the vector's elements to `sum`, which is NaN if any was not finite.
template <typename Pair>
__device__ __forceinline__ Pair add_times_zero(Pair sum, uint4 vector) {
  for (const Pair pair : bit_cast<Vector<Pair, 4>>(vector).values) {
    sum = __hfma2(pair, bit_cast<Pair>(0u), sum);
  }
  return sum;
}

template <typename Pair>
__device__ __forceinline__ bool is_zero(Pair sum) {
  return (bit_cast<uint32_t>(sum) & 0x7fff7fff) == 0;
}

// Marks the work's queries that see `key`. The whole warp takes part.
template <typename Element>
__device__ __forceinline__ void poison_queries(const Params& params, Work& work, int key) {
#pragma unroll 1
  for (int query = work.query + threadIdx.x % kWarp; query < work.query_end; query += kWarp) {
    const Interval keys = keys_of(params, work, query);
    bool sees = key >= keys.low && key < keys.high;
    if (sees && !work.is_interval) {
      const Mask& mask = params.mask;
      const Extent extent =
          extent_of(params.extents, matrix_of(params.extents, work.batch, work.head), query);
      const int64_t row = work.batch * mask.batch + work.head * mask.head + query * mask.row;
      const int column = work.table_row < 0 ? key : row_of_key(params, work, key);
      with_entries<Element>(mask, [&](auto* all) { sees = shows(all + row, extent, column); });
    }
    const int index = query - work.query;
    if (sees) atomicOr(&work.poisoned[index / 32], 1u << index % 32);
  }
  __syncwarp();
}

template <typename Shape>
__device__ __forceinline__ void screen_tiles(const Params& params) {
  using Element = typename Shape::Element;
  using Pair = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;
  constexpr int kRowLanes = kRowBytes / kVectorBytes, kPanelBytes = Shape::kBlockN * kRowBytes;
  const sm90::Pipeline pipeline = Memory<Shape>::kv_pipeline(params);
  const int thread = threadIdx.x % kScreeningThreads, lane = thread % kWarp;
#pragma unroll 1
  for (int index = 0;; ++index) {
    ptx::mbarrier_wait(screening_barrier(index), index / kScreenings % 2);
    const Screening tile = control().screenings[index % kScreenings];
    if (tile.stage < 0) break;
    const uint32_t buffer = pipeline.buffer(tile.stage);
    Pair sum = bit_cast<Pair>(0u);
#pragma unroll 2
    for (int at = tile.first_row * kRowLanes + thread; at < tile.end_row * kRowLanes;
         at += kScreeningThreads) {
#pragma unroll
      for (int panel = 0; panel < Shape::kValuePanels; ++panel) {
        sum =
            add_times_zero(sum, ptx::load_shared(buffer + panel * kPanelBytes + at * kVectorBytes));
      }
    }
    if (__builtin_expect(ptx::named_barrier_any<3>(!is_zero(sum), kScreeningThreads), false)) {
      // Each warp takes a row at a time, with a lane for each of its vectors.
#pragma unroll 1
      for (int row = tile.first_row + thread / kWarp; row < tile.end_row; row += 2) {
        const uint32_t at = buffer + lane / kRowLanes * kPanelBytes + row * kRowBytes +
                            lane % kRowLanes * kVectorBytes;
        const bool is_bad = lane / kRowLanes < Shape::kValuePanels &&
                            !is_zero(add_times_zero(bit_cast<Pair>(0u), ptx::load_shared(at)));
        if (is_bad) *static_cast<uint4*>(__cvta_shared_to_generic(at)) = {};
        if (__any_sync(kAllLanes, is_bad)) {
          poison_queries<Element>(params, control().work[tile.work_stage], tile.start + row);
        }
      }
      ptx::fence_proxy_async();
    }
    // A named barrier would do, but racecheck does not follow one on to the next mbarrier.
    const uint32_t screened = address_of(&control().screened_barrier);
    ptx::mbarrier_arrive(screened);
    if (thread == 0) {
      ptx::mbarrier_wait(screened, index % 2);
      ptx::fence_proxy_async();
      ptx::mbarrier_arrive(pipeline.full(tile.stage));
    }
  }
}

}  // namespace pmpp::attention
