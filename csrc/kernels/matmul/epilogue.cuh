// activation(product + bias) + residual, on accumulators as the tensor cores leave them.
//
// A fragment is a warp's 16 rows by some multiple of 8 columns. Of each 8 columns, lane l holds
// columns 2 (l % 4) and the next, first in row l / 4 and then eight rows below.
#pragma once

#include "../ptx/overlap.cuh"
#include "activation.cuh"
#include "format.cuh"
#include "strided.cuh"

namespace pmpp::matmul {

// Registers have no run-time index. Moving a queue up lets a loop hold one copy of a long body.
template <int kRun, typename Value, int kAll>
__device__ __forceinline__ void drop_front(Value (&queue)[kAll]) {
#pragma unroll
  for (int i = kRun; i < kAll; ++i) queue[i - kRun] = queue[i];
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

  // `sums` holds `kFragments` fragments of the product, the i-th at `corner_of(i)`. Calls
  // `write(values, corner)` with the result for each that begins inside the matrix.
  template <typename Format, int kCount, int kFragments, typename CornerOf, typename Write>
  __device__ __forceinline__ void for_each_result(const float* sums, CornerOf corner_of,
                                                  Write write) const {
    float queue[kFragments * kCount];
#pragma unroll
    for (int i = 0; i < kFragments * kCount; ++i) queue[i] = sums[i];
#pragma unroll 1
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const Place corner = corner_of(fragment);
      if (contains(corner)) {
        float values[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) values[i] = queue[i];
        if (bias.data) add<Format>(values, bias, corner);
        activate(values, activation);
        if (residual.data) add<Format>(values, residual, corner);
        write(values, corner);
      }
      drop_front<kCount>(queue);
    }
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

  // Asks L2 for the residual under a warp's 16 rows by `columns`, well before it is added.
  __device__ __forceinline__ void prefetch(Place corner, int columns) const {
    if (!residual.data || !residual.paired) return;
    const int lane = threadIdx.x % 32, per_line = residual.wide ? 32 : 64;
    const int end = min(n, corner.column + columns);
    corner.row += lane % 16;
    if (corner.row >= m) return;
#pragma unroll 1
    for (corner.column += lane / 16 * per_line; corner.column < end;
         corner.column += 2 * per_line) {
      ptx::prefetch_to_l2(residual.at(corner));
    }
  }

 private:
  // Calls `access(i, address)` for each run of `kRun` of a lane's values that lies in the matrix.
  template <typename Unit, int kRun, int kCount, typename Access>
  __device__ __forceinline__ void visit(const Strided& matrix, Place place, Access access) const {
    place.row += threadIdx.x % 32 / 4;
    place.column += threadIdx.x % 4 * 2;
    const int64_t step = kRun == 2 ? sizeof(Unit) / 2 : matrix.column;
    char* const first = matrix.at(place);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int room = place.row + 8 * lower < m ? n - place.column : 0;
      char* const row = first + 8 * lower * matrix.row;
#pragma unroll
      for (int i = 0; i < kCount / 2; i += kRun) {
        const int column = i / 2 * 8 + i % 2;
        if (column < room) {
          access(i / 2 * 4 + lower * 2 + i % 2, reinterpret_cast<Unit*>(row + column * step));
        }
      }
    }
  }

  // All loads are issued before the first is used.
  template <typename Format, int kCount>
  __device__ __forceinline__ void add(float (&values)[kCount], const Strided& matrix,
                                      const Place& corner) const {
    float terms[kCount] = {};
    if (!Format::kNarrow || matrix.wide) {
      visit<float, 1, kCount>(matrix, corner, [&](int i, float* from) { terms[i] = *from; });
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
      for (int i = 0; i < kCount; i += 2) {
        const float2 pair = Format::unpack(pairs[i / 2]);
        terms[i] = pair.x, terms[i + 1] = pair.y;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = __fadd_rn(values[i], terms[i]);
  }
};

}  // namespace pmpp::matmul
