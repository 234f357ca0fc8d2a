// The direct epilogue: out = activation(accumulator + bias) + residual, from registers straight to
// global memory, at any strides.
//
// A fragment is a warp's 16 rows by some multiple of 8 columns. Of each 8 columns, lane l holds
// columns 2 (l % 4) and the next, first in row l / 4 and then eight rows below.
#pragma once

#include "activation.cuh"
#include "format.cuh"
#include "tensor_ref.cuh"

namespace pmpp::gemm {

// Calls `body(values, i)` on a copy of each fragment of `kCount` accumulators. The loop stays
// rolled, so that a long body is compiled once. Registers have no run-time index, so each iteration
// shifts the remaining fragments to the front.
template <int kCount, int kFragments, typename Body>
__device__ __forceinline__ void for_each_fragment(const float* acc, Body body) {
  float queue[kFragments * kCount];
#pragma unroll
  for (int i = 0; i < kFragments * kCount; ++i) queue[i] = acc[i];
#pragma unroll 1
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = queue[i];
    body(values, fragment);
#pragma unroll
    for (int i = kCount; i < kFragments * kCount; ++i) queue[i - kCount] = queue[i];
  }
}

// Adds two packed 16-bit values to `values[0]` and `values[1]`.
template <typename Format>
__device__ __forceinline__ void add_pair(float* values, uint32_t pair) {
  const float2 addends = Format::unpack(pair);
  values[0] = __fadd_rn(values[0], addends.x), values[1] = __fadd_rn(values[1], addends.y);
}

struct DirectEpilogue {
  int m, n;
  Activation activation;
  TensorRef out, bias, residual;

  explicit DirectEpilogue(const Settings& settings)
      : m(settings.integer("m")),
        n(settings.integer("n")),
        activation(static_cast<Activation>(settings.integer("activation"))),
        out(settings, "out"),
        bias(settings, "bias"),
        residual(settings, "residual") {}

  // `buffers` are out, bias and residual.
  void bind(void* const* buffers) {
    out.bind(buffers[0]);
    bias.bind(buffers[1]);
    residual.bind(buffers[2]);
  }

  __device__ __forceinline__ bool contains(const Coord& coord) const {
    return coord.row < m && coord.column < n;
  }

  // One test for all three lets a plain product skip them in one branch. Each taken branch can miss
  // the instruction cache.
  __device__ __forceinline__ bool is_fused() const {
    return bias.present | residual.present | (activation != Activation::kNone);
  }

  // Turns the fragment of the product at `origin` into the result, and writes it.
  template <typename Format, int kCount>
  __device__ __forceinline__ void finish(float (&values)[kCount], const Coord& origin) const {
    if (!contains(origin)) return;
    if (__builtin_expect(is_fused(), false)) {
      add<Format>(values, bias, origin);
      activate<Format>(values, activation);
      add<Format>(values, residual, origin);
    }
    if (!Format::kIs16Bit || out.is_fp32) {
      if (out.paired) {
        visit<float2, 2, kCount>(out, origin,
                                 [&](int i, float2* to) { *to = {values[i], values[i + 1]}; });
      } else {
        visit<float, 1, kCount>(out, origin, [&](int i, float* to) { *to = values[i]; });
      }
    } else if constexpr (Format::kIs16Bit) {
      if (out.paired) {
        visit<uint32_t, 2, kCount>(out, origin, [&](int i, uint32_t* to) {
          *to = Format::pack(values[i], values[i + 1]);
        });
      } else {
        visit<uint16_t, 1, kCount>(
            out, origin, [&](int i, uint16_t* to) { *to = Format::pack(values[i], 0.f); });
      }
    }
  }

  // As `finish`, for one thread's run of accumulators along a row, which starts at an even column
  // or has length one. Leaves the result in `values`, before its rounding.
  template <typename Format, int kCount>
  __device__ __forceinline__ void finish_run(float (&values)[kCount], const Coord& first) const {
    if (is_fused()) fuse_run<Format>(values, first);
    store_run<Format>(values, out.at(first), n - first.column);
  }

  template <typename Format, int kCount>
  __device__ __forceinline__ void fuse_run(float (&values)[kCount], const Coord& first) const {
    add_run<Format>(values, bias, first);
    activate<Format>(values, activation);
    add_run<Format>(values, residual, first);
  }

  // Writes the first `remaining` of `values` in the layout of `out`.
  template <typename Format, int kCount>
  __device__ __forceinline__ void store_run(const float (&values)[kCount], char* to,
                                            int remaining) const {
#pragma unroll
    for (int i = 0; i < kCount && i < remaining; ++i, to += out.column) {
      if (!Format::kIs16Bit || out.is_fp32) {
        *reinterpret_cast<float*>(to) = values[i];
      } else if constexpr (Format::kIs16Bit) {
        if (kCount == 1 || !out.paired) {
          *reinterpret_cast<uint16_t*>(to) = Format::pack(values[i], 0.f);
        } else if (i % 2 == 0) {
          *reinterpret_cast<uint32_t*>(to) = Format::pack(values[i], values[(i + 1) % kCount]);
        }
      }
    }
  }

 private:
  template <typename Format, int kCount>
  __device__ __forceinline__ void add_run(float (&values)[kCount], const TensorRef& matrix,
                                          const Coord& first) const {
    if (!matrix.data) return;
    const char* from = matrix.at(first);
#pragma unroll
    for (int i = 0; i < kCount; ++i, from += matrix.column) {
      if (first.column + i >= n) continue;
      if (!Format::kIs16Bit || matrix.is_fp32) {
        values[i] = __fadd_rn(values[i], *reinterpret_cast<const float*>(from));
      } else if constexpr (Format::kIs16Bit) {
        const uint16_t bits = *reinterpret_cast<const uint16_t*>(from);
        values[i] = __fadd_rn(values[i], Format::unpack(bits).x);
      }
    }
  }

  // Adds a fragment of `matrix`, if there is one. All loads are issued before the first is used.
  template <typename Format, int kCount>
  __device__ __forceinline__ void add(float (&values)[kCount], const TensorRef& matrix,
                                      const Coord& origin) const {
    if (!matrix.data) return;
    if (!Format::kIs16Bit || matrix.is_fp32) {
      float addends[kCount] = {};
      visit<float, 1, kCount>(matrix, origin, [&](int i, float* from) { addends[i] = *from; });
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = __fadd_rn(values[i], addends[i]);
    } else if constexpr (Format::kIs16Bit) {
      uint32_t pairs[kCount / 2] = {};
      if (matrix.paired) {
        visit<uint32_t, 2, kCount>(matrix, origin,
                                   [&](int i, uint32_t* from) { pairs[i / 2] = *from; });
      } else {
        uint32_t singles[kCount] = {};
        visit<uint16_t, 1, kCount>(matrix, origin,
                                   [&](int i, uint16_t* from) { singles[i] = *from; });
#pragma unroll
        for (int i = 0; i < kCount; i += 2) pairs[i / 2] = singles[i + 1] << 16 | singles[i];
      }
#pragma unroll
      for (int i = 0; i < kCount; i += 2) add_pair<Format>(values + i, pairs[i / 2]);
    }
  }

  // Calls `access(i, address)` for each run of `kRun` of a lane's values that lies in the matrix.
  template <typename Unit, int kRun, int kCount, typename Access>
  __device__ __forceinline__ void visit(const TensorRef& matrix, Coord coord, Access access) const {
    coord.row += threadIdx.x % 32 / 4;
    coord.column += threadIdx.x % 4 * 2;
    char* const first = matrix.at(coord);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int remaining = coord.row + 8 * lower < m ? n - coord.column : 0;
      char* const row = first + 8 * lower * matrix.row;
#pragma unroll
      for (int i = 0; i < kCount / 2; i += kRun) {
        const int column = i / 2 * 8 + i % 2;
        if (column < remaining) {
          access(i / 2 * 4 + lower * 2 + i % 2,
                 reinterpret_cast<Unit*>(row + column * matrix.column));
        }
      }
    }
  }
};

}  // namespace pmpp::gemm
