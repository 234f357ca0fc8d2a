// One mma.sync's 16×8 sums, for operands in any number of planes.
#pragma once

#include "../../ptx/mma.cuh"
#include "format.cuh"

namespace pmpp::gemm {

// A lane's four sums. For pieces they are one slab's parts, by order.
template <typename Format>
using Block = float[Format::kPlanes][4];

// Joins a lane's terms of two rows, eight apart, into operand a.
template <int kPlanes>
__device__ __forceinline__ void stack(uint32_t (&to)[kPlanes][4],
                                      const uint32_t (&upper)[kPlanes][2],
                                      const uint32_t (&lower)[kPlanes][2]) {
#pragma unroll
  for (int i = 0; i < 2 * kPlanes; ++i) {
    to[i / 2][i % 2 * 2] = upper[i / 2][i % 2], to[i / 2][i % 2 * 2 + 1] = lower[i / 2][i % 2];
  }
}

// Adds 16 terms. `kSwapped` says that this is the transposed product, whose `b` is the call's a.
template <typename Format, bool kSwapped = false>
__device__ __forceinline__ void add_step(Block<Format>& block,
                                         const uint32_t (&a)[Format::kPlanes][4],
                                         const uint32_t (&b)[Format::kPlanes][2]) {
#pragma unroll
  for (int i = 0; i < Format::kPlanes; ++i) {
#pragma unroll
    for (int j = 0; i + j < Format::kPlanes; ++j) {
      const auto& column = b[kSwapped ? i : j];
      ptx::mma<typename Format::Element>(block[i + j], a[kSwapped ? j : i], column[0], column[1]);
    }
  }
}

// Adds the parts of a slab's sum `index` to its total.
__device__ __forceinline__ void add_parts(float& total, float& carry,
                                          const Block<BFloat16x3>& block, int index) {
#pragma unroll
  for (int order = 2; order >= 0; --order) {
    BFloat16x3::add_part(total, carry, block[order][index], order);
  }
}

}  // namespace pmpp::gemm
