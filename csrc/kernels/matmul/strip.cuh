// The fp32 matmul for few columns, or for few rows as its transpose, which reads `a` only once.
//
// A block has 16 rows. Its warps take K's slabs in rounds, straight from global memory, and cut
// them into pieces in registers. Their parts meet in shared memory, and are added in K's order.
#pragma once

#include "../ptx/overlap.cuh"
#include "block.cuh"
#include "epilogue.cuh"
#include "in_place.h"
#include "terms.cuh"

namespace pmpp::matmul::strip {
namespace {

using Format = Float32Pieces;
constexpr int kDepth = kSlabBytes / 2, kSteps = kDepth / 16, kMaxThreads = 512;

struct Params {
  Strided a, b;  // with K along their columns
  int k, span;
  int chunk_slabs;  // a power of two
  bool swapped;
  Divider spans;  // the outer batch index counts these fastest
  Schedule schedule;
  Epilogue epilogue;
};

// A lane's terms of a slab, in `kCount` rows of an operand, eight apart.
template <int kCount, bool kPaired>
class Lines {
 public:
  // Rows past the edge repeat the last, since their sums are never stored.
  __device__ __forceinline__ Lines(const Strided& matrix, Place place, int rows)
      : stride_(kPaired ? sizeof(float) : matrix.column) {
    const int first = place.row + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      place.row = min(first + 8 * i, rows - 1);
      from_[i] = matrix.at(place);
    }
  }

  __device__ __forceinline__ void load(int step, int left) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      terms_[step].template load_step<kPaired>(i, from_[i] + 16 * step * stride_, stride_,
                                               left - 16 * step);
    }
  }

  __device__ __forceinline__ void get(uint32_t (&to)[kCount][3][2], int step) const {
    terms_[step].get(to);
  }

  __device__ __forceinline__ void advance(int terms) {
#pragma unroll
    for (const char*& from : from_) from += terms * stride_;
  }

 private:
  const int64_t stride_;
  const char* from_[kCount];
  Terms<Format, kCount> terms_[kSteps];  // each holds one step of all the rows
};

// Adds `slabs` from `first` on to one of a lane's sums. Its state is the total, the carry and the
// sum of earlier chunks.
__device__ __forceinline__ void add_round(float (&state)[3][32], const float* parts, int pitch,
                                          int first, int slabs, int chunk_slabs) {
  const int lane = threadIdx.x % 32;
  float total = 0.f, carry = 0.f, earlier = 0.f;
  if (first > 0) total = state[0][lane], carry = state[1][lane], earlier = state[2][lane];
#pragma unroll 4
  for (int slab = first; slab < first + slabs; ++slab, parts += pitch) {
#pragma unroll
    for (int order = 2; order >= 0; --order) {
      Format::add_part(total, carry, parts[32 * order + lane], order);
    }
    if (((slab + 1) & (chunk_slabs - 1)) == 0) {
      earlier = __fadd_rn(earlier, Format::settled(total, carry));
      total = carry = 0.f;
    }
  }
  state[0][lane] = total, state[1][lane] = carry, state[2][lane] = earlier;
}

template <int kWidth, bool kPairedA, bool kPairedB>
__global__ void __launch_bounds__(kMaxThreads, 1) kernel(const __grid_constant__ Params params) {
  constexpr int kEights = kWidth / 8, kSums = 4 * kEights;
  extern __shared__ float shared[];
  __shared__ float states[kSums][3][32];
  const auto parts = reinterpret_cast<float (*)[kSums][3][32]>(shared);  // for each warp
  const Epilogue& epilogue = params.epilogue;
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32;
  const Place tile = params.schedule[blockIdx.x];
  uint32_t outer = tile.outer;
  const int k = params.spans.take(outer) * params.span, lead = warp * kDepth + lane % 4 * 2;
  const int terms = min(params.k - k, params.span), slabs = (terms + kDepth - 1) / kDepth;
  Lines<2, kPairedA> a(params.a, {tile.row, k + lead, tile.inner, int(outer)}, epilogue.m);
  Lines<kEights, kPairedB> b(params.b, {tile.column, k + lead, tile.inner, int(outer)}, epilogue.n);
  int left = terms - lead;
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();

#pragma unroll
  for (int step = 0; step < kSteps; ++step) a.load(step, left), b.load(step, left);
#pragma unroll 1
  for (int first = 0; first < slabs; first += warps) {
    a.advance(warps * kDepth), b.advance(warps * kDepth), left -= warps * kDepth;
    Block<Format> blocks[kEights] = {};
#pragma unroll
    for (int step = 0; step < kSteps && (first + warp) * kDepth + 16 * step < terms; ++step) {
      uint32_t rows[2][3][2], x[3][4], y[kEights][3][2];
      a.get(rows, step), b.get(y, step);
      a.load(step, left), b.load(step, left);  // The next round's, into the registers just freed.
      stack(x, rows[0], rows[1]);
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        params.swapped ? add_step<Format, true>(blocks[i], x, y[i])
                       : add_step<Format>(blocks[i], x, y[i]);
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 3 * kSums; ++i) {
      parts[warp][i / 3][i % 3][lane] = blocks[i / 12][i % 3][i / 3 % 4];
    }
    __syncthreads();
#pragma unroll 1
    for (int i = warp; i < kSums; i += warps) {
      add_round(states[i], parts[0][i][0], 3 * 32 * kSums, first, min(slabs - first, warps),
                params.chunk_slabs);
    }
  }

#pragma unroll 1
  for (int i = warp; i < kSums; i += warps) {
    const auto& state = states[i];
    float value[] = {__fadd_rn(state[2][lane], Format::settled(state[0][lane], state[1][lane]))};
    const Place place{tile.row + lane / 4 + i / 2 % 2 * 8,
                      tile.column + i / 4 * 8 + lane % 4 * 2 + i % 2, tile.inner, tile.outer};
    if (epilogue.contains(place)) epilogue.finish_run<Format>(value, place);
  }
}

template <int kWidth>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const Params planned{{settings, "a"},       {settings, "b"},       get("k"),
                       get("span"),           get("chunk") / kDepth, get("swapped") != 0,
                       Divider(get("spans")), Schedule(settings),    Epilogue(settings)};
  void (*const kernels[2][2])(Params) = {
      {kernel<kWidth, false, false>, kernel<kWidth, false, true>},
      {kernel<kWidth, true, false>, kernel<kWidth, true, true>}};
  const Launcher launch(kernels[planned.a.paired][planned.b.paired], planned.schedule.count,
                        32 * get("warps"), get("warps") * 16 * kWidth * 3 * sizeof(float));
  return step_in_place(launch, planned);
}

}  // namespace
}  // namespace pmpp::matmul::strip
