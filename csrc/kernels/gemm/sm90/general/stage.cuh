// A full stage as the tensor cores read it.
#pragma once

#include "../../../ptx/wgmma.cuh"
#include "params.cuh"

namespace pmpp::gemm::sm90_general {

// Four instructions cover a slab. Each moves 32 bytes along a row, or 16 rows if transposed.
template <typename Shape>
struct Stage {
  using Element = typename Shape::Element;
  using Sums = float[Shape::kAccumulators];
  using Product = float[Shape::kWidth / 2];

  uint32_t a, b;  // shared addresses
  int first_row;  // of this consumer
  uint32_t a_slab_bytes;

  // Starts the product of one slab of each operand.
  template <bool kTransposeA, bool kTransposeB>
  __device__ __forceinline__ void start(Sums& sums, int a_slab, int b_slab, bool accumulate) const {
    constexpr int kRowBytes = kTransposeA ? Shape::kSlabs * kSlabBytes : kSlabBytes;
    constexpr int kStep = kTransposeA ? 16 * kSlabBytes : 32;
    const uint32_t slab = a_slab * (kTransposeA ? 64 * kSlabBytes : a_slab_bytes);
    const uint64_t rows = ptx::matrix_descriptor(a + first_row * kRowBytes, kSlabBytes, 0);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i < Shape::kStack; ++i) {
        ptx::wgmma<Element, kTransposeA, kTransposeB>(
            reinterpret_cast<Product*>(sums)[i],
            ptx::advanced(rows, slab + k * kStep + i * 64 * kRowBytes),
            columns<kTransposeB>(b_slab, k), accumulate || k > 0);
      }
    }
  }

  // Starts one part of a product of pieces, which overwrites `part`.
  __device__ __forceinline__ void start_part(Sums& part, int order) const {
    const uint64_t rows = ptx::matrix_descriptor(a + first_row * kSlabBytes, kSlabBytes, 0);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        ptx::wgmma<Element, false, false>(part, ptx::advanced(rows, i * a_slab_bytes + 32 * k),
                                          columns<false>(order - i, k), k > 0 || i > 0);
      }
    }
  }

  // Adds the stage's product with a from `read_shifted`, and waits for it.
  template <bool kTransposeB>
  __device__ __forceinline__ void multiply_registers(Sums& sums, uint32_t (&rows)[4][4]) const {
#pragma unroll
    for (auto& fragment : rows) ptx::pin(fragment);
    ptx::wgmma_begin();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      ptx::wgmma<Element, kTransposeB>(sums, rows[k], columns<kTransposeB>(0, k));
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
  }

  template <bool kTranspose>
  __device__ __forceinline__ uint64_t columns(int slab, int k) const {
    constexpr int kRowBytes = kTranspose ? 2 * Shape::kPanel : kSlabBytes;
    const uint64_t first = ptx::matrix_descriptor(b, kRowBytes, Shape::kStageDepth * kRowBytes);
    return ptx::advanced(first, kTranspose ? (64 * slab + 16 * k) * kRowBytes
                                           : slab * Shape::kWidth * kSlabBytes + 32 * k);
  }
};

// A slab of a warp's 16 rows, each of which begins `shift` elements into its line. The odd pitch
// spreads eight rows over all banks. Elements past the `left` that remain of K belong to the next
// row, and may not be finite, so they become zeros.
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
