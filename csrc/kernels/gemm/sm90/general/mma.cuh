// The wgmmas that consume one stage.
#pragma once

#include "../../../ptx/wgmma.cuh"
#include "params.cuh"

namespace pmpp::gemm::sm90_general {

// Four wgmmas cover a k_block. From one to the next, a descriptor moves 32 bytes along a row, or 16
// rows if the operand is MN-major.
template <typename Shape>
struct StageMma {
  using Element = typename Shape::Element;
  using Accumulators = float[Shape::kAccumulators];
  using Atom = float[Shape::kTileN / 2];

  uint32_t a, b;  // shared addresses
  int first_row;  // of this consumer
  uint32_t a_k_block_bytes;

  // Issues the product of one k_block of each operand.
  template <bool kTransposeA, bool kTransposeB>
  __device__ __forceinline__ void issue(Accumulators& acc, int k_block, bool accumulate) const {
    constexpr int kRowBytes = kTransposeA ? Shape::kStageKBlocks * kBlockKBytes : kBlockKBytes;
    constexpr int kStep = kTransposeA ? 16 * kBlockKBytes : 32;
    const uint32_t offset = k_block * (kTransposeA ? 64 * kBlockKBytes : a_k_block_bytes);
    const uint64_t rows = ptx::matrix_descriptor(a + first_row * kRowBytes, kBlockKBytes, 0);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i < Shape::kAtoms; ++i) {
        ptx::wgmma<Element, kTransposeA, kTransposeB>(
            reinterpret_cast<Atom*>(acc)[i],
            ptx::advance_descriptor(rows, offset + k * kStep + i * 64 * kRowBytes),
            b_descriptor<kTransposeB>(k_block, k), accumulate || k > 0);
      }
    }
  }

  // Issues the bf16x3 product of one order, which overwrites `product`.
  __device__ __forceinline__ void issue_order(Accumulators& product, int order) const {
    const uint64_t rows = ptx::matrix_descriptor(a + first_row * kBlockKBytes, kBlockKBytes, 0);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        ptx::wgmma<Element, false, false>(
            product, ptx::advance_descriptor(rows, i * a_k_block_bytes + 32 * k),
            b_descriptor<false>(order - i, k), k > 0 || i > 0);
      }
    }
  }

  template <bool kTranspose>
  __device__ __forceinline__ uint64_t b_descriptor(int k_block, int k) const {
    constexpr int kRowBytes = kTranspose ? 2 * Shape::kPanel : kBlockKBytes;
    const uint64_t first = ptx::matrix_descriptor(b, kRowBytes, Shape::kStageK * kRowBytes);
    return ptx::advance_descriptor(first, kTranspose
                                              ? (64 * k_block + 16 * k) * kRowBytes
                                              : k_block * Shape::kTileN * kBlockKBytes + 32 * k);
  }
};

}  // namespace pmpp::gemm::sm90_general
