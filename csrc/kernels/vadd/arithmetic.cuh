// The arithmetic of vadd. Elements are held in unsigned words, and their dtype is a run-time value.
// A branch that is uniform over the grid costs little, while a kernel for each mix of dtypes would
// take too long to compile.
#pragma once

#include <cmath>

#include "../element.cuh"

namespace pmpp::vadd {

// With a size in bytes, a kind names a dtype.
enum class Kind : uint32_t { kFloat, kBFloat, kSigned, kUnsigned, kBool };

struct Dtype {
  Kind kind;
  uint32_t bytes;

  __host__ __device__ bool is_floating() const { return kind <= Kind::kBFloat; }
};

// Replaces each word by `function` of its lowest bits, read as a `From`.
template <typename From, typename Word, int kCount, typename Function>
__host__ __device__ __forceinline__ void transform(Vector<Word, kCount>& words, Function function) {
  if constexpr (sizeof(From) <= sizeof(Word) && sizeof(function(From{})) <= sizeof(Word)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) words[i] = to_word<Word>(function(bit_cast<From>(words[i])));
  }
}

template <typename To, typename From, typename Words>
__host__ __device__ __forceinline__ void convert_each(Words& words) {
  transform<From>(words, [](From value) { return convert<To>(value); });
}

template <typename Word, int kCount>
__host__ __device__ __forceinline__ void negate(Vector<Word, kCount>& words, Dtype dtype) {
  const Word sign = Word{1} << (8 * dtype.bytes - 1);
  if (dtype.is_floating()) {
    transform<Word>(words, [=](Word word) { return word ^ sign; });
  } else {
    transform<Word>(words, [](Word word) { return Word{0} - word; });
  }
}

// Truncates, and sets the last bit if that is inexact. Rounding the result to a 16-bit float then
// gives what rounding `value` would.
__host__ __device__ __forceinline__ float round_to_odd(double value) {
  const float nearest = value;
  const bool above = fabs(double{nearest}) > fabs(value);
  const bool below = fabs(double{nearest}) < fabs(value);
  return bit_cast<float>((bit_cast<uint32_t>(nearest) - above) | (above || below));
}

// Casts as torch does. Type promotion never leads from a float to an integer, or to bool.
template <typename Word, int kCount>
__host__ __device__ __forceinline__ void cast(Vector<Word, kCount>& words, Dtype from, Dtype to,
                                              bool rounds_once) {
  using Signed = std::make_signed_t<Word>;
  if (from.kind == to.kind && from.bytes == to.bytes) return;
  const bool to_double = sizeof(Word) == 8 && to.bytes == 8;

  if (from.is_floating()) {
    if (from.kind == Kind::kBFloat) {
      convert_each<float, __nv_bfloat16>(words);
    } else if (from.bytes == 2) {
      convert_each<float, __half>(words);
    } else if (from.bytes == 8 && rounds_once) {
      transform<double>(words, [](double value) { return round_to_odd(value); });
    } else if (from.bytes == 8) {
      convert_each<float, double>(words);
    }
    if (to_double) convert_each<double, float>(words);
  } else {
    const int spare = 8 * (sizeof(Word) - from.bytes);
    if (from.kind == Kind::kSigned) {
      transform<Word>(words, [=](Word word) { return Signed(word << spare) >> spare; });
    } else if (from.kind == Kind::kUnsigned) {
      transform<Word>(words, [=](Word word) { return word << spare >> spare; });
    } else {
      transform<Word>(words, [](Word word) { return word != 0; });
    }
    if (!to.is_floating()) return;
    if (from.kind == Kind::kSigned) {
      to_double ? convert_each<double, Signed>(words) : convert_each<float, Signed>(words);
    } else {
      to_double ? convert_each<double, Word>(words) : convert_each<float, Word>(words);
    }
  }

  if (to.kind == Kind::kBFloat) {
    convert_each<__nv_bfloat16, float>(words);
  } else if (to.bytes == 2) {
    convert_each<__half, float>(words);
  }
}

// A register full of copies of the lowest `kBytes` of `bits`.
template <int kBytes>
__device__ __forceinline__ uint32_t splat(uint32_t bits) {
  return kBytes < 4 ? __byte_perm(bits, 0, kBytes == 1 ? 0 : 0x1010) : bits;
}

// `a + alpha * b` in one dtype. 16-bit floats are added in fp32, so for them `alpha` and
// `host_value` hold the bits of an fp32.
struct AddOp {
  uint64_t alpha;
  // The value of an operand on the host, which torch does not round to a 16-bit float first.
  uint64_t host_value;
  Dtype dtype;
  bool rounds_once = false;  // as in `VaddProblem`

  // Floats narrower than `kMinBytes` cannot occur, and get no code.
  template <int kMinBytes, typename Word, int kCount>
  __device__ __forceinline__ Vector<Word, kCount> apply(const Vector<Word, kCount>& a,
                                                        const Vector<Word, kCount>& b,
                                                        bool a_on_host, bool b_on_host) const {
    if constexpr (sizeof(Word) == 1 && kCount % 4 == 0) {
      using Packed = Vector<uint32_t, kCount / 4>;
      return bit_cast<Vector<Word, kCount>>(
          add_bytes(bit_cast<Packed>(a), bit_cast<Packed>(b), a_on_host, b_on_host));
    }
    Vector<Word, kCount> sum;
    const auto add = [&](auto element, auto math, auto function) {
      using Element = decltype(element);
      using Math = decltype(math);
      const Math scale = bit_cast<Math>(alpha), host = bit_cast<Math>(host_value);
      const auto add_all = [&](bool x_on_host, bool y_on_host) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const Math x = x_on_host ? host : convert<Math>(bit_cast<Element>(a[i]));
          const Math y = y_on_host ? host : convert<Math>(bit_cast<Element>(b[i]));
          sum[i] = to_word<Word>(convert<Element>(function(x, scale, y)));
        }
      };
      // With 16-bit elements, a select for each would cost as much as its add. So the usual case,
      // with no operand on the host, gets its own code.
      sizeof(Word) == 2 && !a_on_host && !b_on_host ? add_all(false, false)
                                                    : add_all(a_on_host, b_on_host);
      return sum;
    };
    // One rounding, as in torch's kernel, where nvcc contracts the expression.
    const auto fused = [](auto x, auto scale, auto y) { return std::fma(scale, y, x); };
    const auto is = [&](Kind kind, uint32_t bytes) {
      return dtype.kind == kind && (kMinBytes == sizeof(Word) || dtype.bytes == bytes);
    };

    if constexpr (kMinBytes <= 2 && sizeof(Word) >= 2) {
      if (is(Kind::kFloat, 2)) return add(__half{}, float{}, fused);
      if (is(Kind::kBFloat, 2)) return add(__nv_bfloat16{}, float{}, fused);
    }
    if constexpr (kMinBytes <= 4 && sizeof(Word) >= 4) {
      if (is(Kind::kFloat, 4)) return add(float{}, float{}, fused);
    }
    if constexpr (sizeof(Word) == 8) {
      if (is(Kind::kFloat, 8)) return add(double{}, double{}, fused);
    }
    if constexpr (kMinBytes == 1) {
      if (dtype.kind == Kind::kBool) {
        return add(Word{}, Word{}, [](Word x, Word scale, Word y) { return x || (scale && y); });
      }
    }
    // Wrapping arithmetic gives the right low bits for every narrower integer, signed or not.
    return add(Word{}, Word{}, [](Word x, Word scale, Word y) { return x + 1u * scale * y; });
  }

 private:
  // Adds four bytes in each register. The even and the odd bytes are spread into 16-bit halves, so
  // that no product carries into its neighbour.
  template <int kCount>
  __device__ __forceinline__ Vector<uint32_t, kCount> add_bytes(Vector<uint32_t, kCount> a,
                                                                const Vector<uint32_t, kCount>& b,
                                                                bool a_on_host,
                                                                bool b_on_host) const {
    const uint32_t scale = alpha & 0xff, host = splat<1>(host_value);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t x = a_on_host ? host : a[i], y = b_on_host ? host : b[i];
      const auto half = [&](uint32_t pick) {
        return __byte_perm(x, 0, pick) + scale * __byte_perm(y, 0, pick);
      };
      constexpr uint32_t kOnes = 0x01010101, kLow = 0x7f * kOnes;
      const uint32_t either = scale ? x | y : x;
      a[i] = dtype.kind == Kind::kBool ? (either | ((either & kLow) + kLow)) >> 7 & kOnes
                                       : __byte_perm(half(0x4240), half(0x4341), 0x6240);
    }
    return a;
  }
};

}  // namespace pmpp::vadd
