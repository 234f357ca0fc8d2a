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

  // Adds the stage's product, with a in the registers that `read_shifted` filled, and waits for it.
  template <bool kTransposeB>
  __device__ __forceinline__ void multiply_registers(Accumulators& acc,
                                                     uint32_t (&rows)[4][4]) const {
#pragma unroll
    for (auto& fragment : rows) ptx::pin(fragment);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      ptx::wgmma<Element, kTransposeB>(acc, rows[k], b_descriptor<kTransposeB>(0, k), true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(acc);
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

// Reads the A fragments of one k_block, for a warp's 16 rows. Each row begins `shift` elements into
// its line, whose pitch of 144 bytes spreads eight rows over all banks. Elements past the `left`
// that remain of K belong to the next row, and may not be finite, so they become zeros.
__device__ __forceinline__ void read_shifted(uint32_t (&to)[4][4], const char* rows, int shift,
                                             int left) {
  const int lane = threadIdx.x % 32;
  const uint32_t* const first =
      reinterpret_cast<const uint32_t*>(rows + lane / 4 * kShiftedRowBytes) + lane % 4 + shift / 2;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      visit(to[i / 4][i % 4], first + i % 2 * 2 * kShiftedRowBytes + i / 2 * 4,
            i / 2 * 8 + lane % 4 * 2);
    }
  };
  if (shift % 2) {
    each([](uint32_t& pair, const uint32_t* from, int) {
      pair = __funnelshift_r(from[0], from[1], 16);
    });
  } else {
    each([](uint32_t& pair, const uint32_t* from, int) { pair = *from; });
  }
  if (left < 64) {
    each([&](uint32_t& pair, const uint32_t*, int k) {
      pair &= k + 1 < left ? ~0u : k < left ? 0xffffu : 0;
    });
  }
}

}  // namespace pmpp::gemm::sm90_general
