// The warp that loads K and V. A tile whose keys are neighbours in memory goes through TMA, and any
// other is gathered row by row.
#pragma once

#include "../ptx/mma.cuh"
#include "../ptx/pdl.cuh"
#include "../ptx/tma.cuh"
#include "mask.cuh"
#include "shared_memory.cuh"
#include "tile_scheduler.cuh"

namespace pmpp::attention {

// The tensor maps see the keys through a window of one tile, which their outer coordinate moves,
// and TMA fills what lies outside it with zeros. This places the window so that it stops at the row
// `end`, or else starts at `begin`. So the unused part of a static cache is not read from DRAM.
template <int kBlockN>
__device__ __forceinline__ int window_for(const Params& params, int start, int begin, int end) {
  const int last = static_cast<int>(params.keys.divisor) - kBlockN;
  return clamp(end < start + kBlockN ? end - kBlockN : begin, 0, last);
}

// Runs in one thread. The first loads of K and V must wait for the mask's spans, so in the
// meantime L2 fetches the first keys, which is where most sequences start, or with
// bandwidth to spare the CTA's whole chunk.
template <typename Shape>
__device__ __forceinline__ void prefetch_first_work(const Params& params) {
  const Block block = dense_block<Shape::kDecode>(params, block_index(0));
  if (params.mask.type != MaskType::kNone) {
    const Extents& extents = params.extents;
    ptx::prefetch_to_l2(extents.spans +
                        row_of(extents, matrix_of(extents, block.sequence, block.head), 0));
  } else if (params.table.pages.data) {
    return;
  }
  const int first = block.chunk * params.chunk.divisor;
  const int end =
      min(params.prefetches_chunk ? first + params.chunk.divisor : Shape::kBlockN, params.capacity);
  const int head = params.group.quotient(block.head);
#pragma unroll 1
  for (int start = first; start < end; start += Shape::kBlockN) {
    const int window = window_for<Shape::kBlockN>(params, start, start, end);
    ptx::TmaCoord at = {0, start - window, head, block.key_batch, window};
    for (; at.x < Shape::kValueDim; at.x += kPanel) {
      ptx::tma_prefetch_to_l2(params.k, at);
      ptx::tma_prefetch_to_l2(params.v, at);
    }
  }
}

// The row of K and V in which the work's table has `key`, counted from the start of its batch entry
// through all later ones; negative if the table names no page.
__device__ __forceinline__ int row_of_key(const Params& params, const Work& work, int key) {
  const Table& table = params.table;
  uint32_t index = key;
  const int offset = table.page_size.take(index);
  const uint32_t page = table.pages(index, work.table_row);
  return page < table.page_count ? page * table.page_size.divisor + offset : ~0u;
}

template <typename Shape>
class KvLoader {
  static constexpr int kBlockN = Shape::kBlockN, kLaneRows = kBlockN / kWarp;
  static constexpr int kPanelBytes = kBlockN * kRowBytes;

 public:
  __device__ __forceinline__ explicit KvLoader(const Params& params)
      : params_(params), pipeline_(Memory<Shape>::kv_pipeline(params)) {}

  __device__ __forceinline__ void run() {
    ptx::pdl_wait();
#pragma unroll 1
    for (int wave = 0;; ++wave) {
      const Work& work = wait_work(wave);
      if (work.batch < 0) break;
      // K runs one tile ahead of V.
      const int begin = work.begin, end = work.end, batch = work.key_batch;
      const int head = params_.group.quotient(work.head);
      // Most tiles lie between these: they are whole, and seen by every query.
      const int plain_low = work.unmasked_low, table_row = work.table_row;
      const int plain_high = min(work.unmasked_high, end) - kBlockN;
      bool is_value = false;
#pragma unroll 1
      for (int next = begin; begin < end && next - kBlockN < end; is_value = !is_value) {
        const int start = is_value ? next - kBlockN : next;
        if (is_value) next += kBlockN;
        if (start < begin || start >= end) continue;
        ptx::TmaCoord at = {0, 0, head, batch, start};
        const bool is_plain = start >= plain_low && start <= plain_high;
        if (is_plain && (table_row < 0 || lies_in_one_page(table_row, at))) {
          pipeline_.producer_acquire();
          if (ptx::elect_one()) load_box(at, is_value, pipeline_.full());
        } else {
          load(work, wave, start, head, is_value);
        }
        __syncwarp();
        pipeline_.advance();
      }
      ptx::mbarrier_arrive(work_pipeline(wave).empty());
    }
    ptx::mbarrier_arrive(screening_barrier(screenings_));
    if (ptx::elect_one()) {
      control().screenings[screenings_ % kScreenings].stage = -1;
      ptx::mbarrier_arrive(screening_barrier(screenings_));
    }
  }

 private:
  // If the whole tile lies in one page, moves `at` from the tile's first key to that page.
  __device__ __forceinline__ bool lies_in_one_page(int table_row, ptx::TmaCoord& at) const {
    const Table& table = params_.table;
    uint32_t index = at.outer;
    const int offset = table.page_size.take(index);
    if (offset + kBlockN > table.page_size.divisor) return false;
    const uint32_t page = table.pages(index, table_row);
    uint32_t row = page * table.page_size.divisor + offset;
    at.outer = params_.keys.take(row), at.inner = row;
    return page < table.page_count;
  }

  __device__ __forceinline__ void load(const Work& work, int wave, int start, int head,
                                       bool is_value) {
    const int lane = threadIdx.x % kWarp;
    int low = max(start, work.low), high = min(start + kBlockN, work.end);
    // A key's row in K and V is `shift` past its index.
    int shift = 0, batch = work.key_batch;
    bool is_box = true;
    // Each lane looks up one key in 32. A later load would wait behind the copies of `gather`.
    int rows[kLaneRows];
    if (__builtin_expect(work.table_row >= 0, false)) {
      const auto key_at = [&](int i) { return clamp(start + i * kWarp + lane, low, high - 1); };
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) rows[i] = row_of_key(params_, work, key_at(i));
      uint32_t first = __shfl_sync(kAllLanes, rows[0], 0);
      is_box = static_cast<int>(first) >= 0;
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        is_box &= rows[i] == first + (key_at(i) - low);
        if (key_at(i) != start + i * kWarp + lane) rows[i] = -1;
      }
      shift = params_.keys.take(first) - low, batch += first;
      is_box = __all_sync(kAllLanes, is_box && high + shift <= params_.keys.divisor);
    }
    const int window = window_for<kBlockN>(params_, start + shift, low + shift, high + shift);
    if (is_box) {  // The window may let in more keys.
      low = max(start, window - shift);
      high = min(start + kBlockN,
                 window - shift + min(static_cast<int>(params_.keys.divisor), kBlockN));
    }
    // The rows of V that some query does not see.
    const int from = low < work.unmasked_low ? low : max(low, work.unmasked_high);
    const int to = high > work.unmasked_high ? high : min(high, work.unmasked_low);
    const bool has_hidden = is_value && from < to, is_screened = has_hidden || !is_box;
    const uint32_t barrier = is_screened ? screening_barrier(screenings_) : pipeline_.full();

    pipeline_.producer_acquire();
    if (__builtin_expect(!is_box, false)) gather(rows, work.key_batch, head, is_value);
    if (is_screened) ptx::cp_async_arrive(barrier);
    if (ptx::elect_one()) {
      if (is_screened) {
        control().screenings[screenings_ % kScreenings] = {
            static_cast<int8_t>(pipeline_.stage), static_cast<int8_t>(wave % kWorkStages),
            static_cast<uint8_t>(has_hidden ? from - start : 0),
            static_cast<uint8_t>(has_hidden ? to - start : 0), start};
      }
      if (is_box) {
        load_box({0, start + shift - window, head, batch, window}, is_value, barrier);
      } else {
        ptx::mbarrier_arrive(barrier);
      }
    }
    screenings_ += is_screened;
  }

  __device__ __forceinline__ void load_box(ptx::TmaCoord at, bool is_value, uint32_t barrier) {
    const CUtensorMap& map = is_value ? params_.v : params_.k;
    const int panels = is_value ? Shape::kValuePanels : Shape::kPanels;
    ptx::mbarrier_expect_tx(barrier, panels * kPanelBytes);
#pragma unroll
    for (int panel = 0; panel < Shape::kPanels; ++panel, at.x += kPanel) {
      if (panel >= panels) break;
      const uint32_t to = pipeline_.buffer() + panel * kPanelBytes;
      if (Shape::kDecode && params_.evict_first) {
        ptx::tma_load_evict_first(to, map, at, barrier);
      } else {
        ptx::tma_load(to, map, at, barrier);
      }
    }
  }

  // Eight lanes copy a row's panel, in TMA's swizzle. A negative row becomes zeros.
  __device__ __forceinline__ void gather(const int (&rows)[kLaneRows], int key_batch, int head,
                                         bool is_value) {
    constexpr int kRowLanes = kRowBytes / kVectorBytes, kBytes = sizeof(typename Shape::Element);
    const TensorRef& tensor = is_value ? params_.v_rows : params_.k_rows;
    const int lane = threadIdx.x % kWarp, column = lane % kRowLanes * kVectorBytes / kBytes;
    const int columns = (is_value ? params_.output.value_size : params_.key_size) - column;
    const char* base =
        static_cast<const char*>(tensor.data) + (head * tensor.head + column) * kBytes;
#pragma unroll
    for (int first = 0; first < kBlockN; first += kWarp) {
      uint32_t batch = rows[first / kWarp];
      // Rows are whole vectors, so an odd offset can mark those that are not read.
      int64_t own = 1;
      if (static_cast<int>(batch) >= 0) {
        const int row = params_.keys.take(batch);
        own = ((key_batch + batch) * tensor.batch + row * tensor.row) * kBytes;
      }
#pragma unroll 4
      for (int i = 0; i < kWarp; i += kWarp / kRowLanes) {
        const int row = i + lane / kRowLanes;
        const int64_t offset = __shfl_sync(kAllLanes, own, row);
        const uint32_t to = pipeline_.buffer() + (first + row) * kRowBytes +
                            (lane % kRowLanes ^ row % 8) * kVectorBytes;
#pragma unroll
        for (int panel = 0; panel < Shape::kPanels; ++panel) {
          const bool reads = offset % 2 == 0 && panel * kPanel < columns;
          ptx::cp_async_or_zero<kVectorBytes>(to + panel * kPanelBytes,
                                              base + (offset & -2) + panel * kRowBytes, reads);
        }
      }
    }
  }

  const Params& params_;
  sm90::Pipeline pipeline_;
  int screenings_ = 0;
};

}  // namespace pmpp::attention
