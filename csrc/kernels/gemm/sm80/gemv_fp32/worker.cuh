// The workers: warps that take the k_blocks in rounds, split them into bf16x3 and multiply them.
#pragma once

#include "../../../ptx/barrier.cuh"
#include "../../../ptx/pdl.cuh"
#include "../../common/warp_mma.cuh"
#include "loader.cuh"

namespace pmpp::gemm::gemv_fp32 {

template <typename Shape>
class Worker {
  static constexpr int kTileM = Shape::kTileM, kKBlocks = Shape::kKBlocks;

 public:
  // Computes a lane's addresses and pins them, or nvcc would recompute them in every round.
  __device__ __forceinline__ Worker(const Params& params, const Work& work, uint32_t stages,
                                    uint32_t products)
      : tile_size_(params.tile_n * kTileM) {
    const int lane = threadIdx.x % 32, line = lane / 4, pair = lane % 4 * 2;
    const int lines = work.columns * kKBlocks, components = stages + 2 * params.stage_bytes;
    a_ = Shape::offset(line, pair);
    b_ = kLines * kRowBytes + lane / 16 * kColumnBytes + lane % 16 * 16;
    split_ = components + lane / 16 * kSplitLineBytes + lane % 16 * 8;
    split_lines_ = lines - lane / 16;
    // Lines past the last repeat it, since their results are never stored.
    components_ = components + min(lane % 8, lines - 1) * kSplitLineBytes + lane / 8 * 16;
    const int element = pair / kKBlocks * kTileM + line;
    products_ = products + sizeof(Products) * (threadIdx.x / 32 * kKBlocks * tile_size_ + element);
    product_lines_ = lines - pair;
    ptx::pin_each(a_, b_, split_, split_lines_, components_, products_, product_lines_);
  }

  // Multiplies `stage`, and writes its products `offset` bytes past those of the first round.
  __device__ __forceinline__ void multiply_stage(uint32_t stage, int offset) const {
    split_columns(stage);
    MmaAccumulators<Format> mma_acc = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) multiply(mma_acc, stage, half);
    // With two k_blocks, the other accumulators multiply one by the other, and are dropped.
#pragma unroll
    for (int i = 0; i < 4; i += kKBlocks == 1 ? 1 : 3) {
      const int element = kKBlocks == 1 ? i % 2 * kTileM + i / 2 * 8 : i % 2 * tile_size_;
      if (i % 2 >= product_lines_) continue;
      at<Products>(products_ + offset + sizeof(Products) * element) = {mma_acc[0][i], mma_acc[1][i],
                                                                       mma_acc[2][i]};
    }
  }

 private:
  // Each half of the warp splits every other line of b.
  __device__ __forceinline__ void split_columns(uint32_t stage) const {
    uint32_t from = stage + b_, to = split_;
#pragma unroll 1
    for (int left = split_lines_; left > 0; left -= 2) {
      const auto terms = at<Vector<uint32_t, 4>>(from);
      uint32_t components[Format::kComponents][2];
      Format::split(terms.values, components);
#pragma unroll
      for (int component = 0; component < Format::kComponents; ++component) {
        at<uint2>(to + component * kBlockKBytes) = bit_cast<uint2>(components[component]);
      }
      from += 2 * kColumnBytes, to += 2 * kSplitLineBytes;
    }
  }

  // Adds two MMA steps, which are half a k_block.
  __device__ __forceinline__ void multiply(MmaAccumulators<Format>& mma_acc, uint32_t stage,
                                           int half) const {
    uint32_t bits[16], a[Format::kComponents][8], b[Format::kComponents][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t from = stage + a_ + Shape::offset(i % 2 * 8, 32 * half + i / 2 * 8);
      const uint2 pair = Shape::kTransposed
                             ? uint2{at<uint32_t>(from), at<uint32_t>(from + Shape::offset(0, 1))}
                             : at<uint2>(from);
      bits[2 * i] = pair.x, bits[2 * i + 1] = pair.y;
    }
    Format::split(bits, a);
    __syncwarp();
#pragma unroll
    for (int component = 0; component < Format::kComponents; ++component) {
      ptx::ldmatrix<false>(b[component],
                           components_ + component * kBlockKBytes + half * kBlockKBytes / 2);
    }
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint32_t x[Format::kComponents][4], y[Format::kComponents][2];
#pragma unroll
      for (int component = 0; component < Format::kComponents; ++component) {
        memcpy(x[component], a[component] + 4 * step, sizeof x[0]);
        memcpy(y[component], b[component] + 2 * step, sizeof y[0]);
      }
      mma_step<Format, Shape::kSwapped>(mma_acc, x, y);
    }
  }

  const int tile_size_;
  int a_, b_;                     // in a stage
  int split_, split_lines_;       // where it writes components, and the lines from its first on
  int components_;                // where it reads them
  int products_, product_lines_;  // where it writes products, and the lines from its first on
};

// One stage fills while the other is multiplied. The CTA synchronizes at the end of each round.
template <typename Shape>
__device__ __forceinline__ void run_worker(const Params& params, const Work& work, uint32_t shared,
                                           uint32_t products) {
  Loader<Shape> loader(params, work);
  int stages = shared + threadIdx.x / 32 * params.worker_bytes;
  ptx::pin_each(stages);
  const int own = threadIdx.x / 32 * Shape::kKBlocks, per_round = params.workers * Shape::kKBlocks;
  const auto start = [&](int first, int buffer) {
    if (first + own < work.k_blocks) loader.start(stages + buffer * params.stage_bytes);
    ptx::cp_async_commit();
  };
  ptx::pdl_wait();
  start(0, 0);
  const Worker<Shape> worker(params, work, stages, products);
#pragma unroll 1
  for (int first = 0, buffer = 0; first < work.k_blocks; first += per_round, buffer ^= 1) {
    start(first + per_round, buffer ^ 1);
    if (first + own < work.k_blocks) {
      ptx::cp_async_wait<1>();
      __syncwarp();
      worker.multiply_stage(stages + buffer * params.stage_bytes, buffer * params.round_bytes);
    }
    ptx::named_barrier_sync<0>(blockDim.x);
  }
}

}  // namespace pmpp::gemm::gemv_fp32
