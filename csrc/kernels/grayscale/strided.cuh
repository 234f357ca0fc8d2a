// grayscale for any strides and any pair of dtypes, one element to an access.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "../divider.cuh"
#include "../driver.h"
#include "../ptx/pdl.cuh"
#include "pixel.cuh"

namespace pmpp::grayscale {
namespace {

// A launch has under 2^31 pixels, and its axes have at least two each unless there is only one.
constexpr int kMaxAxes = 30;
// More pixels keep more loads in flight, but leave a small image fewer CTAs.
constexpr int kPixelsPerThread = 4;

// In the order of `kOutNames`.
enum class OutType { kUint8, kUint16, kFloat16, kBfloat16, kFloat32, kFloat64 };
constexpr const char* kOutNames[] = {"uint8",    "uint16",  "float16",
                                     "bfloat16", "float32", "float64"};

// Strides and offsets are in elements.
struct Axis {
  Divider size;
  int64_t image_stride, out_stride;
};

template <typename In, typename Real>
struct Params {
  Luma<Real> luma;
  const In* image;
  void* out;
  int64_t colour_offsets[3];
  bool copies;
  OutType out_type;
  uint32_t pixels;
  int rank;
  Axis axes[kMaxAxes];
};

template <typename Out, typename Real>
__device__ __forceinline__ void store_as(void* out, int64_t offset, Real grey) {
  static_cast<Out*>(out)[offset] = saturate_cast<Out>(grey);
}

template <typename Real>
__device__ __forceinline__ void store(OutType type, void* out, int64_t offset, Real grey) {
  switch (type) {
    case OutType::kUint8:
      return store_as<uint8_t>(out, offset, grey);
    case OutType::kUint16:
      return store_as<uint16_t>(out, offset, grey);
    case OutType::kFloat16:
      return store_as<__half>(out, offset, grey);
    case OutType::kBfloat16:
      return store_as<__nv_bfloat16>(out, offset, grey);
    case OutType::kFloat32:
      return store_as<float>(out, offset, grey);
    case OutType::kFloat64:
      return store_as<double>(out, offset, grey);
  }
}

// A CTA takes consecutive pixels in out's order. An index past the end wraps around, so all that a
// thread reads lies in the image, and loads need no mask.
template <typename In, typename Real>
__global__ void strided_kernel(const __grid_constant__ Params<In, Real> p) {
  ptx::pdl_launch_dependents();
  int64_t from[kPixelsPerThread] = {}, to[kPixelsPerThread] = {};
  uint32_t rest[kPixelsPerThread];
  bool stores[kPixelsPerThread];
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    rest[i] = (blockIdx.x * kPixelsPerThread + i) * blockDim.x + threadIdx.x;
    stores[i] = rest[i] < p.pixels;
  }
#pragma unroll 1
  for (int a = 0; a < p.rank; ++a) {
#pragma unroll
    for (int i = 0; i < kPixelsPerThread; ++i) {
      const uint32_t position = p.axes[a].size.take(rest[i]);
      from[i] += position * p.axes[a].image_stride;
      to[i] += position * p.axes[a].out_stride;
    }
  }
  ptx::pdl_wait();
  Real greys[kPixelsPerThread];
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    const Real red = convert<Real>(p.image[from[i] + p.colour_offsets[0]]);
    const Real green = convert<Real>(p.image[from[i] + p.colour_offsets[1]]);
    const Real blue = convert<Real>(p.image[from[i] + p.colour_offsets[2]]);
    greys[i] = p.copies ? red : p.luma.weighted_sum(red, green, blue);
  }
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    if (std::is_integral_v<In> && p.luma.floors) greys[i] = p.luma.level(greys[i]);
    if (stores[i]) store(p.out_type, p.out, to[i], greys[i]);
  }
}

OutType out_type_named(const std::string& name) {
  const auto found = std::find(std::begin(kOutNames), std::end(kOutNames), name);
  if (found == std::end(kOutNames)) throw std::logic_error("pmpp: grayscale cannot write " + name);
  return static_cast<OutType>(found - kOutNames);
}

template <typename In, typename Real>
Step prepare(const Settings& settings) {
  Params<In, Real> params{Luma<Real>(settings)};
  std::copy_n(settings.integers("colour_offsets").begin(), 3, params.colour_offsets);
  params.copies = settings.integer("copies");
  params.out_type = out_type_named(settings.word("out_dtype"));
  const auto image_strides = settings.integers("image_strides");
  const auto out_strides = settings.integers("out_strides");
  params.pixels = 1;
  for (const int64_t size : settings.integers("sizes")) {
    const int a = params.rank++;
    params.axes[a] = {Divider(size), image_strides.at(a), out_strides.at(a)};
    params.pixels *= size;
  }
  const Launcher launch(strided_kernel<In, Real>, settings.integer("blocks"),
                        settings.integer("threads"));
  return [=](const Call& call) {
    auto bound = params;
    bound.image = static_cast<const In*>(call.buffers[0]);
    bound.out = call.buffers[1];
    launch(&bound, call);
  };
}

}  // namespace
}  // namespace pmpp::grayscale
