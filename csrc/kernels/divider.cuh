// Division by a number known at planning time, as a multiply and a shift.
#pragma once

#include <cstdint>

namespace pmpp {

// Exact for divisors from 1 to 2^31 and dividends under 2^31.
struct Divider {
  uint32_t divisor = 1, multiplier = 1, shift = 0;

  Divider() = default;
  explicit Divider(uint32_t by) : divisor(by) {
    while ((uint64_t{1} << shift) < by) ++shift;
    multiplier = (((uint64_t{1} << shift) - by) << 32) / by + 1;
  }

  __device__ __forceinline__ uint32_t quotient(uint32_t value) const {
    return (__umulhi(value, multiplier) + value) >> shift;
  }

  // Divmod: returns the remainder, and leaves the quotient in `value`.
  __device__ __forceinline__ uint32_t take(uint32_t& value) const {
    const uint32_t rest = quotient(value), digit = value - rest * divisor;
    value = rest;
    return digit;
  }
};

}  // namespace pmpp
