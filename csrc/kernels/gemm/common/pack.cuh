// The packing kernel. It copies operands that the GEMM kernels cannot read in place into aligned
// rows, and can apply the bf16x3 split on the way. One launch takes all of a product's operands.
// Each CTA copies one tile, and each thread a few units of it.
#pragma once

#include "../../divider.cuh"
#include "../../driver.h"
#include "../../element.cuh"
#include "../../ptx/pdl.cuh"
#include "../../shift.cuh"
#include "format.cuh"
#include "tensor_ref.cuh"

namespace pmpp::gemm {
namespace {

constexpr int kThreads = 256, kMaxCopies = 3;
// A unit is 16 bytes of the copy, or of each component. A thread loads all of its units before it
// stores any.
constexpr int kPlainUnits = 4, kSplitUnits = 2;
// The most units across a tile. A transposing one is narrow, so that a warp reads whole sectors.
constexpr int kWidest = 32, kWidestTransposing = 4;

struct Copy {
  TensorRef from, to;
  int64_t bytes;  // from the source's first element to the end of its last
  int64_t
      component_stride;  // bytes from one component to the next, or 0 if the values are not split
  int rows, columns;
  uint32_t first_cta;
  Divider units, tiles_n, tiles_m, inner;
};

struct Params {
  int count;
  Copy copies[kMaxCopies];
};

// The words of a unit's elements, and room for one more vector.
template <typename Source, int kCount>
struct Unit {
  static constexpr int kWords = kCount * sizeof(Source) / 4;
  uint32_t words[kWords + 4];

  static __device__ __forceinline__ uint32_t shift(const char* from) {
    return reinterpret_cast<uintptr_t>(from) % kVectorBytes;
  }

  // Whether the aligned vectors around two units lie in the source's memory, if not in their rows.
  static __device__ __forceinline__ bool are_inside(const Copy& copy, const char* first,
                                                    const char* last) {
    const char* const end = last + 4 * kWords + -shift(last) % kVectorBytes;
    return (first - shift(first) >= copy.from.data) & (end <= copy.from.data + copy.bytes);
  }

  __device__ __forceinline__ void load_around(const char* from) {
    const uint4* const aligned = reinterpret_cast<const uint4*>(from - shift(from));
#pragma unroll
    for (int i = 0; i <= kWords / 4; ++i) {
      const uint4 vector = i < kWords / 4 || shift(from) ? __ldcs(aligned + i) : uint4{};
      memcpy(words + 4 * i, &vector, kVectorBytes);
    }
  }

  // After `load_around`, this leaves `count` elements at the front, and zeros after them.
  __device__ __forceinline__ void trim(const char* from, int count) {
    drop_bytes<4>(words, shift(from));
    const int bits = 8 * sizeof(Source) * min(count, kCount);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] &= __funnelshift_lc(~0u, 0, max(bits - 32 * i, 0));
  }

  // Reads `count` elements `stride` bytes apart, and leaves zeros after them.
  __device__ __forceinline__ void gather(const char* from, int64_t stride, int count) {
    Source values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i, from += stride) {
      values[i] = i < count ? *reinterpret_cast<const Source*>(from) : Source{};
    }
    memcpy(words, values, sizeof values);
  }
};

template <typename Source, bool kSplits>
__device__ __forceinline__ void copy_tile(const Copy& copy) {
  constexpr int kUnits = kSplits ? kSplitUnits : kPlainUnits;
  constexpr int kCount = kVectorBytes / (kSplits ? 2 : sizeof(Source));
  const int row_step = kThreads >> copy.units.shift;
  uint32_t index = blockIdx.x - copy.first_cta, row = threadIdx.x;
  Coord coord;
  coord.column = (copy.tiles_n.take(index) * copy.units.divisor + copy.units.take(row)) * kCount;
  coord.row = copy.tiles_m.take(index) * kUnits * row_step + row;
  coord.inner = copy.inner.take(index), coord.outer = index;
  const int rows = copy.rows - coord.row, count = copy.columns - coord.column;

  const char* from[kUnits] = {copy.from.at(coord)};
#pragma unroll
  for (int i = 1; i < kUnits; ++i) {  // Rows past the edge repeat the last.
    from[i] = from[i - 1] + (i * row_step < rows ? row_step * copy.from.row : 0);
  }
  const bool by_vectors = (copy.from.column == sizeof(Source)) &
                          Unit<Source, kCount>::are_inside(copy, from[0], from[kUnits - 1]);
  char* to = copy.to.at(coord);
  ptx::pdl_wait();
  if (rows <= 0 || count <= 0) return;

  Unit<Source, kCount> units[kUnits];
  if (by_vectors) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) units[i].load_around(from[i]);
#pragma unroll
    for (int i = 0; i < kUnits; ++i) units[i].trim(from[i], count);
  } else {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) units[i].gather(from[i], copy.from.column, count);
  }
#pragma unroll
  for (int i = 0; i < kUnits && i * row_step < rows; ++i, to += row_step * copy.to.row) {
    if constexpr (kSplits) {
      uint32_t components[BFloat16x3::kComponents][kCount / 2];
      BFloat16x3::split(units[i].words, components);
#pragma unroll
      for (int component = 0; component < BFloat16x3::kComponents; ++component) {
        *reinterpret_cast<uint4*>(to + component * copy.component_stride) =
            bit_cast<uint4>(components[component]);
      }
    } else {
      *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(units[i].words);
    }
  }
}

template <typename Source>
__global__ void __launch_bounds__(kThreads) pack(const __grid_constant__ Params params) {
  ptx::pdl_launch_dependents();
  int which = 0;
#pragma unroll
  for (int i = 1; i < kMaxCopies; ++i) which += blockIdx.x >= params.copies[i].first_cta;
  const Copy& copy = params.copies[which];
  if constexpr (sizeof(Source) == 4) {
    if (copy.component_stride) return copy_tile<Source, true>(copy);
  }
  copy_tile<Source, false>(copy);
}

// Reads the copy whose settings end in `suffix`, and adds its CTAs to `ctas`.
template <typename Source>
Copy read_copy(const Settings& settings, const std::string& suffix, int64_t& ctas) {
  const auto sizes = settings.integers("sizes" + suffix);
  const int64_t rows = sizes.at(0), columns = sizes.at(1), inner = sizes.at(2), outer = sizes.at(3);
  const int64_t component_stride = settings.integer("component_stride" + suffix);
  const TensorRef from(settings, "from" + suffix);
  const int64_t last = (rows - 1) * from.row + (columns - 1) * from.column +
                       (inner - 1) * from.inner + (outer - 1) * from.outer;
  const int count = kVectorBytes / (component_stride ? 2 : sizeof(Source));
  const int widest = from.row > 0 && from.row < from.column ? kWidestTransposing : kWidest;
  int units = 1;
  while (units < widest && units * count < columns) units *= 2;
  const int height = kThreads / units * (component_stride ? kSplitUnits : kPlainUnits);
  const Divider tiles_n((columns - 1) / (units * count) + 1), tiles_m((rows - 1) / height + 1);
  const uint32_t first_cta = ctas;
  ctas += int64_t{tiles_n.divisor} * tiles_m.divisor * inner * outer;
  return {from,
          {settings, "to" + suffix},
          last + int64_t{sizeof(Source)},
          component_stride,
          int(rows),
          int(columns),
          first_cta,
          Divider(units),
          tiles_n,
          tiles_m,
          Divider(inner)};
}

// The buffers are each operand and its copy.
template <typename Source>
Step prepare(const Settings& settings) {
  Params planned{int(settings.integer("copies"))};
  int64_t ctas = 0;
  for (int i = 0; i < kMaxCopies; ++i) {
    planned.copies[i].first_cta = ctas;
    if (i < planned.count) planned.copies[i] = read_copy<Source>(settings, std::to_string(i), ctas);
  }
  const Launcher launch(pack<Source>, ctas, kThreads);
  return [=](const Call& call) {
    Params params = planned;
    for (int i = 0; i < params.count; ++i) {
      params.copies[i].from.bind(call.buffers[2 * i]);
      params.copies[i].to.bind(call.buffers[2 * i + 1]);
    }
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::gemm
