// A chunk is the run of elements that a thread loads, adds and stores at once.
#pragma once

#include "../shift.cuh"
#include "sum.cuh"

namespace pmpp::vadd {

// Operands, and every array of strides or offsets, are in this order.
enum Role { kOut, kA, kB, kRoles };

struct Operand {
  void* data;
  // Elements from the first to one past the last; all of that is the tensor's storage.
  int span;
  Dtype dtype;
  bool negated, on_host;
};

struct Operands {
  Operand each[kRoles];
  Sum sum;
};

enum class Access {
  kWhole,   // Every chunk is an aligned vector, or one broadcast element.
  kRagged,  // Chunks follow out's alignment: inputs may be shifted, and rows end anywhere.
  kSingle,  // Chunks of one element, at any stride.
};

// `Word` holds the widest element. Unless `kMixed`, there is one dtype and no negation.
template <typename Word_, bool kMixed, Access kAccess_>
struct Chunk {
  using Word = Word_;
  static constexpr Access kAccess = kAccess_;
  static constexpr int kSize = kAccess == Access::kSingle ? 1 : kVectorBytes / sizeof(Word);
  using Words = Vector<Word, kSize>;

  // Memory as it was loaded. Nothing reads it before `unpack`, so all loads are in flight at once.
  // For the same reason, what is not loaded is left unset, and a broadcast has its own registers:
  // a second write to a register waits for the first, even if it is predicated off.
  struct Fetched {
    uint32_t bits[2 * kVectorBytes / 4];
    uint32_t broadcast[2];
    uint32_t shift = 0;  // Bytes before the chunk's first.
  };

  // `step` is the stride within the chunk: 1, or 0 to broadcast.
  static __device__ __forceinline__ void fetch(Fetched& fetched, const Operand& from, int offset,
                                               int step) {
    if (from.on_host) return;
    with_element(from, [&](auto element) {
      using Element = decltype(element);
      constexpr int kBytes = kSize * sizeof(Element);
      const Element* first = static_cast<const Element*>(from.data) + offset;
      if (kSize > 1 && step == 0) return load<sizeof(Element)>(fetched.broadcast, first);
      if (kAccess != Access::kRagged) return load<kBytes>(fetched.bits, first);

      const uint32_t shift = reinterpret_cast<uintptr_t>(first) % kBytes;
      const int start = offset - int(shift / sizeof(Element));
      const int end = start + (shift ? 2 * kSize : kSize);
      if (start >= 0 && end <= from.span) {
        const char* aligned = reinterpret_cast<const char*>(first) - shift;
        load<kBytes>(fetched.bits, aligned);
        if (shift) load<kBytes>(fetched.bits + kBytes / 4, aligned + kBytes);
        fetched.shift = shift;
      } else {
        Vector<Element, kSize> elements{};
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (offset + i >= 0 && offset + i < from.span) elements[i] = first[i];
        }
        memcpy(fetched.bits, &elements, kBytes);
      }
    });
  }

  static __device__ __forceinline__ Words unpack(Fetched fetched, const Operand& from, int step) {
    if constexpr (kAccess == Access::kRagged)
      drop_bytes<kVectorBytes / 4>(fetched.bits, fetched.shift);
    Words words;
    with_element(from, [&](auto element) {
      using Element = decltype(element);
      if constexpr (kSize > 1) {  // Chosen by whole registers, which are fewer than the elements.
#pragma unroll
        for (int i = 0; i < (kSize * sizeof(Element) + 3) / 4; ++i) {
          const uint32_t same =
              repeated<sizeof(Element)>(fetched.broadcast[sizeof(Element) == 8 ? i % 2 : 0]);
          fetched.bits[i] = step == 0 ? same : fetched.bits[i];
        }
      }
      const auto elements = bit_cast<Vector<Element, kSize>>(fetched.bits);
#pragma unroll
      for (int i = 0; i < kSize; ++i) words[i] = elements[i];
    });
    return words;
  }

  // Takes the words of one chunk or of several.
  template <typename Run>
  static __device__ __forceinline__ Run add(Run a, Run b, const Operands& operands) {
    const auto& [each, sum] = operands;
    if constexpr (kMixed) {
      if (each[kA].negated) negate(a, each[kA].dtype);
      if (each[kB].negated) negate(b, each[kB].dtype);
      cast(a, each[kA].dtype, sum.dtype, sum.rounds_once);
      cast(b, each[kB].dtype, sum.dtype, sum.rounds_once);
    }
    constexpr int kMinBytes = kMixed ? 1 : sizeof(Word);
    Run result = sum.template apply<kMinBytes>(a, b, each[kA].on_host, each[kB].on_host);
    if constexpr (kMixed) {
      cast(result, sum.dtype, each[kOut].dtype, sum.rounds_once);
      if (each[kOut].negated) negate(result, each[kOut].dtype);
    }
    return result;
  }

  // Stores the elements from `begin` up to `end`, which may lie outside the chunk.
  static __device__ __forceinline__ void store(const Words& words, const Operand& to, int offset,
                                               int begin = 0, int end = kSize) {
    with_element(to, [&](auto element) {
      using Element = decltype(element);
      Element* first = static_cast<Element*>(to.data) + offset;
      Vector<Element, kSize> elements;
#pragma unroll
      for (int i = 0; i < kSize; ++i) elements[i] = words[i];
      if (kAccess != Access::kRagged || (begin <= 0 && end >= kSize)) {
        using Stored = Bits<sizeof(elements)>;
        *reinterpret_cast<Stored*>(first) = bit_cast<Stored>(elements);
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (i >= begin && i < end) first[i] = elements[i];
        }
      }
    });
  }

  // Elements from the last chunk boundary to `offset`.
  static __device__ __forceinline__ int lead(const Operand& of, int offset) {
    uint32_t index;
    with_element(of, [&](auto element) {
      index = reinterpret_cast<uintptr_t>(of.data) / sizeof(element) + offset;
    });
    return index % kSize;
  }

 private:
  template <int kBytes>
  using Bits = std::conditional_t<(kBytes > 4), Vector<uint32_t, (kBytes + 3) / 4>,
                                  Vector<Unsigned<kBytes>, 1>>;

  // Calls `function` with an unsigned integer as wide as the operand's elements.
  template <typename Function>
  static __device__ __forceinline__ void with_element(const Operand& of, Function function) {
    if constexpr (kMixed) {
      if (of.dtype.bytes == 2) return function(uint16_t{});
      if (of.dtype.bytes == 1) return function(uint8_t{});
      if (sizeof(Word) > 4 && of.dtype.bytes == 4) return function(uint32_t{});
    }
    function(Word{});
  }

  template <int kBytes>
  static __device__ __forceinline__ void load(uint32_t* bits, const void* address) {
    const auto loaded = *static_cast<const Bits<kBytes>*>(address);
#pragma unroll
    for (int i = 0; i < (kBytes + 3) / 4; ++i) bits[i] = loaded[i];
  }
};

}  // namespace pmpp::vadd
