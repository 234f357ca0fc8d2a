// The order of every sum: pad a row with zeros to a power of two, add its upper half to its lower
// half, and repeat. A node of this tree holds the terms whose indices agree in their lowest bits.
// Shifting the row only swaps the children of nodes, and addition commutes. So zeros on either side
// change no bit, nor does an address that is not aligned, nor does the number of threads. Several
// axes are each padded and folded in this way, the first axis first.
#pragma once

#include "reader.cuh"

namespace pmpp::reduce {

struct Add {
  // The intrinsic is never contracted with a product, which would round differently.
  __device__ __forceinline__ float operator()(float a, float b) const { return __fadd_rn(a, b); }
  __device__ __forceinline__ int64_t operator()(int64_t a, int64_t b) const { return a + b; }
};

struct Max {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Folds `values` in halves until `kKept` are left.
template <int kKept, int kLeft = 0, typename Value, int kCount, typename Combine>
__device__ __forceinline__ void fold(Value (&values)[kCount], Combine combine) {
  if constexpr (constexpr int kHalf = (kLeft ? kLeft : kCount) / 2; kHalf >= kKept) {
#pragma unroll
    for (int i = 0; i < kHalf; ++i) values[i] = combine(values[i], values[i + kHalf]);
    fold<kKept, kHalf>(values, combine);
  }
}

constexpr int kMaxLog2Leaves = 20;

// Sums the levels of the tree that lie within one thread, separately for each element of its
// vectors. `sum_leaf(leaf)` sets `acc` to the sums of one leaf.
template <typename Reader, typename SumLeaf>
__device__ __forceinline__ void thread_sum(const Reader& reader, float fill,
                                           float (&acc)[Reader::kWidth], SumLeaf sum_leaf) {
  // One finished subtree for each level, until its sibling is done.
  Vector<float, Reader::kWidth> stack[kMaxLog2Leaves];
  const int log2_leaves = 31 - __clz(reader.layout.map.leaves);
  // With their bits reversed, leaves come in the tree's order, and siblings are consecutive.
#pragma unroll 1
  for (unsigned leaf = 0;; ++leaf) {
    sum_leaf(reader.load(uint64_t{__brev(leaf)} >> (32 - log2_leaves), fill));
    int level = 0;
#pragma unroll 1
    for (; leaf >> level & 1; ++level) {
#pragma unroll
      for (int i = 0; i < Reader::kWidth; ++i) acc[i] = Add{}(acc[i], stack[level][i]);
    }
    if (level == log2_leaves) return;
#pragma unroll
    for (int i = 0; i < Reader::kWidth; ++i) stack[level][i] = acc[i];
  }
}

// Reduces the remaining levels: across warps through shared memory, across lanes by shuffles, and
// last within a vector that lies along a row. All threads of the CTA must call it, and each gets
// the results of its rows in the first `kRows` places of `acc`.
template <int kRows, typename Value, int kCount, typename Combine>
__device__ __forceinline__ void cta_reduce(const ThreadMap& map, Combine combine,
                                           Value (&acc)[kCount]) {
  extern __shared__ uint64_t shared[];
  Value* const exchange = reinterpret_cast<Value*>(shared) + threadIdx.x;
  const unsigned rank = threadIdx.x & (map.size() - 1), lane_stride = 1u << map.log2_lane_stride;
  unsigned half = map.size() / 2;
  const bool spans_warps = half >= max(lane_stride, 32u);
  if (spans_warps) __syncthreads();  // Others may still be reading the last call's results.
  for (; half >= max(lane_stride, 32u); half /= 2) {
    if (rank >= half && rank < 2 * half) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) exchange[i * blockDim.x] = acc[i];
    }
    __syncthreads();
    if (rank < half) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) acc[i] = combine(acc[i], exchange[i * blockDim.x + half]);
    }
  }
  for (; half >= lane_stride && rank < 32; half /= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      acc[i] = combine(acc[i], __shfl_xor_sync(kFullMask, acc[i], half));
    }
  }
  fold<kRows>(acc, combine);
  if (!spans_warps) return;
  if (rank < lane_stride) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) exchange[r * blockDim.x] = acc[r];
  }
  __syncthreads();
  const Value* const results = exchange - (rank & ~(lane_stride - 1));
#pragma unroll
  for (int r = 0; r < kRows; ++r) acc[r] = results[r * blockDim.x];
}

// Each row's largest value, or largest magnitude. NaN counts as infinity.
template <bool kOfMagnitudes, typename Reader>
__device__ __forceinline__ void row_max(const Reader& reader, float (&largest)[Reader::kRows]) {
  constexpr float kLowest = kOfMagnitudes ? 0.0f : -kInfinity;
#pragma unroll
  for (float& each : largest) each = kLowest;
  reader.for_each_value(false, kLowest, [&](float value, int r) {
    largest[r] = fmaxf(largest[r], fminf(kOfMagnitudes ? fabsf(value) : value, kInfinity));
  });
  cta_reduce<Reader::kRows>(reader.layout.map, Max{}, largest);
}

}  // namespace pmpp::reduce
