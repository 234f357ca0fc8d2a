// The converters: warps that split a very small operand into bf16x3, stage by stage, which saves
// the launch of a packing pass.
#pragma once

#include "../../../ptx/barrier.cuh"
#include "params.cuh"

namespace pmpp::gemm::sm90_skinny_fp32 {

// Splits eight elements of a column, with zeros past the end of K, and stores each component.
template <typename Shape>
__device__ __forceinline__ void convert_unit(const Params& params, const Coord& first, char* to) {
  const char* from = params.unsplit.at(first);
  uint32_t bits[8], components[Format::kComponents][4];
#pragma unroll
  for (int i = 0; i < 8; ++i, from += params.unsplit.column) {
    bits[i] = first.column + i < params.split_k.k ? *reinterpret_cast<const uint32_t*>(from) : 0;
  }
  Format::split(bits, components);
#pragma unroll
  for (int component = 0; component < Format::kComponents; ++component) {
    *reinterpret_cast<uint4*>(to + component * Shape::kComponentBytes) =
        bit_cast<uint4>(components[component]);
  }
}

// The converters take the stages in turn. Lines past N are not written, since their results are
// never stored.
template <typename Shape>
__device__ __forceinline__ void run_converter(const Params& params, char* shared, int index) {
  sm90::Pipeline pipeline = Shape::pipeline(shared, index);
  const int lane = threadIdx.x % 32, unit = lane % 8, half = lane / 8 & params.halved;
  int stage = index;
#pragma unroll 1
  for (uint32_t at = blockIdx.x; at < params.scheduler.count; at += gridDim.x) {
    const Work work(params, at);
#pragma unroll 1
    for (; stage < work.stages; stage += kConverters, pipeline.advance(kConverters)) {
      const int k = work.k_of(params, stage, half) + 8 * unit;
      char* const lines = shared + Shape::offset_of(pipeline.stage) + 2 * kBoxBytes +
                          half * Shape::kComponentBytes / 2;
      pipeline.producer_acquire();
#pragma unroll 1
      for (int column = lane / 8 >> params.halved; column < params.epilogue.n;
           column += 4 >> params.halved) {
        convert_unit<Shape>(params, {column, k, work.tile.inner, work.outer},
                            lines + swizzled(column, unit));
      }
      ptx::fence_proxy_async();
      ptx::mbarrier_arrive(pipeline.full());
    }
    stage -= work.stages;
  }
}

}  // namespace pmpp::gemm::sm90_skinny_fp32
