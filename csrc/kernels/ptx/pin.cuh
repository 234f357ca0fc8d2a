// Statements that tell the compiler where a value is made and how long it lives.
#pragma once

namespace pmpp::ptx {

// Stops the compiler from moving a use of `values` across this point, such as above a wait.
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

// Tells the compiler that `values` need not be kept, before a product that overwrites them.
template <int kCount>
__device__ __forceinline__ void undefine(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "=f"(values[i]));
}

// A move that the compiler neither merges with another nor turns into a select.
__device__ __forceinline__ float copy_of(float value) {
  asm volatile("mov.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace pmpp::ptx
