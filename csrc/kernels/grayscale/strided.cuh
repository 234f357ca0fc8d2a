// grayscale for any strides and any pair of dtypes, one element to an access.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "../divider.cuh"
#include "../driver.h"
#include "../ptx/pdl.cuh"
#include "pixel.cuh"

namespace pmpp::grayscale {

extern __shared__ double staging[];

namespace {

// A launch has under 2^31 pixels, and no axis but a lone one has size one.
constexpr int kMostAxes = 30;
// More keeps more loads in flight, and leaves fewer blocks for a small image.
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

struct Walk {
  uint32_t pixels;
  int rank;
  // If so, the first two axes are `width` by `height`, in tiles of 2^x_bits by 2^y_bits.
  bool turned;
  uint32_t width, height;
  int x_bits, y_bits;
  Axis axes[kMostAxes];
};

template <typename In, typename Real>
struct Params {
  Recipe<Real> recipe;
  const In* image;
  void* out;
  int64_t colour_offsets[3];
  bool copies;
  OutType out_type;
  Walk walk;
};

template <typename Out, typename Real>
__device__ __forceinline__ void store_as(void* out, int64_t offset, Real grey) {
  static_cast<Out*>(out)[offset] = narrow<Out>(grey);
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
struct Places {
  int64_t from[kPixelsPerThread], to[kPixelsPerThread];
  bool stores[kPixelsPerThread];
};

// The number, in its block, of the thread's pixel `i`.
__device__ __forceinline__ uint32_t in_block(int i) { return threadIdx.x + i * blockDim.x; }

// A block takes a run of pixels in out's order. An index past the end wraps round.
__device__ __forceinline__ Places places_in_run(const Walk& walk) {
  Places places{};
  uint32_t rest[kPixelsPerThread];
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    rest[i] = blockIdx.x * blockDim.x * kPixelsPerThread + in_block(i);
    places.stores[i] = rest[i] < walk.pixels;
  }
#pragma unroll 1
  for (int a = 0; a < walk.rank; ++a) {
#pragma unroll
    for (int i = 0; i < kPixelsPerThread; ++i) {
      const uint32_t position = walk.axes[a].count.take(rest[i]);
      places.from[i] += position * walk.axes[a].image_stride;
      places.to[i] += position * walk.axes[a].out_stride;
    }
  }
  return places;
}

// A block takes a tile of the first two axes, which it reads by columns and writes by rows.
__device__ __forceinline__ Places places_in_tile(const Walk& walk) {
  const Axis &across = walk.axes[0], &down = walk.axes[1];
  uint32_t rest = blockIdx.x;
  const uint32_t left = across.count.take(rest) << walk.x_bits;
  const uint32_t top = down.count.take(rest) << walk.y_bits;
  int64_t from = 0, to = 0;
#pragma unroll 1
  for (int a = 2; a < walk.rank; ++a) {
    const uint32_t position = walk.axes[a].count.take(rest);
    from += position * walk.axes[a].image_stride;
    to += position * walk.axes[a].out_stride;
  }
  Places places;
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    const uint32_t n = in_block(i);
    uint32_t x = min(left + (n >> walk.y_bits), walk.width - 1);
    uint32_t y = min(top + (n & ((1 << walk.y_bits) - 1)), walk.height - 1);
    places.from[i] = from + x * across.image_stride + y * down.image_stride;
    x = left + (n & ((1 << walk.x_bits) - 1)), y = top + (n >> walk.x_bits);
    places.to[i] = to + x * across.out_stride + y * down.out_stride;
    places.stores[i] = x < walk.width && y < walk.height;
  }
  return places;
}

// Hands each grey from the thread that read it to the one that writes it. A spare place after each
// column spreads a row over the banks.
template <typename Real>
__device__ __forceinline__ void turn(Real (&greys)[kPixelsPerThread], const Walk& walk) {
  Real* const tile = reinterpret_cast<Real*>(staging);
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    tile[in_block(i) + (in_block(i) >> walk.y_bits)] = greys[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    const uint32_t x = in_block(i) & ((1 << walk.x_bits) - 1), y = in_block(i) >> walk.x_bits;
    greys[i] = tile[(x << walk.y_bits) + x + y];
  }
}

template <typename In, typename Real>
__global__ void strided_kernel(const __grid_constant__ Params<In, Real> p) {
  ptx::pdl_launch_dependents();
  const auto [from, to, stores] = p.walk.turned ? places_in_tile(p.walk) : places_in_run(p.walk);
  ptx::pdl_wait();
  Real greys[kPixelsPerThread];
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    const Real red = convert<Real>(p.image[from[i] + p.colour_offsets[0]]);
    const Real green = convert<Real>(p.image[from[i] + p.colour_offsets[1]]);
    const Real blue = convert<Real>(p.image[from[i] + p.colour_offsets[2]]);
    greys[i] = p.copies ? red : p.recipe.weigh(red, green, blue);
  }
  if (p.walk.turned) turn(greys, p.walk);
#pragma unroll
  for (int i = 0; i < kPixelsPerThread; ++i) {
    if (std::is_integral_v<In> && p.recipe.floors) greys[i] = p.recipe.level(greys[i]);
    if (stores[i]) store(p.out_type, p.out, to[i], greys[i]);
  }
}

OutType out_type_named(const std::string& name) {
  const auto found = std::find(std::begin(kOutNames), std::end(kOutNames), name);
  if (found == std::end(kOutNames)) throw std::logic_error("pmpp: grayscale cannot write " + name);
  return static_cast<OutType>(found - kOutNames);
}

Walk walk_of(const Settings& settings) {
  const auto sizes = settings.integers("sizes"), counts = settings.integers("counts");
  const auto image_strides = settings.integers("image_strides");
  const auto out_strides = settings.integers("out_strides");
  Walk walk{1};
  for (const int64_t size : sizes) {
    const int a = walk.rank++;
    walk.axes[a] = {Divider(counts.at(a)), image_strides.at(a), out_strides.at(a)};
    walk.pixels *= size;
  }
  if (const auto bits = settings.integers("tile_bits"); !bits.empty()) {
    walk.turned = true;
    walk.width = sizes.at(0), walk.height = sizes.at(1);
    walk.x_bits = bits.at(0), walk.y_bits = bits.at(1);
  }
  return walk;
}

template <typename In, typename Real>
Step prepare(const Settings& settings) {
  Params<In, Real> params{Recipe<Real>(settings)};
  std::copy_n(settings.integers("colour_offsets").begin(), 3, params.colour_offsets);
  params.copies = settings.integer("copies");
  params.out_type = out_type_named(settings.word("out_dtype"));
  const Walk& walk = params.walk = walk_of(settings);
  const int staged = walk.turned ? ((1 << walk.y_bits) + 1) << walk.x_bits : 0;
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
