// One 16×8 tile of mma.sync, for 16-bit operands and for the bf16x3 split alike.
#pragma once

#include "../../ptx/mma.cuh"
#include "format.cuh"

namespace pmpp::gemm {

// A lane's four accumulators. For bf16x3 there are four for each order of one k_block's products.
template <typename Format>
using MmaAccumulators = float[Format::kComponents][4];

// Builds the A fragment from a lane's elements of two rows, eight apart.
template <int kComponents>
__device__ __forceinline__ void make_a_fragment(uint32_t (&to)[kComponents][4],
                                                const uint32_t (&upper)[kComponents][2],
                                                const uint32_t (&lower)[kComponents][2]) {
#pragma unroll
  for (int i = 0; i < 2 * kComponents; ++i) {
    to[i / 2][i % 2 * 2] = upper[i / 2][i % 2], to[i / 2][i % 2 * 2 + 1] = lower[i / 2][i % 2];
  }
}

// Adds 16 elements of K. `kSwapped` says that this is the transposed product, whose `b` is the
// call's a. The components are then multiplied in the call's order, which keeps its bits.
template <typename Format, bool kSwapped = false>
__device__ __forceinline__ void mma_step(MmaAccumulators<Format>& acc,
                                         const uint32_t (&a)[Format::kComponents][4],
                                         const uint32_t (&b)[Format::kComponents][2]) {
#pragma unroll
  for (int i = 0; i < Format::kComponents; ++i) {
#pragma unroll
    for (int j = 0; i + j < Format::kComponents; ++j) {
      const auto& b_fragment = b[kSwapped ? i : j];
      ptx::mma<typename Format::Element>(acc[i + j], a[kSwapped ? j : i], b_fragment[0],
                                         b_fragment[1]);
    }
  }
}

// Adds one k_block's three products, for accumulator `index`, to its total.
__device__ __forceinline__ void add_products(float& total, float& carry,
                                             const MmaAccumulators<BFloat16x3>& acc, int index) {
#pragma unroll
  for (int order = 2; order >= 0; --order) {
    BFloat16x3::add_product(total, carry, acc[order][index], order);
  }
}

}  // namespace pmpp::gemm
