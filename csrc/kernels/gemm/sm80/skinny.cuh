// The 16-bit matmul for few columns, or for few rows as its transpose. It reads operands in place.
//
// A block has 16 rows. Its warps take K's slabs in rounds, straight from global memory. A sum has
// one accumulator, so the slabs meet in shared memory, and the first warp multiplies them.
#pragma once

#include "../../ptx/pdl.cuh"
#include "../common/direct_epilogue.cuh"
#include "../common/global_fragments.cuh"
#include "../common/in_place.h"
#include "../common/tile_scheduler.cuh"
#include "../common/warp_mma.cuh"

namespace pmpp::gemm::skinny {
namespace {

constexpr int kSteps = kBlockK / 16, kMaxThreads = 512;

struct Params {
  TensorRef a, b;  // with K along their columns
  int k, slice;
  Divider slices;  // the outer batch index counts these fastest
  TileScheduler scheduler;
  DirectEpilogue epilogue;
};

// A lane's terms of a slab, in `kCount` rows of an operand, eight apart.
template <typename Format, int kCount, bool kPaired>
class Lines {
 public:
  // Rows past the edge repeat the last, since their sums are never stored.
  __device__ __forceinline__ Lines(const TensorRef& matrix, Coord coord, int rows)
      : stride_(kPaired ? 2 : matrix.column) {
    const int first = coord.row + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      coord.row = min(first + 8 * i, rows - 1);
      from_[i] = matrix.at(coord);
    }
  }

  __device__ __forceinline__ void load(int step, int left) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      terms_[step].template load_step<kPaired>(i, from_[i] + 16 * step * stride_, stride_,
                                               left - 16 * step);
    }
  }

  __device__ __forceinline__ void get(uint32_t (&to)[kCount][Format::kComponents][2],
                                      int step) const {
    terms_[step].get(to);
  }

  __device__ __forceinline__ void advance(int terms) {
#pragma unroll
    for (const char*& from : from_) from += terms * stride_;
  }

 private:
  const int64_t stride_;
  const char* from_[kCount];
  GlobalFragments<Format, kCount> terms_[kSteps];  // each holds one step of all the rows
};

// A step's operands, as one lane gives them to the tensor cores.
template <typename Format, int kEights>
struct Operands {
  uint32_t a[Format::kComponents][4], b[kEights][Format::kComponents][2];
};

// A block's sums over at most one chunk, which its first warp holds.
template <typename Format, int kEights>
class Accumulators {
  using Step = Operands<Format, kEights>;
  static constexpr int kPairs = sizeof(Step) / sizeof(uint2);

 public:
  using Shared = uint2[kSteps][kPairs][32];

  __device__ __forceinline__ void take(Shared* k_blocks, int index, const Step& step) {
    uint2 pairs[kPairs];
    memcpy(pairs, &step, sizeof step);
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      k_blocks[threadIdx.x / 32][index][i][threadIdx.x % 32] = pairs[i];
  }

  __device__ __forceinline__ void add(Shared* k_blocks, int terms) {
    __syncthreads();
    if (threadIdx.x >= 32) return;
#pragma unroll 4
    for (int index = 0; index < (terms + 15) / 16; ++index) {
      uint2 pairs[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        pairs[i] = k_blocks[index / kSteps][index % kSteps][i][threadIdx.x];
      const auto step = bit_cast<Step>(pairs);
#pragma unroll
      for (int i = 0; i < kEights; ++i) mma_step<Format>(blocks_[i], step.a, step.b[i]);
    }
  }

  __device__ __forceinline__ void write(const DirectEpilogue& epilogue, const Coord& tile) {
    if (threadIdx.x >= 32) return;
    epilogue.finish<Format>(reinterpret_cast<float (&)[4 * kEights]>(blocks_), tile);
  }

 private:
  MmaAccumulators<Format> blocks_[kEights] = {};
};

template <typename Format, int kWidth, bool kPairedA, bool kPairedB>
__global__ void __launch_bounds__(kMaxThreads, 1) kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) char shared[];
  const auto k_blocks =
      reinterpret_cast<typename Accumulators<Format, kWidth / 8>::Shared*>(shared);  // by warp
  ptx::pdl_launch_dependents();
  const DirectEpilogue& epilogue = params.epilogue;
  const int round = blockDim.x / 32 * kBlockK, own = threadIdx.x / 32 * kBlockK;
  // `threadIdx.y` is 0. It keeps this off the uniform datapath, whose results take twice as long.
  const Coord tile = params.scheduler[blockIdx.x + threadIdx.y];
  uint32_t outer = tile.outer;
  const int k = params.slices.take(outer) * params.slice, lead = own + threadIdx.x % 4 * 2;
  const int terms = min(params.k - k, params.slice);
  Lines<Format, 2, kPairedA> a(params.a, {tile.row, k + lead, tile.inner, int(outer)}, epilogue.m);
  Lines<Format, kWidth / 8, kPairedB> b(params.b, {tile.column, k + lead, tile.inner, int(outer)},
                                        epilogue.n);
  int left = terms - lead;
  ptx::pdl_wait();

  Accumulators<Format, kWidth / 8> acc;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) a.load(step, left), b.load(step, left);
#pragma unroll 1
  for (int done = 0; done < terms; done += round) {
    a.advance(round), b.advance(round), left -= round;
    if (done) __syncthreads();
#pragma unroll
    for (int step = 0; step < kSteps && done + own + 16 * step < terms; ++step) {
      Operands<Format, kWidth / 8> operands;
      uint32_t rows[2][Format::kComponents][2];
      a.get(rows, step), b.get(operands.b, step);
      // The next round's, into the registers just freed.
      if (done + round < terms) a.load(step, left), b.load(step, left);
      make_a_fragment(operands.a, rows[0], rows[1]);
      acc.take(k_blocks, step, operands);
    }
    acc.add(k_blocks, min(terms - done, round));
  }
  acc.write(epilogue, tile);
}

template <typename Format, int kWidth>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const Params planned{{settings, "a"},
                       {settings, "b"},
                       get("k"),
                       get("span"),
                       Divider(get("spans")),
                       TileScheduler(settings),
                       DirectEpilogue(settings)};
  void (*const kernels[2][2])(Params) = {
      {kernel<Format, kWidth, false, false>, kernel<Format, kWidth, false, true>},
      {kernel<Format, kWidth, true, false>, kernel<Format, kWidth, true, true>}};
  const Launcher launch(kernels[planned.a.paired][planned.b.paired], planned.scheduler.count,
                        32 * get("warps"),
                        get("warps") * sizeof(typename Accumulators<Format, kWidth / 8>::Shared));
  return step_in_place(launch, planned);
}

}  // namespace
}  // namespace pmpp::gemm::skinny
