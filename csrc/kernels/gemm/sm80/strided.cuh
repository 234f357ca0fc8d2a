// strided: the matmul for products too small or thin to repay a packing pass. It reads each operand
// once, at any strides, and applies the bf16x3 split to fp32 on the way.
//
// The first warps are consumers, which multiply with mma.sync. The others form teams of loaders,
// which take the k_blocks in turn. A team loads one into registers, and then writes it, swizzled,
// to its own stage of shared memory. CTAs are persistent, so the next tile's loads follow without a
// gap.
#pragma once

#include "../../element.cuh"
#include "../../ptx/barrier.cuh"
#include "../../ptx/pdl.cuh"
#include "../../shift.cuh"
#include "../common/direct_epilogue.cuh"
#include "../common/in_place.h"
#include "../common/tile_scheduler.cuh"
#include "../common/warp_mma.cuh"

namespace pmpp::gemm::strided {
namespace {

constexpr int kMaxThreads = 512, kBarrierBytes = 256;

struct Params {
  TensorRef a, b;  // with K along their columns
  SplitK split_k;
  int k_steps;  // k_blocks for each tile; those past the end of K stay empty
  int teams;
  bool is_square;  // the result is one square tile, and b has the strides of a
  TileScheduler scheduler;
  DirectEpilogue epilogue;

  // As in `x.T @ x`. Only a is then loaded.
  __device__ __forceinline__ bool is_symmetric() const { return is_square && a.data == b.data; }
};

// A CTA's tile, a consumer warp's share of it, and the warps in a team of loaders.
template <typename Format_, int kTileM_, int kTileN_, int kWarpM, int kWarpN, int kWarps>
struct Shape {
  using Format = Format_;
  static constexpr int kTileM = kTileM_, kTileN = kTileN_, kTeam = 32 * kWarps;
  // In fragments of 16×16.
  static constexpr int kFragmentsM = kWarpM / 16, kFragmentsN = kWarpN / 16;
  static constexpr int kWarpsN = kTileN / kWarpN;
  static constexpr int kConsumers = 32 * kTileM / kWarpM * kWarpsN;
  // Each component in a stage has a line of 128 bytes for each row of a, then for each column of b.
  static constexpr int kComponentBytes = (kTileM + kTileN) * kBlockKBytes;
  static constexpr int kStageBytes = Format::kComponents * kComponentBytes;
};

// A team's shared memory, and the mbarriers that say when it has been filled and emptied.
struct Stage {
  char* data;
  uint32_t full, empty;
};

// One thread's share of an operand's k_block, in units of eight elements of one row.
template <typename Shape, int kRows>
class Units {
  using Format = typename Shape::Format;
  using Source = Unsigned<Format::kIs16Bit ? 2 : 4>;
  static constexpr int kCount = 8 * kRows / Shape::kTeam;
  // A unit's kind is its distance in bytes past a 16-byte boundary, or one of these.
  static constexpr int kOneByOne = kVectorBytes, kUnused = -1;

 public:
  // Issues the loads of the k_block at `origin`, where `rows` rows and `left` elements of K remain.
  __device__ __forceinline__ Units(const TensorRef& matrix, Coord origin, int rows, int left) {
    // Neighbouring lanes read neighbouring addresses.
    const int thread = (threadIdx.x - Shape::kConsumers) % Shape::kTeam;
    is_mn_major_ = matrix.row != 0 && matrix.row < matrix.column;
    row_ = is_mn_major_ ? thread % kRows : thread / 8,
    unit_ = is_mn_major_ ? thread / kRows : thread % 8;
    const int k = origin.column;
    origin.row += row_, origin.column += 8 * unit_;
    const char* from = matrix.at(origin);
    const int64_t next = is_mn_major_ ? 8 * kUnitsApart * matrix.column : kRowsApart * matrix.row;
#pragma unroll
    for (int i = 0; i < kCount; ++i, from += next) {
      // Rows past the edge are not written, since their results are never stored.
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
      uint32_t components[Format::kComponents][4];
      if constexpr (!Format::kIs16Bit) {
        Format::split(words, components);
      } else if (kinds_[i] == kOneByOne) {
#pragma unroll
        for (int j = 0; j < 4; ++j) components[0][j] = words[2 * j + 1] << 16 | words[2 * j];
      } else {
        if (kinds_[i]) drop_bytes<4>(words, kinds_[i]);
#pragma unroll
        for (int j = 0; j < 4; ++j) components[0][j] = words[j];
      }
#pragma unroll
      for (int component = 0; component < Format::kComponents; ++component) {
        *reinterpret_cast<uint4*>(lines + component * Shape::kComponentBytes +
                                  swizzled(row(i), unit(i))) =
            bit_cast<uint4>(components[component]);
      }
    }
  }

 private:
  static constexpr int kRowsApart = Shape::kTeam / 8, kUnitsApart = Shape::kTeam / kRows;

  __device__ __forceinline__ int row(int i) const {
    return row_ + (is_mn_major_ ? 0 : i * kRowsApart);
  }
  __device__ __forceinline__ int unit(int i) const {
    return unit_ + (is_mn_major_ ? i * kUnitsApart : 0);
  }

  // Issues the loads without waiting for them, and returns the unit's kind.
  static __device__ __forceinline__ int load(uint32_t (&words)[8], const char* from, int64_t stride,
                                             bool starts_row, int left) {
    const int shift = reinterpret_cast<uintptr_t>(from) % kVectorBytes;
    // Away from a row's ends, both aligned vectors around a shifted unit lie inside the row.
    const bool inside = shift == 0 ? left >= 8 : Format::kIs16Bit && !starts_row && left >= 16;
    if (stride == sizeof(Source) && inside) {
      const uint4* const vectors = reinterpret_cast<const uint4*>(from - shift);
      const uint4 low = vectors[0], high = shift || !Format::kIs16Bit ? vectors[1] : uint4{};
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

  bool is_mn_major_;
  int row_, unit_;
  int kinds_[kCount];
  uint32_t words_[kCount][8];
};

template <typename Shape>
__device__ __forceinline__ void run_loader(const Params& params, const Stage& stage, int team) {
  uint32_t work = blockIdx.x, phase = 1;
#pragma unroll 1
  for (int step = team;; step += params.teams, phase ^= 1) {
#pragma unroll 1
    for (; step >= params.k_steps && work < params.scheduler.count; step -= params.k_steps) {
      work += gridDim.x;
    }
    if (work >= params.scheduler.count) return;
    Coord tile = params.scheduler[work];
    const auto [first, length, outer] = params.split_k[tile.outer];
    const int done = min(step * kBlockK, length), k = first + done, left = length - done;
    tile.outer = outer;
    Units<Shape, Shape::kTileM> a(params.a, {tile.row, k, tile.inner, tile.outer},
                                  params.epilogue.m - tile.row, left);
    Units<Shape, Shape::kTileN> b(params.b, {tile.column, k, tile.inner, tile.outer},
                                  params.is_symmetric() ? 0 : params.epilogue.n - tile.column,
                                  left);
    ptx::mbarrier_wait(stage.empty, phase);
    a.store(stage.data);
    b.store(stage.data + Shape::kTileM * kBlockKBytes);
    ptx::mbarrier_arrive(stage.full);
  }
}

// Where each operand's lines begin in a stage.
struct Operands {
  uint32_t a, b;
};

// A consumer warp's accumulators, and the MMAs that add to them.
template <typename Shape>
class WarpTile {
  using Format = typename Shape::Format;
  static constexpr int kFragmentsM = Shape::kFragmentsM, kFragmentsN = Shape::kFragmentsN;
  // The fragments along M and N that share their ldmatrix loads. bf16x3 leaves registers for fewer.
  static constexpr int kRows = Format::kIs16Bit || kFragmentsN == 1 ? kFragmentsM : 1;
  static constexpr int kColumns = Format::kIs16Bit ? kFragmentsN : 1;

 public:
  // Adds the first `steps` MMA steps of a k_block. `kWhole` says that there are all four.
  template <bool kWhole>
  __device__ __forceinline__ void add(Operands operands, int steps) {
    if constexpr (Format::kIs16Bit) {
      multiply<kWhole>(reinterpret_cast<Products&>(total_), operands, 0, 0, steps);
    } else {
#pragma unroll
      for (int first = 0; first < kFragmentsM * kFragmentsN; first += kRows) {
        Products products = {};
        multiply<kWhole>(products, operands, first / kFragmentsN, first % kFragmentsN, steps);
#pragma unroll
        for (int i = 0; i < 8 * kRows; ++i) {
          add_products(total_[8 * first + i], carry_[8 * first + i], products[i / 4], i % 4);
        }
      }
    }
  }

  __device__ __forceinline__ void finish(const DirectEpilogue& epilogue, const Coord& tile) {
    if constexpr (!Format::kIs16Bit) Format::finish_sum(total_, carry_);
    for_each_fragment<8 * kFragmentsN, kFragmentsM>(
        total_, [&](float (&values)[8 * kFragmentsN], int i) {
          epilogue.finish<Format>(
              values, {tile.row + row() + 16 * i, tile.column + column(), tile.inner, tile.outer});
        });
  }

  static __device__ __forceinline__ int row() {
    return threadIdx.x / 32 / Shape::kWarpsN * 16 * kFragmentsM;
  }
  static __device__ __forceinline__ int column() {
    return threadIdx.x / 32 % Shape::kWarpsN * 16 * kFragmentsN;
  }

 private:
  using Products = MmaAccumulators<Format>[2 * kRows * kColumns];

  // `first_m` and `first_n` count the warp's fragments.
  template <bool kWhole>
  static __device__ __forceinline__ void multiply(Products& products, Operands operands,
                                                  int first_m, int first_n, int steps) {
    const auto load = [&](uint32_t (&to)[Format::kComponents][4], uint32_t lines, int line,
                          int step) {
      const int lane = threadIdx.x % 32;
      const uint32_t from = lines + line * kBlockKBytes + swizzled(lane % 16, 2 * step + lane / 16);
#pragma unroll
      for (int component = 0; component < Format::kComponents; ++component) {
        ptx::ldmatrix<false>(to[component], from + component * Shape::kComponentBytes);
      }
    };
#pragma unroll(kWhole && (Format::kIs16Bit || kFragmentsN == 1) ? 4 : 1)
    for (int step = 0; step < (kWhole ? 4 : steps); ++step) {
      uint32_t a[Format::kComponents][4], b[kColumns][Format::kComponents][4];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        load(b[j], operands.b, column() + 16 * (first_n + j), step);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        load(a, operands.a, row() + 16 * (first_m + i), step);
#pragma unroll
        for (int j = 0; j < 2 * kColumns; ++j) {
          uint32_t b_fragment[Format::kComponents][2];
#pragma unroll
          for (int component = 0; component < Format::kComponents; ++component) {
            b_fragment[component][0] = b[j / 2][component][j % 2],
            b_fragment[component][1] = b[j / 2][component][j % 2 + 2];
          }
          mma_step<Format>(products[2 * kColumns * i + j], a, b_fragment);
        }
      }
    }
  }

  float total_[8 * kFragmentsM * kFragmentsN] = {}, carry_[8 * kFragmentsM * kFragmentsN] = {};
};

template <typename Shape, typename Stages>
__device__ __forceinline__ void run_consumer(const Params& params, Stages stage_of) {
  const int b_offset = params.is_symmetric() ? 0 : Shape::kTileM * kBlockKBytes;
  int team = 0;
  uint32_t phase = 0;
#pragma unroll 1
  for (uint32_t work = blockIdx.x; work < params.scheduler.count; work += gridDim.x) {
    const Coord tile = params.scheduler[work];
    WarpTile<Shape> acc;
    const bool has_work = params.epilogue.contains(
        {tile.row + acc.row(), tile.column + acc.column(), tile.inner, tile.outer});
    int left = has_work ? params.split_k[tile.outer].length : 0;
#pragma unroll 1
    for (int step = 0; step < params.k_steps; ++step, left -= kBlockK) {
      const Stage stage = stage_of(team);
      const uint32_t lines = __cvta_generic_to_shared(stage.data);
      const Operands operands{lines, lines + b_offset};
      ptx::mbarrier_wait(stage.full, phase);
      if (left > kBlockK - 16) {
        acc.template add<true>(operands, 4);
      } else if (left > 0) {
        acc.template add<false>(operands, (left + 15) / 16);
      }
      ptx::mbarrier_arrive(stage.empty);
      if (++team == params.teams) team = 0, phase ^= 1;
    }
    acc.finish(params.epilogue, tile);
  }
}

template <typename Shape>
__global__ void __launch_bounds__(kMaxThreads, 1) kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char shared[];
  const auto stage_of = [&](int team) {
    const uint32_t full = __cvta_generic_to_shared(shared) + 16 * team;
    return Stage{shared + kBarrierBytes + team * Shape::kStageBytes, full, full + 8};
  };
  if (const int warp = threadIdx.x / 32; threadIdx.x % 32 == 0 && warp < params.teams) {
    ptx::mbarrier_init(stage_of(warp).full, Shape::kTeam);
    ptx::mbarrier_init(stage_of(warp).empty, Shape::kConsumers);
  }
  __syncthreads();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (threadIdx.x < Shape::kConsumers) {
    run_consumer<Shape>(params, stage_of);
  } else {
    const int team = (threadIdx.x - Shape::kConsumers) / Shape::kTeam;
    run_loader<Shape>(params, stage_of(team), team);
  }
}

template <typename Shape>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const Params planned{
      {settings, "a"}, {settings, "b"},       SplitK(settings),        get("k_steps"),
      get("teams"),    get("is_square") != 0, TileScheduler(settings), DirectEpilogue(settings)};
  const Launcher launch(kernel<Shape>, get("blocks"),
                        Shape::kConsumers + planned.teams * Shape::kTeam,
                        kBarrierBytes + planned.teams * Shape::kStageBytes);
  return step_in_place(launch, planned);
}

}  // namespace
}  // namespace pmpp::gemm::strided
