// The matmul for products that would not repay a packing pass. It reads operands at any strides,
// once, and fp32 is cut into its pieces on the way.
//
// Teams of loader warps take turns at K's slabs. Each holds one in registers while it arrives, then
// lays it out in its own slot of shared memory, where consumer warps multiply with mma.sync.
// Blocks are persistent, so the slabs of the next tile follow without a gap.
#pragma once

#include "../../element.cuh"
#include "../../ptx/barrier.cuh"
#include "../../ptx/pdl.cuh"
#include "../../shift.cuh"
#include "../common/block.cuh"
#include "../common/epilogue.cuh"
#include "../common/in_place.h"

namespace pmpp::gemm::strided {
namespace {

constexpr int kDepth = kSlabBytes / 2, kMaxThreads = 512, kBarrierBytes = 256;

struct Params {
  Strided a, b;  // with K along their columns
  int k, span;
  int k_steps;    // slabs for each tile; those past the end of K stay empty
  Divider spans;  // the outer batch index counts these fastest
  int teams;
  bool is_square;  // one tile, whose rows hold all that it needs of b if that is a's own memory
  Schedule schedule;
  Epilogue epilogue;

  // As in `x.T @ x`. Only a is then loaded.
  __device__ __forceinline__ bool is_symmetric() const { return is_square && a.data == b.data; }
};

// A block's tile, a consumer warp's share of it, and the warps in a team of loaders.
template <typename Format_, int kHeight_, int kWidth_, int kWarpHeight, int kWarpWidth, int kWarps>
struct Shape {
  using Format = Format_;
  static constexpr int kHeight = kHeight_, kWidth = kWidth_, kTeam = 32 * kWarps;
  // In fragments of 16×16.
  static constexpr int kDown = kWarpHeight / 16, kAcross = kWarpWidth / 16;
  static constexpr int kWarpsAcross = kWidth / kWarpWidth;
  static constexpr int kConsumers = 32 * kHeight / kWarpHeight * kWarpsAcross;
  // A plane of a slot has a line of 128 bytes for each row of a, then for each column of b.
  static constexpr int kPlaneBytes = (kHeight + kWidth) * kSlabBytes;
  static constexpr int kSlotBytes = Format::kPlanes * kPlaneBytes;
};

// A team's shared memory. `full` completes when its slab is there, and `empty` when it is used up.
struct Slot {
  char* data;
  uint32_t full, empty;
};

// The part of K that a tile sums, and its corner in the operands.
struct Span {
  Place corner;
  int first, end;

  __device__ __forceinline__ Span(const Params& params, const Place& tile) : corner(tile) {
    uint32_t outer = tile.outer;
    first = params.spans.take(outer) * params.span;
    end = first + min(params.k - first, params.span);
    corner.outer = outer;
  }
};

// One thread's share of an operand's slab, in units of eight terms of one row.
template <typename Shape, int kRows>
class Units {
  using Format = typename Shape::Format;
  using Source = Unsigned<Format::kNarrow ? 2 : 4>;
  static constexpr int kCount = 8 * kRows / Shape::kTeam;
  // Beside the bytes by which a unit lies past a vector boundary.
  static constexpr int kOneByOne = kVectorBytes, kUnused = -1;

 public:
  // Starts the loads of the slab at `corner`, where `rows` of the matrix and `left` terms remain.
  __device__ __forceinline__ Units(const Strided& matrix, Place corner, int rows, int left) {
    // Neighbouring lanes read neighbouring addresses.
    const int thread = (threadIdx.x - Shape::kConsumers) % Shape::kTeam;
    down_ = matrix.row != 0 && matrix.row < matrix.column;
    row_ = down_ ? thread % kRows : thread / 8, unit_ = down_ ? thread / kRows : thread % 8;
    const int k = corner.column;
    corner.row += row_, corner.column += 8 * unit_;
    const char* from = matrix.at(corner);
    const int64_t next = down_ ? 8 * kUnitsApart * matrix.column : kRowsApart * matrix.row;
#pragma unroll
    for (int i = 0; i < kCount; ++i, from += next) {
      // Rows past the edge stay as they are, since their sums are never stored.
      const bool used = row(i) < rows && unit(i) / 2 * 16 < left;
      kinds_[i] = used ? load(words_[i], from, matrix.column, k + unit(i) == 0, left - 8 * unit(i))
                       : kUnused;
    }
  }

  __device__ __forceinline__ void store(char* lines) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (kinds_[i] == kUnused) continue;
      uint32_t (&words)[8] = words_[i];
      uint32_t planes[Format::kPlanes][4];
      if constexpr (!Format::kNarrow) {
        Format::split(words, planes);
      } else if (kinds_[i] == kOneByOne) {
#pragma unroll
        for (int j = 0; j < 4; ++j) planes[0][j] = words[2 * j + 1] << 16 | words[2 * j];
      } else {
        if (kinds_[i]) drop_bytes<4>(words, kinds_[i]);
#pragma unroll
        for (int j = 0; j < 4; ++j) planes[0][j] = words[j];
      }
#pragma unroll
      for (int plane = 0; plane < Format::kPlanes; ++plane) {
        *reinterpret_cast<uint4*>(lines + plane * Shape::kPlaneBytes + swizzled(row(i), unit(i))) =
            bit_cast<uint4>(planes[plane]);
      }
    }
  }

 private:
  static constexpr int kRowsApart = Shape::kTeam / 8, kUnitsApart = Shape::kTeam / kRows;

  __device__ __forceinline__ int row(int i) const { return row_ + (down_ ? 0 : i * kRowsApart); }
  __device__ __forceinline__ int unit(int i) const { return unit_ + (down_ ? i * kUnitsApart : 0); }

  // Nothing here waits for a load. Returns the kind of the words.
  static __device__ __forceinline__ int load(uint32_t (&words)[8], const char* from, int64_t stride,
                                             bool starts_row, int left) {
    const int shift = reinterpret_cast<uintptr_t>(from) % kVectorBytes;
    // Away from a row's ends, both aligned vectors around a shifted unit lie inside the row.
    const bool inside = shift == 0 ? left >= 8 : Format::kNarrow && !starts_row && left >= 16;
    if (stride == sizeof(Source) && inside) {
      const uint4* const vectors = reinterpret_cast<const uint4*>(from - shift);
      const uint4 low = vectors[0], high = shift || !Format::kNarrow ? vectors[1] : uint4{};
      words[0] = low.x, words[1] = low.y, words[2] = low.z, words[3] = low.w;
      words[4] = high.x, words[5] = high.y, words[6] = high.z, words[7] = high.w;
      return shift;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i, from += stride) {
      words[i] = i < left ? *reinterpret_cast<const Source*>(from) : 0;
    }
    return kOneByOne;
  }

  bool down_;
  int row_, unit_;
  int kinds_[kCount];
  uint32_t words_[kCount][8];
};

template <typename Shape>
__device__ __forceinline__ void load_slabs(const Params& params, const Slot& slot, int team) {
  uint32_t item = blockIdx.x, lap = 1;
#pragma unroll 1
  for (int step = team;; step += params.teams, lap ^= 1) {
#pragma unroll 1
    for (; step >= params.k_steps && item < params.schedule.count; step -= params.k_steps) {
      item += gridDim.x;
    }
    if (item >= params.schedule.count) return;
    const Span span(params, params.schedule[item]);
    const Place& tile = span.corner;
    const int k = span.first + min(step * kDepth, span.end - span.first), left = span.end - k;
    Units<Shape, Shape::kHeight> a(params.a, {tile.row, k, tile.inner, tile.outer},
                                   params.epilogue.m - tile.row, left);
    Units<Shape, Shape::kWidth> b(params.b, {tile.column, k, tile.inner, tile.outer},
                                  params.is_symmetric() ? 0 : params.epilogue.n - tile.column,
                                  left);
    ptx::barrier_wait(slot.empty, lap);
    a.store(slot.data);
    b.store(slot.data + Shape::kHeight * kSlabBytes);
    ptx::barrier_arrive_locally(slot.full);
  }
}

// Where each operand's lines begin in a slot.
struct Slab {
  uint32_t a, b;
};

// A consumer warp's sums.
template <typename Shape>
class Sums {
  using Format = typename Shape::Format;
  static constexpr int kDown = Shape::kDown, kAcross = Shape::kAcross;
  // The fragments down and across that share their loads. Pieces leave registers for fewer.
  static constexpr int kRows = Format::kNarrow || kAcross == 1 ? kDown : 1;
  static constexpr int kColumns = Format::kNarrow ? kAcross : 1;

 public:
  // Adds the first `steps` sixteens of a slab. `kWhole` says that there are four.
  template <bool kWhole>
  __device__ __forceinline__ void add(Slab slab, int steps) {
    if constexpr (Format::kNarrow) {
      multiply<kWhole>(reinterpret_cast<Parts&>(total_), slab, 0, 0, steps);
    } else {
#pragma unroll
      for (int first = 0; first < kDown * kAcross; first += kRows) {
        Parts parts = {};
        multiply<kWhole>(parts, slab, first / kAcross, first % kAcross, steps);
#pragma unroll
        for (int i = 0; i < 8 * kRows; ++i) {
          add_parts(total_[8 * first + i], carry_[8 * first + i], parts[i / 4], i % 4);
        }
      }
    }
  }

  __device__ __forceinline__ void finish(const Epilogue& epilogue, const Place& tile) {
    if constexpr (!Format::kNarrow) Format::settle(total_, carry_);
    for_each_fragment<8 * kAcross, kDown>(total_, [&](float (&values)[8 * kAcross], int i) {
      epilogue.finish<Format>(
          values, {tile.row + row() + 16 * i, tile.column + column(), tile.inner, tile.outer});
    });
  }

  static __device__ __forceinline__ int row() {
    return threadIdx.x / 32 / Shape::kWarpsAcross * 16 * kDown;
  }
  static __device__ __forceinline__ int column() {
    return threadIdx.x / 32 % Shape::kWarpsAcross * 16 * kAcross;
  }

 private:
  using Parts = Block<Format>[2 * kRows * kColumns];

  // `down` and `across` are the first of the warp's fragments.
  template <bool kWhole>
  static __device__ __forceinline__ void multiply(Parts& parts, Slab slab, int down, int across,
                                                  int steps) {
    const auto load = [&](uint32_t (&to)[Format::kPlanes][4], uint32_t lines, int line, int step) {
      const int lane = threadIdx.x % 32;
      const uint32_t from = lines + line * kSlabBytes + swizzled(lane % 16, 2 * step + lane / 16);
#pragma unroll
      for (int plane = 0; plane < Format::kPlanes; ++plane) {
        ptx::load_matrices<false>(to[plane], from + plane * Shape::kPlaneBytes);
      }
    };
#pragma unroll(kWhole && (Format::kNarrow || kAcross == 1) ? 4 : 1)
    for (int step = 0; step < (kWhole ? 4 : steps); ++step) {
      uint32_t a[Format::kPlanes][4], b[kColumns][Format::kPlanes][4];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        load(b[j], slab.b, column() + 16 * (across + j), step);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        load(a, slab.a, row() + 16 * (down + i), step);
#pragma unroll
        for (int j = 0; j < 2 * kColumns; ++j) {
          uint32_t eight[Format::kPlanes][2];
#pragma unroll
          for (int plane = 0; plane < Format::kPlanes; ++plane) {
            eight[plane][0] = b[j / 2][plane][j % 2], eight[plane][1] = b[j / 2][plane][j % 2 + 2];
          }
          add_step<Format>(parts[2 * kColumns * i + j], a, eight);
        }
      }
    }
  }

  float total_[8 * kDown * kAcross] = {}, carry_[8 * kDown * kAcross] = {};
};

template <typename Shape, typename Slots>
__device__ __forceinline__ void multiply_slabs(const Params& params, Slots slot_of) {
  const int b_offset = params.is_symmetric() ? 0 : Shape::kHeight * kSlabBytes;
  int team = 0;
  uint32_t lap = 0;
#pragma unroll 1
  for (uint32_t item = blockIdx.x; item < params.schedule.count; item += gridDim.x) {
    const Place tile = params.schedule[item];
    const Span span(params, tile);
    Sums<Shape> sums;
    const bool has_work = params.epilogue.contains(
        {tile.row + sums.row(), tile.column + sums.column(), tile.inner, tile.outer});
    int left = has_work ? span.end - span.first : 0;
#pragma unroll 1
    for (int step = 0; step < params.k_steps; ++step, left -= kDepth) {
      const Slot slot = slot_of(team);
      const uint32_t lines = __cvta_generic_to_shared(slot.data);
      const Slab slab{lines, lines + b_offset};
      ptx::barrier_wait(slot.full, lap);
      if (left > kDepth - 16) {
        sums.template add<true>(slab, 4);
      } else if (left > 0) {
        sums.template add<false>(slab, (left + 15) / 16);
      }
      ptx::barrier_arrive_locally(slot.empty);
      if (++team == params.teams) team = 0, lap ^= 1;
    }
    sums.finish(params.epilogue, tile);
  }
}

template <typename Shape>
__global__ void __launch_bounds__(kMaxThreads, 1) kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char shared[];
  const auto slot_of = [&](int team) {
    const uint32_t full = __cvta_generic_to_shared(shared) + 16 * team;
    return Slot{shared + kBarrierBytes + team * Shape::kSlotBytes, full, full + 8};
  };
  if (const int warp = threadIdx.x / 32; threadIdx.x % 32 == 0 && warp < params.teams) {
    ptx::barrier_init(slot_of(warp).full, Shape::kTeam);
    ptx::barrier_init(slot_of(warp).empty, Shape::kConsumers);
  }
  __syncthreads();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (threadIdx.x < Shape::kConsumers) {
    multiply_slabs<Shape>(params, slot_of);
  } else {
    const int team = (threadIdx.x - Shape::kConsumers) / Shape::kTeam;
    load_slabs<Shape>(params, slot_of(team), team);
  }
}

template <typename Shape>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const Params planned{{settings, "a"},   {settings, "b"},       get("k"),
                       get("span"),       get("k_steps"),        Divider(get("spans")),
                       get("teams"),      get("is_square") != 0, Schedule(settings),
                       Epilogue(settings)};
  const Launcher launch(kernel<Shape>, get("blocks"),
                        Shape::kConsumers + planned.teams * Shape::kTeam,
                        kBarrierBytes + planned.teams * Shape::kSlotBytes);
  return step_in_place(launch, planned);
}

}  // namespace
}  // namespace pmpp::gemm::strided
