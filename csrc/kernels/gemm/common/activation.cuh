// Activations in fp32. Every rounding is spelled out, so that each kernel gives the same bits.
#pragma once

#include <cstdint>

#include "../../ptx/approximate.cuh"

namespace pmpp::gemm {

// In the order of ACTIVATIONS in the planner.
enum class Activation {
  kNone,
  kRelu,
  kGelu,
  kGeluTanh,
  kSilu,
  // These have the bits of torch's separate ops on 16-bit tensors. They round their input, apply
  // torch's own formula, and round its result.
  kStepwiseIdentity,
  kStepwiseRelu,
  kStepwiseGelu,
  kStepwiseGeluTanh,
  kStepwiseSilu,
};

__device__ __forceinline__ bool is_stepwise(Activation activation) {
  return activation >= Activation::kStepwiseIdentity;
}

constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float relu(float x) { return x < 0.f ? 0.f : x; }

// x Φ(x) in half the instructions of erff, whose cost shows even when the epilogue overlaps the
// MMAs. The polynomial is a minimax fit of log2 Φ(-|x|) that adds under 5e-7 to the result's error;
// at the clamp it is low enough for the tail to flush to zero.
__device__ __forceinline__ float gelu(float x) {
  const float t = fminf(fabsf(x), 14.9f);
  float log_tail = fmaf(2.7e-05f, t, -0.000696336094f);
  log_tail = fmaf(log_tail, t, 0.00779269123f);
  log_tail = fmaf(log_tail, t, -0.0529245026f);
  log_tail = fmaf(log_tail, t, -0.459131807f);
  log_tail = fmaf(log_tail, t, -1.15110016f);
  const float tail = ptx::exp2(fmaf(log_tail, t, -1.f));
  return __fmul_rn(x, fabsf(__fsub_rn(x > 0.f ? 1.f : 0.f, tail)));
}

// x / (1 + 2^exponent)
__device__ __forceinline__ float times_sigmoid(float x, float exponent) {
  return __fmul_rn(x, ptx::reciprocal(__fadd_rn(1.f, ptx::exp2(exponent))));
}

__device__ __forceinline__ float silu(float x) { return times_sigmoid(x, __fmul_rn(x, -kLog2E)); }

// (1 + tanh(u)) / 2 is the logistic function of 2u.
__device__ __forceinline__ float gelu_tanh(float x) {
  constexpr float kLinear = -2 * 0.797884561f * kLog2E, kCubic = 0.044715f * kLinear;
  return times_sigmoid(x, __fmul_rn(x, fmaf(__fmul_rn(x, x), kCubic, kLinear)));
}

__device__ __forceinline__ float torch_relu(float x) { return x <= 0.f ? 0.f : x; }

__device__ __forceinline__ float torch_gelu(float x) {
  return __fmul_rn(__fmul_rn(x, 0.5f), __fadd_rn(1.f, erff(__fmul_rn(x, 0.70710678f))));
}

__device__ __forceinline__ float torch_gelu_tanh(float x) {
  const float cube = __fmul_rn(__fmul_rn(x, x), x);
  const float inner = __fmul_rn(0.7978845608f, fmaf(0.044715f, cube, x));
  return __fmul_rn(__fmul_rn(0.5f, x), __fadd_rn(1.f, tanhf(inner)));
}

// x / (1 + expf(-x)) for a 16-bit x. One Newton step stands in for the IEEE division, whose slow
// path would put a branch between any two values. Both terms are quartered, which keeps the
// reciprocal normal. The step is skipped where it would lose an infinity or the sign of a zero.
__device__ __forceinline__ float torch_silu(float x) {
  const float dividend = __fmul_rn(x, 0.25f), divisor = fmaf(expf(-x), 0.25f, 0.25f);
  const float reciprocal = ptx::reciprocal(divisor), quotient = __fmul_rn(dividend, reciprocal);
  const float remainder = fmaf(-divisor, quotient, dividend);
  return fabsf(remainder) > 0.f ? fmaf(remainder, reciprocal, quotient) : quotient;
}

// Rounds each value to a 16-bit format.
template <typename Format, int kCount>
__device__ __forceinline__ void round_to(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 pair = Format::unpack(Format::pack(values[i], values[(i + 1) % kCount]));
    values[(i + 1) % kCount] = pair.y, values[i] = pair.x;
  }
}

// torch's formulas are long, so the loop over the values stays rolled. Registers have no run-time
// index, so each iteration takes pairs from the front of a queue, and puts the results at its end.
template <typename Format, int kCount>
__device__ __forceinline__ void activate_stepwise(float (&values)[kCount], Activation activation) {
  constexpr int kPairs = (kCount + 1) / 2, kAtOnce = kPairs > 16 ? 8 : kPairs > 4 ? 4 : kPairs;
  static_assert(kPairs % kAtOnce == 0);
  uint32_t queue[kPairs];
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    queue[i / 2] = Format::pack(values[i], values[(i + 1) % kCount]);
  }
  const auto apply = [&](auto function) {
#pragma unroll 1
    for (int done = 0; done < kPairs; done += kAtOnce) {
      uint32_t results[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float2 pair = Format::unpack(queue[i]);
        results[i] = Format::pack(function(pair.x), function(pair.y));
      }
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        queue[i] = i + kAtOnce < kPairs ? queue[(i + kAtOnce) % kPairs] : results[i % kAtOnce];
      }
    }
  };
  if (activation == Activation::kStepwiseRelu) apply([](float x) { return torch_relu(x); });
  if (activation == Activation::kStepwiseGelu) apply([](float x) { return torch_gelu(x); });
  if (activation == Activation::kStepwiseGeluTanh)
    apply([](float x) { return torch_gelu_tanh(x); });
  if (activation == Activation::kStepwiseSilu) apply([](float x) { return torch_silu(x); });
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 pair = Format::unpack(queue[i / 2]);
    values[(i + 1) % kCount] = pair.y, values[i] = pair.x;
  }
}

// Kernels whose threads hold few values run for about a microsecond. They call this, so that their
// plain path does not have to jump over its code and miss the instruction cache.
template <typename Format>
__device__ __noinline__ float stepwise_out_of_line(float value, Activation activation) {
  float values[] = {value};
  activate_stepwise<Format>(values, activation);
  return values[0];
}

template <typename Format, bool kMayBeStepwise = Format::kIs16Bit, int kCount>
__device__ __forceinline__ void activate(float (&values)[kCount], Activation activation) {
  if constexpr (kMayBeStepwise) {
    if (__builtin_expect(is_stepwise(activation), false)) {
      if constexpr (kCount > 4) {
        activate_stepwise<Format>(values, activation);
      } else {
#pragma unroll
        for (float& x : values) x = stepwise_out_of_line<Format>(x, activation);
      }
      return;
    }
  }
  const auto apply = [&](auto function) {
#pragma unroll
    for (float& x : values) x = function(x);
  };
  if (activation == Activation::kRelu) apply([](float x) { return relu(x); });
  if (activation == Activation::kGelu) apply([](float x) { return gelu(x); });
  if (activation == Activation::kGeluTanh) apply([](float x) { return gelu_tanh(x); });
  if (activation == Activation::kSilu) apply([](float x) { return silu(x); });
}

}  // namespace pmpp::gemm
