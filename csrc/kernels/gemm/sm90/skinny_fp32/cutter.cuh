// Warps that cut a very short operand into planes, stage by stage, which saves a launch.
#pragma once

#include "../../../ptx/barrier.cuh"
#include "shape.cuh"

namespace pmpp::gemm::sm90_skinny_fp32 {

// Eight terms of a column, with zeros past the end of K, to their place in each plane.
template <typename Shape>
__device__ __forceinline__ void cut_unit(const Params& params, const Place& first, char* to) {
  const char* from = params.uncut.at(first);
  uint32_t bits[8], planes[Format::kPlanes][4];
#pragma unroll
  for (int i = 0; i < 8; ++i, from += params.uncut.column) {
    bits[i] = first.column + i < params.k ? *reinterpret_cast<const uint32_t*>(from) : 0;
  }
  Format::split(bits, planes);
#pragma unroll
  for (int plane = 0; plane < Format::kPlanes; ++plane) {
    *reinterpret_cast<uint4*>(to + plane * Shape::kPlaneBytes) = bit_cast<uint4>(planes[plane]);
  }
}

// The cutters take stages in turn. Other lines stay as they are, since their sums are never stored.
template <typename Shape>
__device__ __forceinline__ void cut(const Params& params, char* shared, int index) {
  Ring<Shape> ring{static_cast<uint32_t>(__cvta_generic_to_shared(shared)), index};
  const int lane = threadIdx.x % 32, unit = lane % 8, half = lane / 8 & params.halved;
  int stage = index;
#pragma unroll 1
  for (uint32_t at = blockIdx.x; at < params.schedule.count; at += gridDim.x) {
    const Item item(params, at);
#pragma unroll 1
    for (; stage < item.stages; stage += kCutters, ring.advance(kCutters)) {
      const int term = item.term(params, stage, half) + 8 * unit;
      char* const lines = shared + ring.offset() + 2 * kBoxBytes + half * Shape::kPlaneBytes / 2;
      ptx::barrier_wait(ring.empty(), ring.lap ^ 1);
#pragma unroll 1
      for (int column = lane / 8 >> params.halved; column < params.epilogue.n;
           column += 4 >> params.halved) {
        cut_unit<Shape>(params, {column, term, item.tile.inner, item.outer},
                        lines + swizzled(column, unit));
      }
      ptx::publish_to_tma();
      ptx::barrier_arrive_locally(ring.full());
    }
    stage -= item.stages;
  }
}

}  // namespace pmpp::gemm::sm90_skinny_fp32
