// Moves bytes that were loaded as aligned vectors into place, in registers.
#pragma once

#include <cstdint>

namespace pmpp {

// Drops the first `bytes` of `words`, which is less than their last vector of `kVector` words.
// Registers have no run-time index, so whole words move by one bit of `bytes` at a time.
template <int kVector, int kWords>
__device__ __forceinline__ void drop_bytes(uint32_t (&words)[kWords], uint32_t bytes) {
  constexpr int kKept = kWords - kVector;
#pragma unroll
  for (int by = kVector / 2; by > 0; by /= 2) {
#pragma unroll
    for (int i = 0; i < kKept + by; ++i) {
      const uint32_t kept = words[i], moved = words[i + by];
      words[i] = bytes & 4 * by ? moved : kept;
    }
  }
#pragma unroll
  for (int i = 0; i < kKept; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * bytes);
}

}  // namespace pmpp
