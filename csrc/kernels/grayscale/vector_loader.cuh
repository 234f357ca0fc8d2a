// Loads a thread's consecutive image bytes as aligned vectors, whatever their own alignment.
#pragma once

#include "../shift.cuh"
#include "pixel.cuh"

namespace pmpp::grayscale {

// The addresses from the image's first element to just past its last. No load leaves them.
struct Bounds {
  const uint8_t *begin, *end;
};

// The vector at `address`, with zeros outside bytes `begin` to `end`. It is not inlined, since only
// the threads at the image's two ends call it.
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

// `kVectors` vectors of `kWords` 32-bit words. A misaligned address takes one more load, and the
// words are then shifted into place in registers.
// With `kAligned`, the caller knows that they are aligned and inside the image.
template <int kWords, int kVectors, bool kAligned>
class VectorLoader {
 public:
  __device__ __forceinline__ void locate(const void* start) {
    shift_ = kAligned ? 0 : reinterpret_cast<uintptr_t>(start) % kBytes;
    first_ = static_cast<const uint8_t*>(start) - shift_;
  }

  __device__ __forceinline__ void load(Bounds bounds) {
    if (kAligned || __builtin_expect(inside(bounds), true)) {
      const auto* vectors = reinterpret_cast<const Words*>(first_);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) put(v, vectors[v]);
      if (shift_) put(kVectors, vectors[kVectors]);
    } else {
      const int begin = clamped_offset(bounds.begin), end = clamped_offset(bounds.end);
#pragma unroll
      for (int v = 0; v <= kVectors; ++v) {
        put(v, load_clipped<kWords>(first_ + v * kBytes, begin - v * kBytes, end - v * kBytes));
      }
    }
  }

  // This is separate from `load`, so that all of a thread's loads are in flight before it waits.
  __device__ __forceinline__ void align() {
    if (shift_) drop_bytes<kWords>(words_, shift_);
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

  __device__ __forceinline__ bool inside(Bounds bounds) const {
    return first_ >= bounds.begin && first_ + (kVectors + (shift_ != 0)) * kBytes <= bounds.end;
  }

  // Where `address` lies among the bytes that `load` may read, or the nearer end of them.
  __device__ __forceinline__ int clamped_offset(const uint8_t* address) const {
    const int64_t offset = address - first_;
    return offset < 0 ? 0 : offset < sizeof(words_) ? offset : sizeof(words_);
  }

  __device__ __forceinline__ void put(int vector, Words loaded) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[vector * kWords + i] = loaded[i];
  }

  const uint8_t* first_;
  uint32_t shift_;
  uint32_t words_[(kVectors + 1) * kWords];
};

}  // namespace pmpp::grayscale
