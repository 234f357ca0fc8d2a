// grayscale on dense rows. A thread converts groups of pixels that fill one aligned vector of
// `out`.
#pragma once

#include <algorithm>

#include "../divider.cuh"
#include "../driver.h"
#include "../ptx/pdl.cuh"
#include "run.cuh"

namespace pmpp::grayscale {

constexpr int kMostRowThreads = 512;

// Strides and offsets are in elements. Rows are counted by line, then by frame.
template <typename In, typename Out>
struct RowsParams {
  Recipe<float> recipe;
  const In* image;
  Out* out;
  int64_t span, width;
  int64_t image_strides[2], out_strides[2], plane_offsets[3];
  Divider groups_per_row, lines;
  uint32_t groups;
  // Whether interleaved channels are blue first; `plane_offsets` puts planes in order.
  bool reversed;
};

// Neighbouring pixels. The first and last group of a row may hang over its ends: they read like
// any other, and store only the pixels from `begin_` to `end_`.
template <typename In, typename Out, int kPlanes, int kStep>
class Group {
 public:
  using Params = RowsParams<In, Out>;

  __device__ __forceinline__ void locate(const Params& p, uint32_t index) {
    const bool exists = index < p.groups;
    const uint32_t group = p.groups_per_row.take(index), line = p.lines.take(index), frame = index;
    Out* out_row = p.out + line * p.out_strides[0] + frame * p.out_strides[1];
    const In* image_row = p.image + line * p.image_strides[0] + frame * p.image_strides[1];
    const int overhang = reinterpret_cast<uintptr_t>(out_row) / sizeof(Out) % kPixels;
    const int64_t column = int64_t{group} * kPixels - overhang, left = p.width - column;
    begin_ = group == 0 ? overhang : 0;
    end_ = !exists ? 0 : left < kPixels ? static_cast<int>(left) : kPixels;
    target_ = out_row + column;
#pragma unroll
    for (int i = 0; i < kPlanes; ++i) {
      planes_[i].locate(image_row + column * kStep + (kPlanes > 1 ? p.plane_offsets[i] : 0));
    }
  }

  __device__ __forceinline__ void load(Span span) {
    if (end_ <= 0) return;
#pragma unroll
    for (auto& plane : planes_) plane.load(span);
  }

  __device__ __forceinline__ void finish(const Params& p) {
    if (end_ <= 0) return;
#pragma unroll
    for (auto& plane : planes_) plane.align();
    float greys[kPixels];
    if (kStep > 1 && p.reversed) {
      weigh<2, 0>(p, greys);
    } else {
      weigh<0, 2>(p, greys);
    }
    if (std::is_integral_v<In> && kColour && p.recipe.floors) {
#pragma unroll
      for (float& grey : greys) grey = p.recipe.level(grey);
    }
    store(greys);
  }

 private:
  static_assert(sizeof(In) <= sizeof(Out));
  static constexpr int kPixels = kVectorBytes / sizeof(Out);
  static constexpr bool kColour = kPlanes * kStep > 1;

  __device__ __forceinline__ float channel(int pixel, int index) const {
    return kPlanes > 1 ? planes_[index].template element<In>(pixel)
                       : planes_[0].template element<In>(pixel * kStep + index);
  }

  template <int kRed, int kBlue>
  __device__ __forceinline__ void weigh(const Params& p, float (&greys)[kPixels]) const {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      greys[i] = kColour ? p.recipe.weigh(channel(i, kRed), channel(i, 1), channel(i, kBlue))
                         : channel(i, 0);
    }
  }

  __device__ __forceinline__ void store(const float (&greys)[kPixels]) const {
    Vector<Out, kPixels> results;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) results[i] = narrow<Out>(greys[i]);
    if (begin_ == 0 && end_ == kPixels) {
      *reinterpret_cast<uint4*>(target_) = bit_cast<uint4>(results);
    } else {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        if (i >= begin_ && i < end_) target_[i] = results[i];
      }
    }
  }

  Run<kPixels * sizeof(In) / 4, kStep> planes_[kPlanes];
  Out* target_;
  int begin_, end_;
};

template <typename In, typename Out, int kPlanes, int kStep, int kGroups>
__global__ void __launch_bounds__(kMostRowThreads) rows_kernel(const RowsParams<In, Out> p) {
  ptx::pdl_launch_dependents();
  const Span span{reinterpret_cast<const uint8_t*>(p.image),
                  reinterpret_cast<const uint8_t*>(p.image + p.span)};
  Group<In, Out, kPlanes, kStep> groups[kGroups];
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    groups[i].locate(p, (blockIdx.x * kGroups + i) * blockDim.x + threadIdx.x);
  }
  ptx::pdl_wait();
#pragma unroll
  for (auto& group : groups) group.load(span);
#pragma unroll
  for (auto& group : groups) group.finish(p);
}

template <typename In, typename Out>
auto rows_kernel_for(int64_t planes, int64_t step) {
  if (planes == 3) return rows_kernel<In, Out, 3, 1, 1>;
  if (step == 3) return rows_kernel<In, Out, 1, 3, 1>;
  if (step == 4) return rows_kernel<In, Out, 1, 4, 1>;
  return rows_kernel<In, Out, 1, 1, 2>;  // With one channel, one group is too little to load.
}

template <typename In, typename Out>
Step prepare_rows(const Settings& settings) {
  RowsParams<In, Out> params{Recipe<float>(settings)};
  params.span = settings.integer("span");
  params.width = settings.integer("width");
  std::copy_n(settings.integers("image_strides").begin(), 2, params.image_strides);
  std::copy_n(settings.integers("out_strides").begin(), 2, params.out_strides);
  std::copy_n(settings.integers("colour_offsets").begin(), 3, params.plane_offsets);
  params.reversed = params.plane_offsets[0] != 0;
  params.groups_per_row = Divider(settings.integer("groups_per_row"));
  params.lines = Divider(settings.integer("lines"));
  params.groups = settings.integer("groups");

  const auto kernel =
      rows_kernel_for<In, Out>(settings.integer("planes"), settings.integer("step"));
  const Launcher launch(kernel, settings.integer("blocks"), settings.integer("threads"));
  return [=](const Call& call) {
    auto bound = params;
    bound.image = static_cast<const In*>(call.buffers[0]);
    bound.out = static_cast<Out*>(call.buffers[1]);
    launch(&bound, call);
  };
}

}  // namespace pmpp::grayscale
