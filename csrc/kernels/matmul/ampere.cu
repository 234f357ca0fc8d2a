// The matmul for every card from sm_80 on: cp.async fills a ring of stages and mma.sync drains it.
// Like the Hopper kernel it sums K in order, 16 at a time, and gives the same bits.
#include "../driver.h"
#include "../ptx/mma.cuh"
#include "../ptx/overlap.cuh"
#include "epilogue.cuh"

namespace pmpp::matmul::ampere {
namespace {

constexpr int kDepth = kSlabBytes / 2;

// Rows are a's rows or b's columns. Strides are in bytes and multiples of 16.
struct Operand {
  const char* data = nullptr;
  int rows;
  bool transposed;  // rows, not K, are contiguous
  int64_t pitch, inner, plane, outer;

  Operand(const Settings& settings, const std::string& name) {
    const auto fields = settings.integers(name);
    rows = fields.at(0), transposed = fields.at(1), pitch = fields.at(2);
    inner = fields.at(3), plane = fields.at(4), outer = fields.at(5);
  }
};

struct Params {
  Operand a, b;
  int k, k_steps, split_depth;
  Schedule schedule;
  Epilogue epilogue;
};

// A square tile. Each warp takes 32 rows by half the columns.
template <typename Format_, int kSide_, int kStages_>
struct Shape {
  using Format = Format_;
  static constexpr int kSide = kSide_, kStages = kStages_;
  static constexpr int kThreads = 2 * kSide, kWarpWidth = kSide / 2;
  static constexpr int kSlab = kSide * kSlabBytes, kStageBytes = 2 * Format::kPlanes * kSlab;
  using Sums = float[kWarpWidth];  // two fragments, one above the other
};

// A slab is lines of 128 bytes: one for each row or, transposed, 64 for each panel of 64 rows.
// Permuting a line's 16-byte units keeps ldmatrix free of bank conflicts.
__device__ __forceinline__ uint32_t swizzled(uint32_t line, uint32_t unit) {
  return line * kSlabBytes + (unit ^ line % 8) * 16;
}

template <typename Shape>
__device__ __forceinline__ void fetch_slab(uint32_t slab, const Operand& operand,
                                           const char* matrix, int row, int k, int k_end) {
  const int unit = threadIdx.x % 8;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int line = threadIdx.x / 8 + i * Shape::kThreads / 8;
    const int slow = operand.transposed ? k + line % 64 : row + line;
    const int fast = (operand.transposed ? row + line / 64 * 64 : k) + 8 * unit;
    const int slow_end = operand.transposed ? k_end : operand.rows;
    const int fast_end = operand.transposed ? operand.rows : k_end;
    const int bytes = slow < slow_end ? 2 * min(max(fast_end - fast, 0), 8) : 0;
    const char* from = bytes ? matrix + slow * operand.pitch + 2 * int64_t{fast} : matrix;
    ptx::copy_async(slab + swizzled(line, unit), from, bytes);
  }
}

// 16 rows from `row` on, by the `step`-th 16 of K, in the order of mma.sync's operand a.
__device__ __forceinline__ void load_fragment(uint32_t (&to)[4], uint32_t slab, bool transposed,
                                              uint32_t row, int step) {
  const uint32_t lane = threadIdx.x % 32;
  if (transposed) {
    const uint32_t line = row / 64 * 64 + 16 * step + lane / 16 * 8 + lane % 8;
    ptx::load_matrices<true>(to, slab + swizzled(line, row % 64 / 8 + lane / 8 % 2));
  } else {
    ptx::load_matrices<false>(to, slab + swizzled(row + lane % 16, 2 * step + lane / 16));
  }
}

template <typename Shape>
__device__ __forceinline__ void multiply_slab(typename Shape::Sums& sums, const Params& params,
                                              uint32_t a_slab, uint32_t b_slab, int row,
                                              int column) {
  using Element = typename Shape::Format::Element;
  constexpr bool kTransposes = Shape::Format::kPlanes == 1;
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    uint32_t a[2][4], b[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      load_fragment(a[i], a_slab, kTransposes && params.a.transposed, row + 16 * i, step);
    }
#pragma unroll
    for (int j = 0; j < Shape::kWarpWidth / 16; ++j) {
      load_fragment(b, b_slab, kTransposes && params.b.transposed, column + 16 * j, step);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float* const block = sums + i * Shape::kWarpWidth / 2 + 8 * j;
        ptx::mma<Element>(block, a[i], b[0], b[2]);
        ptx::mma<Element>(block + 4, a[i], b[1], b[3]);
      }
    }
  }
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads) kernel(const __grid_constant__ Params params) {
  using Format = typename Shape::Format;
  extern __shared__ __align__(128) char shared[];
  const uint32_t ring = __cvta_generic_to_shared(shared);
  const Place tile = params.schedule[blockIdx.x];
  const int warp = threadIdx.x / 32, row = warp / 2 * 32, column = warp % 2 * Shape::kWarpWidth;

  const auto slab = [&](uint32_t step, int operand, int plane) {
    return ring + step % Shape::kStages * Shape::kStageBytes + (2 * plane + operand) * Shape::kSlab;
  };
  const auto fetch = [&](int step) {
    const int k = tile.outer * params.split_depth + step * kDepth;
#pragma unroll
    for (int i = 0; i < 2 * Format::kPlanes && step < params.k_steps; ++i) {
      const Operand& from = i % 2 ? params.b : params.a;
      const char* matrix =
          from.data + tile.inner * from.inner + tile.outer * from.outer + i / 2 * from.plane;
      fetch_slab<Shape>(slab(step, i % 2, i / 2), from, matrix, i % 2 ? tile.column : tile.row, k,
                        params.k);
    }
    ptx::copy_commit();
  };

  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
#pragma unroll 1
  for (int step = 0; step < Shape::kStages - 1; ++step) fetch(step);

  typename Shape::Sums sums = {}, part = {};
#pragma unroll 1
  for (int step = 0; step < params.k_steps; ++step) {
    ptx::copy_wait<Shape::kStages - 2>();
    __syncthreads();  // This stage has landed for all, and all have left the one before it.
    fetch(step + Shape::kStages - 1);
    if constexpr (Format::kPlanes == 1) {
      multiply_slab<Shape>(sums, params, slab(step, 0, 0), slab(step, 1, 0), row, column);
    } else {
      Format::add_slab(sums, part, [&](int order) {
#pragma unroll 1
        for (int i = 0; i <= order; ++i) {
          multiply_slab<Shape>(part, params, slab(step, 0, i), slab(step, 1, order - i), row,
                               column);
        }
      });
    }
  }

  constexpr int kCount = Shape::kWarpWidth / 2;
  for_each_fragment<kCount, 2>(sums, [&](float(&values)[kCount], int i) {
    const Place corner{tile.row + row + 16 * i, tile.column + column, tile.inner, tile.outer};
    params.epilogue.finish<Format>(values, corner);
  });
}

// The buffers are a, b, out, bias and residual.
template <typename Shape>
Step prepare(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  const Params planned{{settings, "a"},    {settings, "b"},    get("k"),          get("k_steps"),
                       get("split_depth"), Schedule(settings), Epilogue(settings)};
  const Launcher launch(kernel<Shape>, planned.schedule.count, Shape::kThreads,
                        Shape::kStages * Shape::kStageBytes);
  return [=](const Call& call) {
    Params params = planned;
    params.a.data = static_cast<const char*>(call.buffers[0]);
    params.b.data = static_cast<const char*>(call.buffers[1]);
    params.epilogue.bind(call.buffers + 2);
    launch(&params, call.stream);
  };
}

// No shape takes more than 96 KiB, which every card from sm_80 on allows a block.
const Registration kKernels[] = {
    {"matmul_ampere_float16_64", prepare<Shape<Float16, 64, 4>>},
    {"matmul_ampere_float16_128", prepare<Shape<Float16, 128, 3>>},
    {"matmul_ampere_bfloat16_64", prepare<Shape<BFloat16, 64, 4>>},
    {"matmul_ampere_bfloat16_128", prepare<Shape<BFloat16, 128, 3>>},
    {"matmul_ampere_split_64", prepare<Shape<SplitFloat32, 64, 2>>},
};

}  // namespace
}  // namespace pmpp::matmul::ampere
