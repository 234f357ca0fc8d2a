// The order of every sum: pad a row with zeros to a power of two, add its upper half to its lower
// half, and repeat. A node of this tree holds the terms whose indices agree in their lowest bits.
// Shifting the row only swaps the children of nodes, and addition commutes. So zeros on either side
// change no bit, nor does an address that is not aligned, nor does the number of threads.
#pragma once

#include "rows.cuh"

namespace pmpp::reduce {

struct Add {
  static constexpr float kIdentity = 0.0f;
  // The intrinsic is never contracted with a product, which would round differently.
  __device__ __forceinline__ float operator()(float a, float b) const { return __fadd_rn(a, b); }
};

// It ignores NaN, which still reaches the result through the sum of exponentials that follows.
struct Max {
  static constexpr float kIdentity = -__builtin_huge_valf();
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <typename Value, int kCount, typename Combine>
__device__ __forceinline__ Value tree_reduce(Value (&values)[kCount], Combine combine) {
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) values[i] = combine(values[i], values[i + half]);
  }
  return values[0];
}

// A row as whole vectors. Indices count from the vector boundary at or before its first element.
template <typename T, int kWidth>
struct Row {
  using Raw = Vector<T, kWidth>;

  const T* base;
  int64_t step, begin, end;

  __device__ __forceinline__ Row(const T* first, int64_t length, int64_t stride)
      : step(kWidth > 1 ? 1 : stride),
        begin(kWidth > 1 && length ? reinterpret_cast<uintptr_t>(first) / sizeof(T) % kWidth : 0) {
    base = first - begin;
    end = begin + length;
  }

  __device__ __forceinline__ bool has(int64_t at) const { return at >= begin && at < end; }
  __device__ __forceinline__ bool has_all(int64_t at) const {
    return at >= begin && at + kWidth <= end;
  }

  // Bit i says whether element `at + i` belongs to the row.
  __device__ __forceinline__ unsigned valid_mask(int64_t at) const {
    const int last = max(min(end - at, int64_t{kWidth}), int64_t{0});
    return ((1u << last) - 1) & (~0u << (at == 0 ? begin : 0));
  }

  __device__ __forceinline__ Raw load(int64_t at) const {
    using Bits = Vector<Unsigned<(sizeof(Raw) < 4 ? sizeof(Raw) : 4)>, (sizeof(Raw) + 3) / 4>;
    Bits bits{};
    if (has_all(at)) {
      bits = *reinterpret_cast<const Bits*>(base + at * step);
    } else if (kWidth > 1 && at < end) {
      Raw edge{};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (has(at + i)) edge[i] = base[at + i];
      }
      bits = bit_cast<Bits>(edge);
    }
    return bit_cast<Raw>(bits);
  }
};

// How a CTA's threads map to rows. 2^log2_lanes threads reduce one row, and their thread indices
// are 2^log2_lane_stride apart. With a stride above one, neighbouring threads take neighbouring
// rows, which coalesces the loads of a column reduction.
struct ThreadMap {
  int log2_lanes, log2_lane_stride;
  // Each thread reduces 2^log2_leaves leaves.
  int log2_leaves;

  __device__ __forceinline__ unsigned size() const { return 1u << (log2_lanes + log2_lane_stride); }
  __device__ __forceinline__ unsigned lane() const {
    return (threadIdx.x & (size() - 1)) >> log2_lane_stride;
  }
  __device__ __forceinline__ int64_t row() const {
    const unsigned group = threadIdx.x >> (log2_lanes + log2_lane_stride);
    const unsigned within =
        group << log2_lane_stride | (threadIdx.x & ((1u << log2_lane_stride) - 1));
    return int64_t{blockIdx.x} * (blockDim.x >> log2_lanes) + within;
  }
};

// A leaf is the loads that a thread has in flight at once. More hide more latency, but take more
// registers.
template <int kWidth>
constexpr int kLoadsPerLeaf = kWidth > 1 ? 4 : 8;
constexpr int kMaxLog2Leaves = 23;

// Reduces the levels of the tree that lie within one thread, separately for each element of its
// vectors. `stack` holds one finished subtree for each level, until its sibling is done.
template <typename T, int kWidth, typename Term, typename Combine>
__device__ __forceinline__ void thread_reduce(const Row<T, kWidth>& row, const ThreadMap& map,
                                              Term term, Combine combine, float (&acc)[kWidth],
                                              float (&stack)[kMaxLog2Leaves][kWidth]) {
  constexpr int kLoads = kLoadsPerLeaf<kWidth>;
  const int64_t stride = int64_t{kWidth} << (map.log2_lanes + map.log2_leaves);
  // With their bits reversed, leaves come in the tree's order, and siblings are consecutive.
#pragma unroll 1
  for (unsigned leaf = 0;; ++leaf) {
    const int64_t reversed = uint64_t{__brev(leaf)} >> (32 - map.log2_leaves);
    const int64_t first = (reversed << map.log2_lanes | map.lane()) * kWidth;
    Vector<T, kWidth> raw[kLoads];
    unsigned valid_mask[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      raw[k] = row.load(first + k * stride);
      valid_mask[k] = row.valid_mask(first + k * stride);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      float terms[kLoads];
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const float value = term(convert<float>(raw[k][i]));
        terms[k] = valid_mask[k] >> i & 1 ? value : Combine::kIdentity;
      }
      acc[i] = tree_reduce(terms, combine);
    }
    int level = 0;
#pragma unroll 1
    for (; leaf >> level & 1; ++level) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) acc[i] = combine(acc[i], stack[level][i]);
    }
    if (level == map.log2_leaves) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) stack[level][i] = acc[i];
  }
}

// Reduces the remaining levels: across warps through shared memory, across lanes by shuffles, and
// last within the vector. All threads of the CTA must call it, and each gets its row's result.
template <typename Value, int kWidth, typename Combine>
__device__ __forceinline__ Value cta_reduce(const ThreadMap& map, Combine combine,
                                            Value (&acc)[kWidth]) {
  extern __shared__ uint64_t shared[];
  Value* const exchange = reinterpret_cast<Value*>(shared);
  const unsigned rank = threadIdx.x & (map.size() - 1), lane_stride = 1u << map.log2_lane_stride;
  unsigned half = map.size() / 2;
  const bool spans_warps = half >= max(lane_stride, 32u);
  for (; half >= max(lane_stride, 32u); half /= 2) {
    if (rank >= half && rank < 2 * half) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) exchange[i * blockDim.x + threadIdx.x] = acc[i];
    }
    __syncthreads();
    if (rank < half) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        acc[i] = combine(acc[i], exchange[i * blockDim.x + threadIdx.x + half]);
      }
    }
  }
  for (; half >= lane_stride && rank < 32; half /= 2) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      acc[i] = combine(acc[i], __shfl_xor_sync(kFullMask, acc[i], half));
    }
  }
  const Value total = tree_reduce(acc, combine);
  if (!spans_warps) return total;
  if (rank < lane_stride) exchange[threadIdx.x] = total;
  __syncthreads();
  return exchange[threadIdx.x - rank + (rank & (lane_stride - 1))];
}

}  // namespace pmpp::reduce
