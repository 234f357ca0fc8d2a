// The reducers: one thread for each element of the tile, which adds one round's products in K's
// order while the workers compute the next round.
#pragma once

#include "../../../ptx/barrier.cuh"
#include "../../../ptx/pdl.cuh"
#include "../../../ptx/pin.cuh"
#include "params.cuh"

namespace pmpp::gemm::gemv_fp32 {

struct Sum {
  int k_blocks = 0;
  float total = 0.f, carry = 0.f, earlier = 0.f;  // `earlier` sums the finished chunks.

  // Adds k_blocks up to `end`, `kCount` at a time. Only the last of each `kCount` may end a chunk.
  template <int kCount>
  __device__ __forceinline__ void add(uint32_t& from, int stride, int end, int chunk_k_blocks) {
#pragma unroll 1
    while (k_blocks + kCount <= end) {
      Products next[kCount];
#pragma unroll
      for (Products& products : next) products = at<Products>(from), from += stride;
#pragma unroll
      for (const Products& products : next) {
        Format::add_product(total, carry, products.z, 2);
        Format::add_product(total, carry, products.y, 1);
        Format::add_product(total, carry, products.x, 0);
      }
      if (((k_blocks += kCount) & (chunk_k_blocks - 1)) == 0)
        earlier = value(), total = carry = 0.f;
    }
  }

  __device__ __forceinline__ float value() const {
    return __fadd_rn(earlier, Format::finished_sum(total, carry));
  }
};

template <typename Shape>
__device__ __forceinline__ void run_reducer(const Params& params, const Work& work,
                                            uint32_t products) {
  const DirectEpilogue& epilogue = params.epilogue;
  const int index = threadIdx.x - 32 * params.workers, tile_size = work.columns * Shape::kTileM;
  Coord coord = work.tile;
  coord.row += index % Shape::kTileM, coord.column += index / Shape::kTileM;
  const bool has_sum = index < tile_size && epilogue.contains(coord);
  // Computed now, while there is nothing to add.
  char* to = epilogue.out.at(coord);
  int own = products + sizeof(Products) * min(index, tile_size - 1), is_fused = epilogue.is_fused();
  ptx::pin(to), ptx::pin_each(own, is_fused);
  if (has_sum && epilogue.bias.data) ptx::prefetch_to_l2(epilogue.bias.at(coord));
  ptx::pdl_wait();

  const int stride = sizeof(Products) * params.tile_n * Shape::kTileM;
  Sum sum;
#pragma unroll 1
  for (int buffer = 0; sum.k_blocks < work.k_blocks; buffer ^= 1) {
    uint32_t from = own + buffer * params.round_bytes;
    const int end = min(sum.k_blocks + params.workers * Shape::kKBlocks, work.k_blocks);
    ptx::named_barrier_sync<0>(blockDim.x);
    sum.add<4>(from, stride, end, params.chunk_k_blocks);
    sum.add<1>(from, stride, end, params.chunk_k_blocks);
  }
  if (!has_sum) return;
  float value[] = {sum.value()};
  if (__builtin_expect(is_fused, false)) epilogue.fuse_run<Format>(value, coord);
  epilogue.store_run<Format>(value, to, 1);
}

}  // namespace pmpp::gemm::gemv_fp32
