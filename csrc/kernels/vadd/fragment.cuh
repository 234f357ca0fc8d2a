// A fragment is the consecutive elements that a thread loads, adds and stores at once.
#pragma once

#include "../shift.cuh"
#include "arithmetic.cuh"

namespace pmpp::vadd {

// Operands, and every array of strides or offsets, are in this order.
enum Arg { kOut, kA, kB, kNumArgs };

struct Operand {
  void* data;
  // Elements from the first to one past the last. Any of them may be read, since all are storage.
  int span;
  Dtype dtype;
  bool negated, on_host;
};

struct Operands {
  Operand each[kNumArgs];
  AddOp op;
};

enum class Access {
  kAligned,    // Every fragment is an aligned vector, or one broadcast element.
  kUnaligned,  // Fragments follow out's alignment. Inputs may not, and rows end anywhere.
  kScalar,     // A fragment is one element, at any stride.
};

// `Word` holds the widest element. Unless `kMixed`, there is one dtype and no negation.
template <typename Word_, bool kMixed, Access kAccess_>
struct Fragment {
  using Word = Word_;
  static constexpr Access kAccess = kAccess_;
  static constexpr int kSize = kAccess == Access::kScalar ? 1 : kVectorBytes / sizeof(Word);
  using Words = Vector<Word, kSize>;

  // The registers that a load writes. Nothing reads them before `unpack`, so all of a thread's
  // loads are in flight at once. A second write to a register would wait for the first, even if it
  // is predicated off. So unused registers are left unset, and a broadcast has registers of its
  // own.
  struct Loaded {
    uint32_t bits[2 * kVectorBytes / 4];
    uint32_t broadcast[2];
    uint32_t shift = 0;  // Bytes from the aligned address to the fragment's first element.
  };

  // `step` is the stride within the fragment: 1, or 0 to broadcast.
  static __device__ __forceinline__ void load(Loaded& loaded, const Operand& from, int offset,
                                              int step) {
    if (from.on_host) return;
    with_element(from, [&](auto element) {
      using Element = decltype(element);
      constexpr int kBytes = kSize * sizeof(Element);
      const Element* first = static_cast<const Element*>(from.data) + offset;
      if (kSize > 1 && step == 0) return load_bits<sizeof(Element)>(loaded.broadcast, first);
      if (kAccess != Access::kUnaligned) return load_bits<kBytes>(loaded.bits, first);

      const uint32_t shift = reinterpret_cast<uintptr_t>(first) % kBytes;
      const int start = offset - int(shift / sizeof(Element));
      const int end = start + (shift ? 2 * kSize : kSize);
      if (start >= 0 && end <= from.span) {
        const char* aligned = reinterpret_cast<const char*>(first) - shift;
        load_bits<kBytes>(loaded.bits, aligned);
        if (shift) load_bits<kBytes>(loaded.bits + kBytes / 4, aligned + kBytes);
        loaded.shift = shift;
      } else {
        Vector<Element, kSize> elements{};
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (offset + i >= 0 && offset + i < from.span) elements[i] = first[i];
        }
        memcpy(loaded.bits, &elements, kBytes);
      }
    });
  }

  static __device__ __forceinline__ Words unpack(Loaded loaded, const Operand& from, int step) {
    if constexpr (kAccess == Access::kUnaligned)
      drop_bytes<kVectorBytes / 4>(loaded.bits, loaded.shift);
    Words words;
    with_element(from, [&](auto element) {
      using Element = decltype(element);
      if constexpr (kSize > 1) {  // Selects by register, which takes fewer instructions.
#pragma unroll
        for (int i = 0; i < (kSize * sizeof(Element) + 3) / 4; ++i) {
          const uint32_t same =
              splat<sizeof(Element)>(loaded.broadcast[sizeof(Element) == 8 ? i % 2 : 0]);
          loaded.bits[i] = step == 0 ? same : loaded.bits[i];
        }
      }
      const auto elements = bit_cast<Vector<Element, kSize>>(loaded.bits);
#pragma unroll
      for (int i = 0; i < kSize; ++i) words[i] = elements[i];
    });
    return words;
  }

  // Adds the words of one fragment or of several, with any casts and negations.
  template <typename Values>
  static __device__ __forceinline__ Values add(Values a, Values b, const Operands& operands) {
    const auto& [each, op] = operands;
    if constexpr (kMixed) {
      if (each[kA].negated) negate(a, each[kA].dtype);
      if (each[kB].negated) negate(b, each[kB].dtype);
      cast(a, each[kA].dtype, op.dtype, op.rounds_once);
      cast(b, each[kB].dtype, op.dtype, op.rounds_once);
    }
    constexpr int kMinBytes = kMixed ? 1 : sizeof(Word);
    Values result = op.template apply<kMinBytes>(a, b, each[kA].on_host, each[kB].on_host);
    if constexpr (kMixed) {
      cast(result, op.dtype, each[kOut].dtype, op.rounds_once);
      if (each[kOut].negated) negate(result, each[kOut].dtype);
    }
    return result;
  }

  // Stores the elements from `begin` up to `end`. Either bound may lie outside the fragment.
  static __device__ __forceinline__ void store(const Words& words, const Operand& to, int offset,
                                               int begin = 0, int end = kSize) {
    with_element(to, [&](auto element) {
      using Element = decltype(element);
      Element* first = static_cast<Element*>(to.data) + offset;
      Vector<Element, kSize> elements;
#pragma unroll
      for (int i = 0; i < kSize; ++i) elements[i] = words[i];
      if (kAccess != Access::kUnaligned || (begin <= 0 && end >= kSize)) {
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

  // Elements from the last fragment boundary to `offset`.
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
  static __device__ __forceinline__ void load_bits(uint32_t* bits, const void* address) {
    const auto value = *static_cast<const Bits<kBytes>*>(address);
#pragma unroll
    for (int i = 0; i < (kBytes + 3) / 4; ++i) bits[i] = value[i];
  }
};

}  // namespace pmpp::vadd
