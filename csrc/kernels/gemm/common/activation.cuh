// Activations in fp32. Every rounding is spelled out, so that each kernel gives the same bits.
#pragma once

#include "../../ptx/approximate.cuh"

namespace pmpp::gemm {

// In the order of ACTIVATIONS in the planner.
enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kSilu };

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

template <int kCount>
__device__ __forceinline__ void activate(float (&values)[kCount], Activation activation) {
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
