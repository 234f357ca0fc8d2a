// activation(product + bias) + residual, on accumulators as the tensor cores leave them.
//
// A fragment is a warp's 16 rows by some multiple of 8 columns. Of each 8 columns, lane l holds
// columns 2 (l % 4) and the next, first in row l / 4 and then eight rows below.
#pragma once

#include "activation.cuh"
#include "format.cuh"
#include "view.cuh"

namespace pmpp::gemm {

// Calls `body(values, i)` on a copy of each run of `kCount` in `sums`. Registers have no run-time
// index, so the runs queue up behind the first; that way the loop holds one copy of a long body.
template <int kCount, int kFragments, typename Body>
__device__ __forceinline__ void for_each_fragment(const float* sums, Body body) {
  float queue[kFragments * kCount];
#pragma unroll
  for (int i = 0; i < kFragments * kCount; ++i) queue[i] = sums[i];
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

// Adds two 16-bit terms to `values[0]` and `values[1]`.
template <typename Format>
__device__ __forceinline__ void add_pair(float* values, uint32_t pair) {
  const float2 terms = Format::unpack(pair);
  values[0] = __fadd_rn(values[0], terms.x), values[1] = __fadd_rn(values[1], terms.y);
}

struct Epilogue {
  int m, n;
  Activation activation;
  Strided out, bias, residual;

  explicit Epilogue(const Settings& settings)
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

  __device__ __forceinline__ bool contains(const Place& place) const {
    return place.row < m && place.column < n;
  }

  // Lets a plain product jump once over all the rest; each jump misses the instruction cache.
  __device__ __forceinline__ bool is_fused() const {
    return bias.present | residual.present | (activation != Activation::kNone);
  }

  // Turns the fragment of the product at `corner` into the result, and writes it.
  template <typename Format, int kCount>
  __device__ __forceinline__ void finish(float (&values)[kCount], const Place& corner) const {
    finish<Format>(values, corner, [&] { store<Format>(values, corner); });
  }

  // The same, with `write()` in place of `store`.
  template <typename Format, int kCount, typename Write>
  __device__ __forceinline__ void finish(float (&values)[kCount], const Place& corner,
                                         Write write) const {
    if (!contains(corner)) return;
    if (__builtin_expect(is_fused(), false)) {
      add<Format>(values, bias, corner);
      activate(values, activation);
      add<Format>(values, residual, corner);
    }
    write();
  }

  // Writes a fragment straight from registers.
  template <typename Format, int kCount>
  __device__ __forceinline__ void store(const float (&values)[kCount], const Place& corner) const {
    if (!Format::kNarrow || out.wide) {
      if (out.paired) {
        visit<float2, 2, kCount>(out, corner,
                                 [&](int i, float2* to) { *to = {values[i], values[i + 1]}; });
      } else {
        visit<float, 1, kCount>(out, corner, [&](int i, float* to) { *to = values[i]; });
      }
    } else if constexpr (Format::kNarrow) {
      if (out.paired) {
        visit<uint32_t, 2, kCount>(out, corner, [&](int i, uint32_t* to) {
          *to = Format::pack(values[i], values[i + 1]);
        });
      } else {
        visit<uint16_t, 1, kCount>(
            out, corner, [&](int i, uint16_t* to) { *to = Format::pack(values[i], 0.f); });
      }
    }
  }

  // As `finish`, for one thread's run of sums along a row, from an even column or of length one.
  // Leaves the result in `values`, before its rounding.
  template <typename Format, int kCount>
  __device__ __forceinline__ void finish_run(float (&values)[kCount], const Place& first) const {
    if (is_fused()) fuse_run<Format>(values, first);
    store_run<Format>(values, out.at(first), n - first.column);
  }

  template <typename Format, int kCount>
  __device__ __forceinline__ void fuse_run(float (&values)[kCount], const Place& first) const {
    add_run<Format>(values, bias, first);
    activate(values, activation);
    add_run<Format>(values, residual, first);
  }

  // Writes the first `room` of `values` in the layout of `out`.
  template <typename Format, int kCount>
  __device__ __forceinline__ void store_run(const float (&values)[kCount], char* to,
                                            int room) const {
#pragma unroll
    for (int i = 0; i < kCount && i < room; ++i, to += out.column) {
      if (!Format::kNarrow || out.wide) {
        *reinterpret_cast<float*>(to) = values[i];
      } else if constexpr (Format::kNarrow) {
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
  __device__ __forceinline__ void add_run(float (&values)[kCount], const Strided& matrix,
                                          const Place& first) const {
    if (!matrix.data) return;
    const char* from = matrix.at(first);
#pragma unroll
    for (int i = 0; i < kCount; ++i, from += matrix.column) {
      if (first.column + i >= n) continue;
      if (!Format::kNarrow || matrix.wide) {
        values[i] = __fadd_rn(values[i], *reinterpret_cast<const float*>(from));
      } else if constexpr (Format::kNarrow) {
        const uint16_t bits = *reinterpret_cast<const uint16_t*>(from);
        values[i] = __fadd_rn(values[i], Format::unpack(bits).x);
      }
    }
  }

  // Adds a fragment of `matrix`, if there is one. All loads are issued before the first is used.
  template <typename Format, int kCount>
  __device__ __forceinline__ void add(float (&values)[kCount], const Strided& matrix,
                                      const Place& corner) const {
    if (!matrix.data) return;
    if (!Format::kNarrow || matrix.wide) {
      float terms[kCount] = {};
      visit<float, 1, kCount>(matrix, corner, [&](int i, float* from) { terms[i] = *from; });
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = __fadd_rn(values[i], terms[i]);
    } else if constexpr (Format::kNarrow) {
      uint32_t pairs[kCount / 2] = {};
      if (matrix.paired) {
        visit<uint32_t, 2, kCount>(matrix, corner,
                                   [&](int i, uint32_t* from) { pairs[i / 2] = *from; });
      } else {
        uint32_t singles[kCount] = {};
        visit<uint16_t, 1, kCount>(matrix, corner,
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
  __device__ __forceinline__ void visit(const Strided& matrix, Place place, Access access) const {
    place.row += threadIdx.x % 32 / 4;
    place.column += threadIdx.x % 4 * 2;
    char* const first = matrix.at(place);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int room = place.row + 8 * lower < m ? n - place.column : 0;
      char* const row = first + 8 * lower * matrix.row;
#pragma unroll
      for (int i = 0; i < kCount / 2; i += kRun) {
        const int column = i / 2 * 8 + i % 2;
        if (column < room) {
          access(i / 2 * 4 + lower * 2 + i % 2,
                 reinterpret_cast<Unit*>(row + column * matrix.column));
        }
      }
    }
  }
};

}  // namespace pmpp::gemm
