// The main loop for every card from sm_80 on: cp.async fills a ring of stages and mma.sync drains
// it. Like the Hopper kernels it sums K in order, 16 at a time, and gives the same bits.
//
// K is counted in 16-bit units, so a TF32 term is two.
#pragma once

#include "../../ptx/mma.cuh"
#include "../common/epilogue.cuh"

namespace pmpp::gemm::sm80_multistage {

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

// A square tile. Each warp takes 32 rows by half the columns.
template <typename Format_, int kSide_, int kStages_>
struct Shape {
  using Format = Format_;
  static constexpr int kSide = kSide_, kStages = kStages_;
  static constexpr int kThreads = 2 * kSide, kWarpWidth = kSide / 2;
  static constexpr int kSlab = kSide * kSlabBytes, kStageBytes = 2 * Format::kPlanes * kSlab;
  static_assert(kStages * kStageBytes <= 99 * 1024, "the most that sm_86 and sm_89 allow a block");
  using Sums = float[kWarpWidth];  // two fragments, one above the other

  static __device__ __forceinline__ uint32_t warp_row() { return threadIdx.x / 64 * 32; }
  static __device__ __forceinline__ uint32_t warp_column() {
    return threadIdx.x / 32 % 2 * kWarpWidth;
  }

  // Ends the sums of the block's `tile` with `epilogue`.
  static __device__ __forceinline__ void finish(const Sums& sums, const Epilogue& epilogue,
                                                const Place& tile) {
    constexpr int kCount = kWarpWidth / 2;
    for_each_fragment<kCount, 2>(sums, [&](float (&values)[kCount], int i) {
      Place corner = tile;
      corner.row += warp_row() + 16 * i, corner.column += warp_column();
      epilogue.finish<Format>(values, corner);
    });
  }
};

// A slab is lines of 128 bytes: one for each row or, transposed, 64 for each panel of 64 rows.
// One operand of one block's tile. An uncut one is fp32, and becomes pieces in shared memory.
template <typename Shape, bool kTransposed, bool kUncut = false>
class Source {
 public:
  __device__ __forceinline__ Source(const Operand& operand, const Place& tile, int row, int k)
      : operand_(operand), row_(row + (kTransposed ? 8 * unit() : line())) {
    next_ = operand.data + tile.inner * operand.inner + tile.outer * operand.outer +
            offset(row_, k + (kTransposed ? line() : 8 * unit()));
  }

  // Starts copying the next slab of every plane, of which `left` elements lie inside K.
  __device__ __forceinline__ void fetch(uint32_t slabs, int left) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lines = i * Shape::kThreads / 8;
      const int row = kTransposed ? lines / 64 * 64 : lines, k = kTransposed ? lines % 64 : 0;
      const int rows_left = operand_.rows - row_ - row;
      const int along = kTransposed ? rows_left : left - 8 * unit();
      const bool inside = (kTransposed ? left - line() - k : rows_left) > 0 && along > 0;
#pragma unroll
      for (int plane = 0; plane < (kUncut ? 2 : Shape::Format::kPlanes); ++plane) {
        const int bytes = inside ? min(kBytes * min(along, 8) - (kUncut ? 16 * plane : 0), 16) : 0;
        const char* const from = next_ + offset(row, k) + plane * (kUncut ? 16 : operand_.plane);
        ptx::copy_async(slabs + own(i, plane), bytes > 0 ? from : operand_.data, max(bytes, 0));
      }
    }
    next_ += offset(0, kDepth);
  }

  // The halves of each of this thread's units have landed in two planes. Makes three of them.
  static __device__ __forceinline__ void cut(char* slabs) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto at = [&](int plane) { return reinterpret_cast<uint4*>(slabs + own(i, plane)); };
      const uint4 low = *at(0), high = *at(1);
      const uint32_t bits[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      uint32_t planes[3][4];
      Shape::Format::split(bits, planes);
#pragma unroll
      for (int j = 0; j < 3; ++j) {
        *at(j) = {planes[j][0], planes[j][1], planes[j][2], planes[j][3]};
      }
    }
  }

  // 16 rows from `row` on, by the `step`-th 16 of K, in the order of mma.sync's operand a.
  static __device__ __forceinline__ void load(uint32_t (&to)[4], uint32_t slab, uint32_t row,
                                              int step) {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t at = kTransposed ? swizzled(row / 64 * 64 + 16 * step + lane / 16 * 8 + lane % 8,
                                               row % 64 / 8 + lane / 8 % 2)
                                    : swizzled(row + lane % 16, 2 * step + lane / 16);
    ptx::load_matrices<kTransposed>(to, slab + at);
  }

 private:
  static constexpr int kBytes = kUncut ? 4 : 2;

  static __device__ __forceinline__ uint32_t own(int i, int plane) {
    return plane * Shape::kSlab + i * Shape::kThreads / 8 * kSlabBytes + swizzled(line(), unit());
  }
  static __device__ __forceinline__ int line() { return threadIdx.x / 8; }
  static __device__ __forceinline__ int unit() { return threadIdx.x % 8; }
  __device__ __forceinline__ int64_t offset(int64_t row, int64_t k) const {
    return kTransposed ? k * operand_.pitch + kBytes * row : row * operand_.pitch + kBytes * k;
  }

  const Operand& operand_;
  const int row_;
  const char* next_;
};

// Adds the `step`-th 16 terms of a slab.
template <typename Shape, typename A, typename B>
__device__ __forceinline__ void multiply_step(typename Shape::Sums& sums, uint32_t a_slab,
                                              uint32_t b_slab, int step) {
  using Element = typename Shape::Format::Element;
  uint32_t a[2][4], b[4];
#pragma unroll
  for (int i = 0; i < 2; ++i) A::load(a[i], a_slab, Shape::warp_row() + 16 * i, step);
#pragma unroll
  for (int j = 0; j < Shape::kWarpWidth / 16; ++j) {
    B::load(b, b_slab, Shape::warp_column() + 16 * j, step);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* const block = sums + i * Shape::kWarpWidth / 2 + 8 * j;
      ptx::mma<Element>(block, a[i], b[0], b[2]);
      ptx::mma<Element>(block + 4, a[i], b[1], b[3]);
    }
  }
}

// Adds to `sums` the product of `tile` over `length` terms from `k` on.
template <typename Shape, bool kTransposeA, bool kTransposeB, bool kUncutB = false>
__device__ __forceinline__ void multiply(typename Shape::Sums& sums, const Operand& left,
                                         const Operand& right, const Place& tile, int k,
                                         int length) {
  using Format = typename Shape::Format;
  using A = Source<Shape, kTransposeA>;
  using B = Source<Shape, kTransposeB, kUncutB>;
  constexpr int kBOffset = Shape::kStageBytes / 2;
  extern __shared__ __align__(128) char shared[];
  const auto stage = [&](uint32_t step) -> uint32_t {
    return __cvta_generic_to_shared(shared) + step % Shape::kStages * Shape::kStageBytes;
  };

  const int k_steps = (length + kDepth - 1) / kDepth;
  A a(left, tile, tile.row, k);
  B b(right, tile, tile.column, k);
  const auto fetch = [&](int step) {
    if (step < k_steps) {
      a.fetch(stage(step), length - step * kDepth);
      b.fetch(stage(step) + kBOffset, length - step * kDepth);
    }
    ptx::copy_commit();
  };
#pragma unroll 1
  for (int step = 0; step < Shape::kStages - 1; ++step) fetch(step);

  [[maybe_unused]] typename Shape::Sums carry = {};
#pragma unroll 1
  for (int step = 0; step < k_steps; ++step) {
    ptx::copy_wait<Shape::kStages - 2>();
    if constexpr (kUncutB) B::cut(shared + step % Shape::kStages * Shape::kStageBytes + kBOffset);
    __syncthreads();  // This stage has landed for all, and all have left the one before it.
    fetch(step + Shape::kStages - 1);
    if constexpr (Format::kPlanes == 1) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        multiply_step<Shape, A, B>(sums, stage(step), stage(step) + kBOffset, k);
      }
    } else {
      Format::add_slab(sums, carry, [&](typename Shape::Sums& part, int order) {
#pragma unroll
        for (float& x : part) x = 0.f;
#pragma unroll 1
        for (int k = 0; k < 4; ++k) {
#pragma unroll
          for (int i = 0; i <= order; ++i) {
            multiply_step<Shape, A, B>(part, stage(step) + i * Shape::kSlab,
                                       stage(step) + kBOffset + (order - i) * Shape::kSlab, k);
          }
        }
      });
    }
  }
  if constexpr (Format::kPlanes > 1) Format::settle(sums, carry);
}

}  // namespace pmpp::gemm::sm80_multistage
