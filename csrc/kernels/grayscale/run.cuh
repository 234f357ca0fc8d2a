// A thread's run of consecutive image bytes, read as aligned vectors wherever it starts.
#pragma once

#include "../shift.cuh"
#include "pixel.cuh"

namespace pmpp::grayscale {

// The addresses from the image's first element to just past its last. No load leaves them.
struct Span {
  const uint8_t *begin, *end;
};

// The vector at `address`, with zeros outside bytes `begin` to `end`. Few threads need it.
template <int kWords>
__device__ __noinline__ Vector<uint32_t, kWords> load_clipped(const uint8_t* address, int begin,
                                                              int end) {
  Vector<uint32_t, kWords> words = {};
#pragma unroll
  for (int i = 0; i < 4 * kWords; ++i) {
    if (i >= begin && i < end) words[i / 4] |= uint32_t{address[i]} << 8 * (i % 4);
  }
  return words;
}

// `kVectors` vectors of `kWords` 32-bit words. A misaligned run takes one more load, and is then
// shifted into place in registers.
template <int kWords, int kVectors>
class Run {
 public:
  __device__ __forceinline__ void locate(const void* start) {
    skew_ = reinterpret_cast<uintptr_t>(start) % kBytes;
    first_ = static_cast<const uint8_t*>(start) - skew_;
  }

  __device__ __forceinline__ void load(Span span) {
    if (__builtin_expect(inside(span), true)) {
      const auto* vectors = reinterpret_cast<const Words*>(first_);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) put(v, vectors[v]);
      if (skew_) put(kVectors, vectors[kVectors]);
    } else {
      const int begin = place_of(span.begin), end = place_of(span.end);
#pragma unroll
      for (int v = 0; v <= kVectors; ++v) {
        put(v, load_clipped<kWords>(first_ + v * kBytes, begin - v * kBytes, end - v * kBytes));
      }
    }
  }

  // Apart from `load`, so that all of a thread's loads are in flight before it waits for one.
  __device__ __forceinline__ void align() {
    if (skew_) drop_bytes<kWords>(words_, skew_);
  }

  template <typename T>
  __device__ __forceinline__ float element(int index) const {
    const int word = index * sizeof(T) / 4, byte = index * sizeof(T) % 4;
    if constexpr (std::is_integral_v<T>) {
      // One byte permute and one add: the conversion instruction cannot keep up with memory.
      const int selector = (sizeof(T) == 1 ? 0x7440 : 0x7410 + 0x10 * byte) + byte;
      const uint32_t biased = __byte_perm(words_[word], __float_as_uint(kIntegerBias), selector);
      return __uint_as_float(biased) - kIntegerBias;
    } else {
      return convert<float>(bit_cast<T>(words_[word] >> 8 * byte));
    }
  }

 private:
  using Words = Vector<uint32_t, kWords>;
  static constexpr int kBytes = sizeof(Words);

  __device__ __forceinline__ bool inside(Span span) const {
    return first_ >= span.begin && first_ + (kVectors + (skew_ != 0)) * kBytes <= span.end;
  }

  // Where `address` lies among the bytes that `load` may read, or the nearer end of them.
  __device__ __forceinline__ int place_of(const uint8_t* address) const {
    const int64_t place = address - first_;
    return place < 0 ? 0 : place < sizeof(words_) ? place : sizeof(words_);
  }

  __device__ __forceinline__ void put(int vector, Words loaded) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[vector * kWords + i] = loaded[i];
  }

  const uint8_t* first_;
  uint32_t skew_;
  uint32_t words_[(kVectors + 1) * kWords];
};

}  // namespace pmpp::grayscale
