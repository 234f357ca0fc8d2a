// Elements: vectors of them, and conversions that round as torch's do.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace pmpp {

// The widest access a thread makes.
constexpr int kVectorBytes = 16;

// Aligned so that a copy takes the fewest accesses. Its size is a power of two or a multiple of 16.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < kVectorBytes ? sizeof(T) * kCount : kVectorBytes) Vector {
  T values[kCount];

  __host__ __device__ __forceinline__ T& operator[](int index) { return values[index]; }
  __host__ __device__ __forceinline__ const T& operator[](int index) const { return values[index]; }
};

template <int kBytes>
using Unsigned = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;

// The same bits as another type; the lowest ones, if that type is smaller.
template <typename To, typename From>
__host__ __device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) <= sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// An unsigned word whose lowest bits are the value's, and whose others are 0.
template <typename Word, typename From>
__host__ __device__ __forceinline__ Word to_word(const From& from) {
  static_assert(sizeof(From) <= sizeof(Word));
  return bit_cast<Unsigned<sizeof(From)>>(from);
}

// `static_cast`, with 16-bit floats going through fp32 as in torch, and no half operator needed.
template <typename To, typename From>
__host__ __device__ __forceinline__ To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, __half>) {
    return convert<To>(__half2float(value));
  } else if constexpr (std::is_same_v<From, __nv_bfloat16>) {
    return convert<To>(__bfloat162float(value));
  } else if constexpr (std::is_same_v<To, __half>) {
    return __float2half_rn(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, __nv_bfloat16>) {
    return __float2bfloat16_rn(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

// Rounds two values to a 16-bit float type, and packs them into one register.
template <typename Element>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<Element, __half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

}  // namespace pmpp
