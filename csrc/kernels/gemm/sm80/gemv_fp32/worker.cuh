// The workers: warps that take K's slabs in rounds, cut them into pieces and multiply them.
#pragma once

#include "../../../ptx/barrier.cuh"
#include "../../../ptx/pdl.cuh"
#include "../../common/block.cuh"
#include "copier.cuh"

namespace pmpp::gemm::gemv_fp32 {

template <typename Shape>
class Worker {
  static constexpr int kHeight = Shape::kHeight, kSlabs = Shape::kSlabs;

 public:
  // Works out a lane's addresses, which nvcc would otherwise do again in every round.
  __device__ __forceinline__ Worker(const Params& params, const Item& item, uint32_t stages,
                                    uint32_t parts)
      : sums_(params.width * kHeight) {
    const int lane = threadIdx.x % 32, line = lane / 4, pair = lane % 4 * 2;
    const int lines = item.columns * kSlabs, planes = stages + 2 * params.stage_bytes;
    a_ = Shape::offset(line, pair),
    b_ = kLines * kRowBytes + lane / 16 * kColumnBytes + lane % 16 * 16;
    cut_ = planes + lane / 16 * kPlanesBytes + lane % 16 * 8, cut_lines_ = lines - lane / 16;
    // Lines past the last repeat it, since their sums are never stored.
    planes_ = planes + min(lane % 8, lines - 1) * kPlanesBytes + lane / 8 * 16;
    const int sum = pair / kSlabs * kHeight + line;
    parts_ = parts + sizeof(Parts) * (threadIdx.x / 32 * kSlabs * sums_ + sum);
    part_lines_ = lines - pair;
    ptx::pin_each(a_, b_, cut_, cut_lines_, planes_, parts_, part_lines_);
  }

  // Leaves the parts of `stage` at `offset` from those of the first round.
  __device__ __forceinline__ void take(uint32_t stage, int offset) const {
    cut_columns(stage);
    Block<Format> block = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) multiply(block, stage, half);
    // With two slabs, the other sums mix the terms of one with those of the other.
#pragma unroll
    for (int i = 0; i < 4; i += kSlabs == 1 ? 1 : 3) {
      const int sum = kSlabs == 1 ? i % 2 * kHeight + i / 2 * 8 : i % 2 * sums_;
      if (i % 2 >= part_lines_) continue;
      at<Parts>(parts_ + offset + sizeof(Parts) * sum) = {block[0][i], block[1][i], block[2][i]};
    }
  }

 private:
  // Each half of the warp cuts every other line of b.
  __device__ __forceinline__ void cut_columns(uint32_t stage) const {
    uint32_t from = stage + b_, to = cut_;
#pragma unroll 1
    for (int left = cut_lines_; left > 0; left -= 2) {
      const auto terms = at<Vector<uint32_t, 4>>(from);
      uint32_t planes[Format::kPlanes][2];
      Format::split(terms.values, planes);
#pragma unroll
      for (int plane = 0; plane < Format::kPlanes; ++plane) {
        at<uint2>(to + plane * kSlabBytes) = bit_cast<uint2>(planes[plane]);
      }
      from += 2 * kColumnBytes, to += 2 * kPlanesBytes;
    }
  }

  // Adds two steps of 16 terms.
  __device__ __forceinline__ void multiply(Block<Format>& block, uint32_t stage, int half) const {
    uint32_t bits[16], a[Format::kPlanes][8], b[Format::kPlanes][4];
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
    for (int plane = 0; plane < Format::kPlanes; ++plane) {
      ptx::load_matrices<false>(b[plane], planes_ + plane * kSlabBytes + half * kSlabBytes / 2);
    }
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint32_t x[Format::kPlanes][4], y[Format::kPlanes][2];
#pragma unroll
      for (int plane = 0; plane < Format::kPlanes; ++plane) {
        memcpy(x[plane], a[plane] + 4 * step, sizeof x[0]);
        memcpy(y[plane], b[plane] + 2 * step, sizeof y[0]);
      }
      add_step<Format, Shape::kSwapped>(block, x, y);
    }
  }

  const int sums_;
  int a_, b_;               // in a stage
  int cut_, cut_lines_;     // where it writes planes, and the lines from its first on
  int planes_;              // where it reads them
  int parts_, part_lines_;  // where it writes parts, and the lines from its first on
};

// One stage fills while the other is multiplied. The block meets at the end of each round.
template <typename Shape>
__device__ __forceinline__ void work(const Params& params, const Item& item, uint32_t shared,
                                     uint32_t parts) {
  Copier<Shape> copier(params, item);
  int stages = shared + threadIdx.x / 32 * params.worker_bytes;
  ptx::pin_each(stages);
  const int own = threadIdx.x / 32 * Shape::kSlabs, per_round = params.workers * Shape::kSlabs;
  const auto start = [&](int first, int turn) {
    if (first + own < item.slabs) copier.start(stages + turn * params.stage_bytes);
    ptx::copy_commit();
  };
  ptx::pdl_wait();
  start(0, 0);
  const Worker<Shape> worker(params, item, stages, parts);
#pragma unroll 1
  for (int first = 0, turn = 0; first < item.slabs; first += per_round, turn ^= 1) {
    start(first + per_round, turn ^ 1);
    if (first + own < item.slabs) {
      ptx::copy_wait<1>();
      __syncwarp();
      worker.take(stages + turn * params.stage_bytes, turn * params.round_bytes);
    }
    ptx::named_barrier_wait<0>(blockDim.x);
  }
}

}  // namespace pmpp::gemm::gemv_fp32
