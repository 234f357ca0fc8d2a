// The adders: a thread for each sum, which adds one round's parts in K's order during the next.
#pragma once

#include "../../../ptx/barrier.cuh"
#include "../../../ptx/pdl.cuh"
#include "../../../ptx/pin.cuh"
#include "shape.cuh"

namespace pmpp::gemm::gemv_fp32 {

struct Sum {
  int slabs = 0;
  float total = 0.f, carry = 0.f, earlier = 0.f;  // The last is the sum of earlier chunks.

  // Adds slabs up to `end`, `kCount` at a time. Only the last of those may end a chunk.
  template <int kCount>
  __device__ __forceinline__ void add(uint32_t& from, int stride, int end, int chunk_slabs) {
#pragma unroll 1
    while (slabs + kCount <= end) {
      Parts next[kCount];
#pragma unroll
      for (Parts& parts : next) parts = at<Parts>(from), from += stride;
#pragma unroll
      for (const Parts& parts : next) {
        Format::add_part(total, carry, parts.z, 2);
        Format::add_part(total, carry, parts.y, 1);
        Format::add_part(total, carry, parts.x, 0);
      }
      if (((slabs += kCount) & (chunk_slabs - 1)) == 0) earlier = value(), total = carry = 0.f;
    }
  }

  __device__ __forceinline__ float value() const {
    return __fadd_rn(earlier, Format::settled(total, carry));
  }
};

template <typename Shape>
__device__ __forceinline__ void add_up(const Params& params, const Item& item, uint32_t parts) {
  const Epilogue& epilogue = params.epilogue;
  const int index = threadIdx.x - 32 * params.workers, sums = item.columns * Shape::kHeight;
  Place place = item.tile;
  place.row += index % Shape::kHeight, place.column += index / Shape::kHeight;
  const bool has_sum = index < sums && epilogue.contains(place);
  // Done here, while there is nothing to add.
  char* to = epilogue.out.at(place);
  int own = parts + sizeof(Parts) * min(index, sums - 1), is_fused = epilogue.is_fused();
  ptx::pin(to), ptx::pin_each(own, is_fused);
  if (has_sum && epilogue.bias.data) ptx::prefetch_to_l2(epilogue.bias.at(place));
  ptx::pdl_wait();

  const int stride = sizeof(Parts) * params.width * Shape::kHeight;
  Sum sum;
#pragma unroll 1
  for (int turn = 0; sum.slabs < item.slabs; turn ^= 1) {
    uint32_t from = own + turn * params.round_bytes;
    const int end = min(sum.slabs + params.workers * Shape::kSlabs, item.slabs);
    ptx::named_barrier_wait<0>(blockDim.x);
    sum.add<4>(from, stride, end, params.chunk_slabs);
    sum.add<1>(from, stride, end, params.chunk_slabs);
  }
  if (!has_sum) return;
  float value[] = {sum.value()};
  if (__builtin_expect(is_fused, false)) epilogue.fuse_run<Format>(value, place);
  epilogue.store_run<Format>(value, to, 1);
}

}  // namespace pmpp::gemm::gemv_fp32
