// grayscale for any strides and any pair of dtypes, one element to an access.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "../divider.cuh"
#include "../driver.h"
#include "../ptx/pdl.cuh"
#include "pixel.cuh"

namespace pmpp::grayscale {

extern __shared__ double smem[];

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
  Divider count;  // Of pixels, or of tiles.
  int64_t image_stride, out_stride;
};

struct Layout {
  uint32_t pixels;
  int rank;
  // If `transposed`, the first two axes are `width` by `height`, in tiles of 2^log2_x by 2^log2_y.
  bool transposed;
  uint32_t width, height;
  int log2_x, log2_y;
  Axis axes[kMaxAxes];
};

template <typename In, typename Real>
struct Params {
  Luma<Real> luma;
  const In* image;
  void* out;
  int64_t colour_offsets[3];
  bool copies;
  OutType out_type;
  Layout layout;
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

// Where a thread reads and writes. All that it reads lies in the image, so loads need no mask.
struct Offsets {
  int64_t from[kPixelsPerThread], to[kPixelsPerThread];
  bool stores[kPixelsPerThread];
};

// The index in its CTA of the thread's pixel `i`.
__device__ __forceinline__ uint32_t index_in_cta(int i) { return threadIdx.x + i * blockDim.x; }

// A CTA takes consecutive pixels in out's order. An index past the end wraps around.
__device__ __forceinline__ Offsets linear_offsets(const Layout& layout) {
  Offsets offsets{};
  uint32_t rest[kPixelsPerThread];
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    rest[i] = blockIdx.x * blockDim.x * kPixelsPerThread + index_in_cta(i);
    offsets.stores[i] = rest[i] < layout.pixels;
  }
#pragma unroll 1
  for (int a = 0; a < layout.rank; ++a) {
#pragma unroll
    for (int i = 0; i < kPixelsPerThread; ++i) {
      const uint32_t position = layout.axes[a].count.take(rest[i]);
      offsets.from[i] += position * layout.axes[a].image_stride;
      offsets.to[i] += position * layout.axes[a].out_stride;
    }
  }
  return offsets;
}

// A CTA takes a tile of the first two axes, which it reads by columns and writes by rows.
__device__ __forceinline__ Offsets tiled_offsets(const Layout& layout) {
  const Axis &x_axis = layout.axes[0], &y_axis = layout.axes[1];
  uint32_t rest = blockIdx.x;
  const uint32_t left = x_axis.count.take(rest) << layout.log2_x;
  const uint32_t top = y_axis.count.take(rest) << layout.log2_y;
  int64_t from = 0, to = 0;
#pragma unroll 1
  for (int a = 2; a < layout.rank; ++a) {
    const uint32_t position = layout.axes[a].count.take(rest);
    from += position * layout.axes[a].image_stride;
    to += position * layout.axes[a].out_stride;
  }
  Offsets offsets;
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    const uint32_t n = index_in_cta(i);
    uint32_t x = min(left + (n >> layout.log2_y), layout.width - 1);
    uint32_t y = min(top + (n & ((1 << layout.log2_y) - 1)), layout.height - 1);
    offsets.from[i] = from + x * x_axis.image_stride + y * y_axis.image_stride;
    x = left + (n & ((1 << layout.log2_x) - 1)), y = top + (n >> layout.log2_x);
    offsets.to[i] = to + x * x_axis.out_stride + y * y_axis.out_stride;
    offsets.stores[i] = x < layout.width && y < layout.height;
  }
  return offsets;
}

// Transposes the tile through shared memory. Each column is padded by one element, which avoids
// bank conflicts when a row is read.
template <typename Real>
__device__ __forceinline__ void transpose(Real (&greys)[kPixelsPerThread], const Layout& layout) {
  Real* const tile = reinterpret_cast<Real*>(smem);
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    tile[index_in_cta(i) + (index_in_cta(i) >> layout.log2_y)] = greys[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    const uint32_t x = index_in_cta(i) & ((1 << layout.log2_x) - 1),
                   y = index_in_cta(i) >> layout.log2_x;
    greys[i] = tile[(x << layout.log2_y) + x + y];
  }
}

template <typename In, typename Real>
__global__ void strided_kernel(const __grid_constant__ Params<In, Real> p) {
  ptx::pdl_launch_dependents();
  const auto [from, to, stores] =
      p.layout.transposed ? tiled_offsets(p.layout) : linear_offsets(p.layout);
  ptx::pdl_wait();
  Real greys[kPixelsPerThread];
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    const Real red = convert<Real>(p.image[from[i] + p.colour_offsets[0]]);
    const Real green = convert<Real>(p.image[from[i] + p.colour_offsets[1]]);
    const Real blue = convert<Real>(p.image[from[i] + p.colour_offsets[2]]);
    greys[i] = p.copies ? red : p.luma.weighted_sum(red, green, blue);
  }
  if (p.layout.transposed) transpose(greys, p.layout);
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

Layout layout_of(const Settings& settings) {
  const auto sizes = settings.integers("sizes"), counts = settings.integers("counts");
  const auto image_strides = settings.integers("image_strides");
  const auto out_strides = settings.integers("out_strides");
  Layout layout{1};
  for (const int64_t size : sizes) {
    const int a = layout.rank++;
    layout.axes[a] = {Divider(counts.at(a)), image_strides.at(a), out_strides.at(a)};
    layout.pixels *= size;
  }
  if (const auto bits = settings.integers("log2_tile"); !bits.empty()) {
    layout.transposed = true;
    layout.width = sizes.at(0), layout.height = sizes.at(1);
    layout.log2_x = bits.at(0), layout.log2_y = bits.at(1);
  }
  return layout;
}

template <typename In, typename Real>
Step prepare(const Settings& settings) {
  Params<In, Real> params{Luma<Real>(settings)};
  std::copy_n(settings.integers("colour_offsets").begin(), 3, params.colour_offsets);
  params.copies = settings.integer("copies");
  params.out_type = out_type_named(settings.word("out_dtype"));
  const Layout& layout = params.layout = layout_of(settings);
  const int staged = layout.transposed ? ((1 << layout.log2_y) + 1) << layout.log2_x : 0;
  const Launcher launch(strided_kernel<In, Real>, settings.integer("blocks"),
                        settings.integer("threads"), staged * sizeof(Real));
  return [=](const Call& call) {
    auto bound = params;
    bound.image = static_cast<const In*>(call.buffers[0]);
    bound.out = call.buffers[1];
    launch(&bound, call);
  };
}

}  // namespace
}  // namespace pmpp::grayscale
