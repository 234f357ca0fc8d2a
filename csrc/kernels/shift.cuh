// Moves bytes that were loaded as aligned vectors into place, in registers.
#pragma once

#include <cstdint>

namespace pmpp {

// Shifts `words` down by `bytes`, which is less than one vector of `kVector` words. Registers have
// no run-time index, so this is a barrel shifter: each bit of `bytes` selects one fixed move. It is
// a recursion because nvcc leaves such a loop rolled, which puts `words` in local memory.
template <int kVector, int kBy = kVector / 2, int kWords>
__device__ __forceinline__ void drop_bytes(uint32_t (&words)[kWords], uint32_t bytes) {
#pragma unroll
  for (int i = 0; i < kWords - kVector + kBy; ++i) {
    if constexpr (kBy > 0) {
      const uint32_t kept = words[i], moved = words[i + kBy];
      words[i] = bytes & 4 * kBy ? moved : kept;
    } else {
      words[i] = __funnelshift_r(words[i], words[i + 1], 8 * bytes);
    }
  }
  if constexpr (kBy > 0) drop_bytes<kVector, kBy / 2>(words, bytes);
}

}  // namespace pmpp
