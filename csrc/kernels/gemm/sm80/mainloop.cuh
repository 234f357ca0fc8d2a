// The multistage main loop, for every card from sm_80 on: cp.async fills the stages, and ldmatrix
// and mma.sync consume them. Like the Hopper kernels it accumulates K in order, 16 elements at a
// time, and gives the same bits.
//
// K is counted in 16-bit units, so a TF32 element is two.
#pragma once

#include "../../ptx/mma.cuh"
#include "../common/direct_epilogue.cuh"
#include "../common/tile_scheduler.cuh"

namespace pmpp::gemm::sm80_multistage {

// Rows are a's rows or b's columns. Strides are in bytes and multiples of 16.
struct Operand {
  const char* data = nullptr;
  int rows;
  bool transposed;  // rows, not K, are contiguous
  int64_t pitch, inner, component_stride, outer;

  Operand(const Settings& settings, const std::string& name) {
    const auto fields = settings.integers(name);
    rows = fields.at(0), transposed = fields.at(1), pitch = fields.at(2);
    inner = fields.at(3), component_stride = fields.at(4), outer = fields.at(5);
  }
};

// A square tile. Each warp takes 32 rows by half the columns.
template <typename Format_, int kSide_, int kStages_>
struct Shape {
  using Format = Format_;
  static constexpr int kSide = kSide_, kStages = kStages_;
  static constexpr int kThreads = 2 * kSide, kWarpWidth = kSide / 2;
  static constexpr int kOperandBytes = kSide * kBlockKBytes,
                       kStageBytes = 2 * Format::kComponents * kOperandBytes;
  static_assert(kStages * kStageBytes <= 99 * 1024, "the most that sm_86 and sm_89 allow a CTA");
  using Accumulators = float[kWarpWidth];  // two fragments, one above the other

  static __device__ __forceinline__ uint32_t warp_row() { return threadIdx.x / 64 * 32; }
  static __device__ __forceinline__ uint32_t warp_column() {
    return threadIdx.x / 32 % 2 * kWarpWidth;
  }

  // Applies `epilogue` to the accumulators of the CTA's `tile`.
  static __device__ __forceinline__ void finish(const Accumulators& acc,
                                                const DirectEpilogue& epilogue, const Coord& tile) {
    constexpr int kCount = kWarpWidth / 2;
    for_each_fragment<kCount, 2>(acc, [&](float (&values)[kCount], int i) {
      Coord origin = tile;
      origin.row += warp_row() + 16 * i, origin.column += warp_column();
      epilogue.finish<Format>(values, origin);
    });
  }
};

// Moves one operand of a CTA's tile from global memory to fragments. In a stage, a k_block is lines
// of 128 bytes: one for each row or, transposed, 64 for each panel of 64 rows. With `kSplitsHere`
// the operand is fp32, and gets its bf16x3 split in shared memory.
template <typename Shape, bool kTransposed, bool kSplitsHere = false>
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const Operand& operand, const Coord& tile, int row, int k)
      : operand_(operand), row_(row + (kTransposed ? 8 * unit() : line())) {
    next_ = operand.data + tile.inner * operand.inner + tile.outer * operand.outer +
            offset(row_, k + (kTransposed ? line() : 8 * unit()));
  }

  // Starts copying the next k_block of every component. `left` elements of K remain.
  __device__ __forceinline__ void fetch(uint32_t stage, int left) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lines = i * Shape::kThreads / 8;
      const int row = kTransposed ? lines / 64 * 64 : lines, k = kTransposed ? lines % 64 : 0;
      const int rows_left = operand_.rows - row_ - row;
      const int along = kTransposed ? rows_left : left - 8 * unit();
      const bool inside = (kTransposed ? left - line() - k : rows_left) > 0 && along > 0;
#pragma unroll
      for (int component = 0; component < (kSplitsHere ? 2 : Shape::Format::kComponents);
           ++component) {
        const int bytes =
            inside ? min(kBytes * min(along, 8) - (kSplitsHere ? 16 * component : 0), 16) : 0;
        const char* const from =
            next_ + offset(row, k) + component * (kSplitsHere ? 16 : operand_.component_stride);
        ptx::cp_async(stage + offset_in_stage(i, component), bytes > 0 ? from : operand_.data,
                      max(bytes, 0));
      }
    }
    next_ += offset(0, kBlockK);
  }

  // Each of this thread's runs of eight fp32 values has landed in the places of two components.
  // This splits it into all three.
  static __device__ __forceinline__ void split(char* stage) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto at = [&](int component) {
        return reinterpret_cast<uint4*>(stage + offset_in_stage(i, component));
      };
      const uint4 low = *at(0), high = *at(1);
      const uint32_t bits[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      uint32_t components[3][4];
      Shape::Format::split(bits, components);
#pragma unroll
      for (int j = 0; j < 3; ++j) {
        *at(j) = {components[j][0], components[j][1], components[j][2], components[j][3]};
      }
    }
  }

  // 16 rows from `row` on, by the `step`-th 16 of K, in the order of mma.sync's operand a.
  static __device__ __forceinline__ void load(uint32_t (&to)[4], uint32_t base, uint32_t row,
                                              int step) {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t at = kTransposed ? swizzled(row / 64 * 64 + 16 * step + lane / 16 * 8 + lane % 8,
                                               row % 64 / 8 + lane / 8 % 2)
                                    : swizzled(row + lane % 16, 2 * step + lane / 16);
    ptx::ldmatrix<kTransposed>(to, base + at);
  }

 private:
  static constexpr int kBytes = kSplitsHere ? 4 : 2;

  static __device__ __forceinline__ uint32_t offset_in_stage(int i, int component) {
    return component * Shape::kOperandBytes + i * Shape::kThreads / 8 * kBlockKBytes +
           swizzled(line(), unit());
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

// Adds the `step`-th 16 elements of a k_block.
template <typename Shape, typename A, typename B>
__device__ __forceinline__ void multiply_step(typename Shape::Accumulators& acc, uint32_t a_base,
                                              uint32_t b_base, int step) {
  using Element = typename Shape::Format::Element;
  uint32_t a[2][4], b[4];
#pragma unroll
  for (int i = 0; i < 2; ++i) A::load(a[i], a_base, Shape::warp_row() + 16 * i, step);
#pragma unroll
  for (int j = 0; j < Shape::kWarpWidth / 16; ++j) {
    B::load(b, b_base, Shape::warp_column() + 16 * j, step);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* const fragment = acc + i * Shape::kWarpWidth / 2 + 8 * j;
      ptx::mma<Element>(fragment, a[i], b[0], b[2]);
      ptx::mma<Element>(fragment + 4, a[i], b[1], b[3]);
    }
  }
}

// Adds to `acc` the product of `tile` over `length` elements of K from `k` on.
template <typename Shape, bool kTransposeA, bool kTransposeB, bool kSplitsB = false>
__device__ __forceinline__ void mainloop(typename Shape::Accumulators& acc, const Operand& left,
                                         const Operand& right, const Coord& tile, int k,
                                         int length) {
  using Format = typename Shape::Format;
  using A = TileLoader<Shape, kTransposeA>;
  using B = TileLoader<Shape, kTransposeB, kSplitsB>;
  constexpr int kBOffset = Shape::kStageBytes / 2;
  extern __shared__ __align__(128) char shared[];
  const auto stage = [&](uint32_t step) -> uint32_t {
    return __cvta_generic_to_shared(shared) + step % Shape::kStages * Shape::kStageBytes;
  };

  const int k_steps = (length + kBlockK - 1) / kBlockK;
  A a(left, tile, tile.row, k);
  B b(right, tile, tile.column, k);
  const auto fetch = [&](int step) {
    if (step < k_steps) {
      a.fetch(stage(step), length - step * kBlockK);
      b.fetch(stage(step) + kBOffset, length - step * kBlockK);
    }
    ptx::cp_async_commit();
  };
#pragma unroll 1
  for (int step = 0; step < Shape::kStages - 1; ++step) fetch(step);

  [[maybe_unused]] typename Shape::Accumulators carry = {};
#pragma unroll 1
  for (int step = 0; step < k_steps; ++step) {
    ptx::cp_async_wait<Shape::kStages - 2>();
    if constexpr (kSplitsB)
      B::split(shared + step % Shape::kStages * Shape::kStageBytes + kBOffset);
    __syncthreads();  // This stage has landed for all threads, and all have read the one before.
    fetch(step + Shape::kStages - 1);
    if constexpr (Format::kComponents == 1) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        multiply_step<Shape, A, B>(acc, stage(step), stage(step) + kBOffset, k);
      }
    } else {
      Format::add_k_block(acc, carry, [&](typename Shape::Accumulators& product, int order) {
#pragma unroll
        for (float& x : product) x = 0.f;
#pragma unroll 1
        for (int k = 0; k < 4; ++k) {
#pragma unroll
          for (int i = 0; i <= order; ++i) {
            multiply_step<Shape, A, B>(product, stage(step) + i * Shape::kOperandBytes,
                                       stage(step) + kBOffset + (order - i) * Shape::kOperandBytes,
                                       k);
          }
        }
      });
    }
  }
  if constexpr (Format::kComponents > 1) Format::finish_sum(acc, carry);
}

}  // namespace pmpp::gemm::sm80_multistage
