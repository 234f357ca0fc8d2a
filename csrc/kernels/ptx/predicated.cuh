// Global loads and stores of 2 or 4 bytes that take place if `index < bound`. Around a load under
// an `if`, the compiler rebuilds the address from its parts, which takes three times as long.
#pragma once

#include <cstdint>

namespace pmpp::ptx {

// The bits of the element, or else `bits`.
template <int kBytes>
__device__ __forceinline__ uint32_t load_if_less(int index, int bound, uintptr_t from,
                                                 uint32_t bits) {
  asm volatile("{ .reg .pred p; setp.lt.s32 p, %1, %2; @p ld.global.u%4 %0, [%3]; }"
               : "+r"(bits)
               : "r"(index), "r"(bound), "l"(from), "n"(8 * kBytes));
  return bits;
}

template <int kBytes>
__device__ __forceinline__ void store_if_less(int index, int bound, uintptr_t to, uint32_t bits) {
  asm volatile("{ .reg .pred p; setp.lt.s32 p, %1, %2; @p st.global.u%4 [%3], %0; }" ::"r"(bits),
               "r"(index), "r"(bound), "l"(to), "n"(8 * kBytes));
}

}  // namespace pmpp::ptx
