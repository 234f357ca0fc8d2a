// Empty asm statements that tell the compiler where a value is computed and how long it lives.
#pragma once

namespace pmpp::ptx {

// The compiler must have `values` in registers here, and knows nothing about them afterwards. So it
// can neither delay their computation nor move a use above this point, such as above a wgmma wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <typename Word, int kCount>
__device__ __forceinline__ void pin(Word (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

__device__ __forceinline__ void pin(char*& address) { asm volatile("" : "+l"(address)::"memory"); }

template <typename... Words>
__device__ __forceinline__ void pin_each(Words&... values) {
  const auto one = [](int& value) { asm volatile("" : "+r"(value)::"memory"); };
  (one(values), ...);
}

// Ends the live range of `values`, before a wgmma that overwrites them.
template <int kCount>
__device__ __forceinline__ void undefine(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "=f"(values[i]));
}

// A move that the compiler neither merges with another nor turns into a select.
__device__ __forceinline__ float opaque_copy(float value) {
  asm volatile("mov.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace pmpp::ptx
