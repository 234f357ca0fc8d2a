// How threads share the elements of rows, and load them. A leaf is the loads that a thread has in
// flight at once. Each load is a vector, which lies either along one row or across several.
#pragma once

#include "rows.cuh"

namespace pmpp::reduce {

enum class Access {
  kScalar,  // One element of one row.
  kAlong,   // 16 bytes of one row.
  kAcross,  // An element each of four rows that are adjacent in memory, in one instruction.
  kSpread,  // The same for rows at any distance, in four instructions.
};

constexpr int kMaxLoads = 32, kMaxThreads = 1024;

// How a CTA's threads map to rows. 2^log2_lanes threads reduce one row, and their thread indices
// are 2^log2_lane_stride apart. With a stride above one, neighbouring threads take neighbouring
// rows, which coalesces the loads of a column reduction.
struct ThreadMap {
  int log2_lanes, log2_lane_stride;
  // Of each thread. For a sum in a tree they are a power of two.
  int leaves;

  __device__ __forceinline__ unsigned size() const { return 1u << (log2_lanes + log2_lane_stride); }
  __device__ __forceinline__ unsigned lane() const {
    return (threadIdx.x & (size() - 1)) >> log2_lane_stride;
  }
  __device__ __forceinline__ int64_t row() const {
    const unsigned group = threadIdx.x >> (log2_lanes + log2_lane_stride);
    const unsigned within =
        group << log2_lane_stride | (threadIdx.x & ((1u << log2_lane_stride) - 1));
    return int64_t{blockIdx.x} * (blockDim.x >> log2_lanes) + within;
  }
};

// The axes within a row. Each has a field of bits in an element's index, the innermost axis the
// lowest. The loads of a leaf are `span` apart in that index, and its first load is below `span`.
struct RowAxes {
  static constexpr int kMaxRank = 6, kOutside = 1 << 30;

  // In bytes, and the positions on the innermost axis and on `cut_axis`.
  struct Place {
    int64_t offset;
    int inner, cut;
    bool is_inside;
  };

  int rank, span, sizes[kMaxRank] = {}, shifts[kMaxRank] = {}, masks[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};
  // The axis in whose field `span` lies. Only there do a leaf's and a load's positions add up.
  int cut_axis = 0;
  // For each load: its bytes from the leaf's first, and the leaf's position on `cut_axis` from
  // which on it is outside the row.
  int64_t offsets[kMaxLoads] = {};
  int bounds[kMaxLoads] = {};

  RowAxes(const Settings& settings, int load_span, int loads, int element_bytes) : span(load_span) {
    const auto given = settings.integers("sizes"), steps = settings.integers("strides");
    rank = given.size();
    for (int axis = 0, shift = 0; axis < rank; ++axis) {
      int bits = 0;
      while (int64_t{1} << bits < given[axis]) ++bits;
      sizes[axis] = given[axis], strides[axis] = steps[axis] * element_bytes, shifts[axis] = shift;
      masks[axis] = axis + 1 < rank ? (1 << bits) - 1 : -1;
      if (span >> shift) cut_axis = axis;
      shift += bits;
    }
    for (int k = 0; k < loads; ++k) {
      const Place place = (*this)[k * span];
      offsets[k] = place.offset;
      bounds[k] = place.is_inside ? sizes[cut_axis] - place.cut : -kOutside;
    }
  }

  // It leaves the innermost axis unchecked, since its size differs among splits.
  __host__ __device__ __forceinline__ Place operator[](int index) const {
    const int inner = index & masks[0];
    Place place{inner * strides[0], inner, inner, true};
#pragma unroll 1
    for (int axis = 1; axis < rank; ++axis) {
      const int digit = index >> shifts[axis] & masks[axis];
      place.offset += digit * strides[axis];
      place.is_inside &= digit < sizes[axis];
      if (axis == cut_axis) place.cut = digit;
    }
    return place;
  }
};

struct Layout {
  Rows rows;
  ThreadMap map;
  RowAxes axes;
  // From one of a thread's rows to the next. A row exists if its `number` is below `number_end`.
  Offsets row_step;
  int64_t number_end;
  // The innermost axis may be one of 2^log2_splits interleaved splits of `unsplit_size` elements.
  int log2_splits;
  int64_t unsplit_size;
};

// A thread's rows.
template <typename T, Access kAccess, int kLoadCount>
struct Reader {
  using Element = T;
  static constexpr bool kIsAlong = kAccess == Access::kAlong;
  static constexpr bool kIsPacked = kIsAlong || kAccess == Access::kAcross;
  static constexpr int kLoads = kLoadCount, kRows = kIsAlong || kAccess == Access::kScalar ? 1 : 4;
  static constexpr int kWidth = kIsAlong ? kVectorBytes / sizeof(T) : kRows;
  // The elements of one row in a vector.
  static constexpr int kRun = kWidth / kRows;

  struct Leaf {
    // Packed elements stay in their words, or the compiler would wait to unpack each load.
    using Raw = Vector<uint32_t, kIsPacked ? kWidth * sizeof(T) / 4 : kWidth>;
    Raw raw[kLoads];
    // The first load's position on the innermost axis.
    int inner;
    // For each row, what to compare with `RowAxes::bounds`.
    int keys[kRows];

    __device__ __forceinline__ float value(int k, int i) const {
      if (!kIsPacked || sizeof(T) == 4) return widen<T>(raw[k][i]);
      return widen<T>(raw[k][i / 2] >> 16 * (i % 2));
    }
  };

  const Layout& layout;
  Offsets offsets;
  const char* base;
  // Positions on the innermost axis. Along a row they count from the vector boundary before it.
  int begin = 0, ends[kRows];

  // A thread past the last row gets empty ones, since it must reach the CTA's barriers.
  __device__ __forceinline__ Reader(const Layout& given, const void* x) : layout(given) {
    const bool has_row = layout.map.row() < layout.rows.count;
    offsets = layout.rows[has_row ? layout.map.row() : 0];
    base = static_cast<const char*>(x) + offsets.x * sizeof(T);
    if (kIsAlong && has_row) begin = reinterpret_cast<uintptr_t>(base) / sizeof(T) % kWidth;
    base -= begin * sizeof(T);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int64_t last = layout.unsplit_size - 1 - offsets.split - r * layout.row_step.split;
      const bool exists =
          has_row && offsets.number + r * layout.row_step.number < layout.number_end;
      ends[r] = exists ? begin + (last >> layout.log2_splits) + 1 : 0;
    }
  }

  // Element i of load k is in its row if this is below the load's bound.
  __device__ __forceinline__ int key(const Leaf& leaf, int k, int i) const {
    if (!kIsAlong) return leaf.keys[i % kRows];
    return k == 0 && leaf.inner + i < begin ? RowAxes::kOutside : leaf.keys[0] + i;
  }
  __device__ __forceinline__ bool has(const Leaf& leaf, int k, int i) const {
    return key(leaf, k, i) < layout.axes.bounds[k];
  }
  __device__ __forceinline__ bool has_any(const Leaf& leaf, int k) const {
    return leaf.keys[0] < layout.axes.bounds[k];
  }

  // Elements outside their rows get the value `fill`.
  __device__ __forceinline__ Leaf load(int number, float fill) const {
    const RowAxes& axes = layout.axes;
    const int index = (number << layout.map.log2_lanes | layout.map.lane()) * kRun;
    const auto place =
        kIsAlong ? RowAxes::Place{index * int64_t{sizeof(T)}, index, index, true} : axes[index];
    Leaf leaf;
    leaf.inner = place.inner;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int key = place.cut + (axes.cut_axis == 0 ? axes.sizes[0] - ends[r] : 0);
      leaf.keys[r] = place.is_inside && place.inner < ends[r] ? key : RowAxes::kOutside;
    }
    const uint32_t filler = to_word<uint32_t>(convert<T>(fill));
    const auto element = [&](int k, int i) {
      const uintptr_t first = reinterpret_cast<uintptr_t>(base) + place.offset +
                              i * (kIsPacked ? 1 : layout.row_step.x) * sizeof(T);
      return ptx::load_if_less<sizeof(T)>(key(leaf, k, i), axes.bounds[k], first + axes.offsets[k],
                                          filler);
    };
    if constexpr (kIsPacked) {
      constexpr int kWords = sizeof(leaf.raw[0]) / 4;
      const auto is_whole = [&](int k) { return has(leaf, k, 0) && has(leaf, k, kWidth - 1); };
      bool has_edge = false;
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const auto* from =
            reinterpret_cast<const typename Leaf::Raw*>(base + place.offset + axes.offsets[k]);
#pragma unroll
        for (int i = 0; i < kWords; ++i)
          leaf.raw[k][i] = sizeof(T) == 4 ? filler : filler * 0x10001;
        if (is_whole(k)) leaf.raw[k] = *from;
        has_edge |= has_any(leaf, k) && !is_whole(k);
      }
      if (!has_edge) return leaf;
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        if (!has_any(leaf, k) || is_whole(k)) continue;
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
          leaf.raw[k][i] =
              sizeof(T) == 4 ? element(k, i) : element(k, 2 * i) | element(k, 2 * i + 1) << 16;
        }
      }
    } else {
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) leaf.raw[k][i] = element(k, i);
      }
    }
    return leaf;
  }

  // For passes whose order does not matter. One that runs against the direction of the pass before
  // it starts with what that pass has left in the caches. The grid's y numbers a row's chunks.
  template <typename Visit>
  __device__ __forceinline__ void for_each_leaf(bool is_backward, float fill, Visit visit) const {
    const int leaves = layout.map.leaves;
#pragma unroll 1
    for (int n = 0; n < leaves; ++n) {
      visit(load(blockIdx.y * leaves + (is_backward ? leaves - 1 - n : n), fill));
    }
  }

  // Calls `visit(value, r)`, where r is the element's row among the thread's.
  template <typename Visit>
  __device__ __forceinline__ void for_each_value(bool is_backward, float fill, Visit visit) const {
    for_each_leaf(is_backward, fill, [&](const Leaf& leaf) {
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) visit(leaf.value(k, i), i % kRows);
      }
    });
  }
};

}  // namespace pmpp::reduce
