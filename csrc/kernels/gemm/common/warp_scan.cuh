// An inclusive scan over the lanes of a warp.
#pragma once

namespace pmpp::gemm {

template <typename Combine>
__device__ __forceinline__ int warp_scan(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, other);
  }
  return value;
}

}  // namespace pmpp::gemm
