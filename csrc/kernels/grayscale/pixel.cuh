// The arithmetic on one pixel, which every grayscale kernel shares so that all give the same bits.
#pragma once

#include "../element.cuh"
#include "../step.h"

namespace pmpp::grayscale {

// Adding this to a small positive float leaves the nearest integer in the low bits of the sum.
constexpr float kIntegerBias = 0x1p23f;

// The weights and the rounding of the grey level, as `Luma` in problems/grayscale.py. `Real` is the
// precision of the sum.
template <typename Real>
struct Luma {
  Real red, green, blue, floor_bias;
  bool floors;

  explicit Luma(const Settings& settings) {
    const auto weights = settings.reals("weights");
    red = weights.at(0), green = weights.at(1), blue = weights.at(2);
    floor_bias = settings.reals("floor_bias").at(0);
    floors = settings.integer("floors");
  }

  __device__ __forceinline__ Real weighted_sum(Real r, Real g, Real b) const {
    return fma(b, blue, fma(g, green, r * red));
  }

  // Rounds to an integer level as the chosen library does. It applies only if `floors`.
  __device__ __forceinline__ Real level(Real grey) const { return floor(grey + floor_bias); }
};

// Integers round to nearest even and saturate, and NaN becomes 0.
template <typename Out, typename Real>
__device__ __forceinline__ Out saturate_cast(Real grey) {
  if constexpr (std::is_integral_v<Out>) {
    const Real clamped = fmin(fmax(grey, Real{0}), Real{static_cast<Out>(-1)});
    if constexpr (std::is_same_v<Real, float>) {
      return static_cast<Out>(__float_as_uint(clamped + kIntegerBias));
    } else {
      return static_cast<Out>(rint(clamped));
    }
  } else {
    return convert<Out>(grey);
  }
}

}  // namespace pmpp::grayscale
