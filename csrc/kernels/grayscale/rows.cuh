// grayscale on dense rows, with vectorised loads and stores.
#pragma once

#include <algorithm>

#include "../divider.cuh"
#include "../driver.h"
#include "../ptx/pdl.cuh"
#include "vector_loader.cuh"

namespace pmpp::grayscale {

constexpr int kMaxRowThreads = 512;

// Strides and offsets are in elements. Rows are counted by line, then by frame.
template <typename In, typename Out>
struct RowsParams {
  Luma<float> luma;
  const In* image;
  Out* out;
  int64_t span, width;
  int64_t image_strides[2], out_strides[2], plane_offsets[3];
  Divider fragments_per_row, lines;
  uint32_t num_fragments;
  // Whether interleaved channels are blue first; `plane_offsets` puts planes in order.
  bool reversed;
};

// The consecutive pixels that fill one aligned vector of `out`. A row's first and last fragment may
// reach past its ends. They load like any other, and store only the pixels from `begin_` to `end_`.
// A dense image is one aligned row of whole fragments. A small one is bound by the instructions
// before its first load, of which it then needs few.
template <typename In, typename Out, int kPlanes, int kStep, bool kDense>
class Fragment {
 public:
  using Params = RowsParams<In, Out>;

  __device__ __forceinline__ void locate(const Params& p, uint32_t index) {
    const bool exists = index < p.num_fragments;
    if constexpr (kDense) {
      begin_ = 0, end_ = exists ? kPixels : 0, target_ = p.out + int64_t{index} * kPixels;
      return planes_[0].locate(p.image + int64_t{index} * kPixels * kStep);
    }
    const uint32_t fragment = p.fragments_per_row.take(index), line = p.lines.take(index),
                   frame = index;
    Out* out_row = p.out + line * p.out_strides[0] + frame * p.out_strides[1];
    const In* image_row = p.image + line * p.image_strides[0] + frame * p.image_strides[1];
    const int lead = reinterpret_cast<uintptr_t>(out_row) / sizeof(Out) % kPixels;
    const int64_t column = int64_t{fragment} * kPixels - lead, left = p.width - column;
    begin_ = fragment == 0 ? lead : 0;
    end_ = !exists ? 0 : left < kPixels ? static_cast<int>(left) : kPixels;
    target_ = out_row + column;
#pragma unroll
    for (int i = 0; i < kPlanes; ++i) {
      planes_[i].locate(image_row + column * kStep + (kPlanes > 1 ? p.plane_offsets[i] : 0));
    }
  }

  __device__ __forceinline__ void load(Bounds bounds) {
    if (end_ <= 0) return;
#pragma unroll
    for (auto& plane : planes_) plane.load(bounds);
  }

  __device__ __forceinline__ void finish(const Params& p) {
    if (end_ <= 0) return;
#pragma unroll
    for (auto& plane : planes_) plane.align();
    float greys[kPixels];
    if (kStep > 1 && p.reversed) {
      weighted_sum<2, 0>(p, greys);
    } else {
      weighted_sum<0, 2>(p, greys);
    }
    if (std::is_integral_v<In> && kColour && p.luma.floors) {
#pragma unroll
      for (float& grey : greys) grey = p.luma.level(grey);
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
  __device__ __forceinline__ void weighted_sum(const Params& p, float (&greys)[kPixels]) const {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      greys[i] = kColour ? p.luma.weighted_sum(channel(i, kRed), channel(i, 1), channel(i, kBlue))
                         : channel(i, 0);
    }
  }

  __device__ __forceinline__ void store(const float (&greys)[kPixels]) const {
    Vector<Out, kPixels> results;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) results[i] = saturate_cast<Out>(greys[i]);
    if (begin_ == 0 && end_ == kPixels) {
      *reinterpret_cast<uint4*>(target_) = bit_cast<uint4>(results);
    } else {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        if (i >= begin_ && i < end_) target_[i] = results[i];
      }
    }
  }

  VectorLoader<kPixels * sizeof(In) / 4, kStep, kDense> planes_[kPlanes];
  Out* target_;
  int begin_, end_;
};

template <typename In, typename Out, int kPlanes, int kStep, int kFragments, bool kDense = false>
__global__ void __launch_bounds__(kMaxRowThreads) rows_kernel(const RowsParams<In, Out> p) {
  ptx::pdl_launch_dependents();
  const Bounds bounds{reinterpret_cast<const uint8_t*>(p.image),
                      reinterpret_cast<const uint8_t*>(p.image + p.span)};
  Fragment<In, Out, kPlanes, kStep, kDense> fragments[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    fragments[i].locate(p, (blockIdx.x * kFragments + i) * blockDim.x + threadIdx.x);
  }
  ptx::pdl_wait();
#pragma unroll
  for (auto& fragment : fragments) fragment.load(bounds);
#pragma unroll
  for (auto& fragment : fragments) fragment.finish(p);
}

template <typename In, typename Out>
auto rows_kernel_for(int64_t planes, int64_t step, bool is_dense) {
  if (is_dense) return rows_kernel<In, Out, 1, 3, 1, true>;
  if (planes == 3) return rows_kernel<In, Out, 3, 1, 1>;
  if (step == 3) return rows_kernel<In, Out, 1, 3, 1>;
  if (step == 4) return rows_kernel<In, Out, 1, 4, 1>;
  return rows_kernel<In, Out, 1, 1, 2>;  // One channel needs two fragments to keep memory busy.
}

template <typename In, typename Out>
Step prepare_rows(const Settings& settings) {
  RowsParams<In, Out> params{Luma<float>(settings)};
  params.span = settings.integer("span");
  params.width = settings.integer("width");
  std::copy_n(settings.integers("image_strides").begin(), 2, params.image_strides);
  std::copy_n(settings.integers("out_strides").begin(), 2, params.out_strides);
  std::copy_n(settings.integers("colour_offsets").begin(), 3, params.plane_offsets);
  params.reversed = params.plane_offsets[0] != 0;
  params.fragments_per_row = Divider(settings.integer("fragments_per_row"));
  params.lines = Divider(settings.integer("lines"));
  params.num_fragments = settings.integer("num_fragments");

  const auto kernel = rows_kernel_for<In, Out>(settings.integer("planes"), settings.integer("step"),
                                               settings.integer("is_dense"));
  const Launcher launch(kernel, settings.integer("blocks"), settings.integer("threads"));
  return [=](const Call& call) {
    auto bound = params;
    bound.image = static_cast<const In*>(call.buffers[0]);
    bound.out = static_cast<Out*>(call.buffers[1]);
    launch(&bound, call);
  };
}

}  // namespace pmpp::grayscale
