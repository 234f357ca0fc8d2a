// The consumer: a warpgroup that multiplies stages as they fill, in order along K.
#pragma once

#include "../../ptx/wgmma.cuh"
#include "pipeline.cuh"
#include "writer.cuh"

namespace pmpp::matmul::hopper {

template <typename Shape>
class Consumer {
  using Format = typename Shape::Format;
  using Sums = float[Shape::kStack][Shape::kWidth / 2];
  static constexpr int kRows = 64 * Shape::kStack;

 public:
  __device__ __forceinline__ Consumer(const Params& params, Ring ring, char* shared, int warp)
      : params_(params),
        ring_(ring),
        writer_(params, shared, warp),
        index_(warp / 4),
        first_row_(params.alternate ? 0 : index_ * kRows),
        warp_row_(first_row_ + warp % 4 * 16),
        peer_(ptx::in_block(ring.shared, threadIdx.x & (params.cluster_size - 1)) - ring.shared) {}

  __device__ __forceinline__ void run() {
    const Walk walk(params_);
    const uint32_t count = params_.schedule.count, stride = walk.stride << params_.alternate;
    uint32_t item = walk.first + (params_.alternate ? index_ * walk.stride : 0);
    Sums sums = {};
    ptx::wait_for_earlier_kernels();
#pragma unroll 1
    for (; item < count; item += stride) {
      Place corner = walk.tile<Shape>(params_, item);
      corner.row += warp_row_;
      if (!params_.plain) writer_.read_early(corner);
      // Alternating consumers hand the ring over, so one's epilogue runs under the other's
      // products.
      if (params_.alternate && item != walk.first) {
        ring_.skip(params_.k_steps);
        index_ ? ptx::named_barrier_wait<2>(2 * kWarpgroup)
               : ptx::named_barrier_wait<1>(2 * kWarpgroup);
      }
      const auto hand_over = [&] {
        if (params_.alternate && item + walk.stride < count) {
          index_ ? ptx::named_barrier_signal<1>(2 * kWarpgroup)
                 : ptx::named_barrier_signal<2>(2 * kWarpgroup);
        }
      };
      if constexpr (Format::kPlanes == 1) {
        multiply(sums, hand_over);
      } else {
        multiply_planes(sums[0]);
        hand_over();
      }
      if (Format::kNarrow && (params_.plain || !(Shape::kHolds || Shape::kReadsEarly))) {
        writer_.hold(&sums[0][0], corner);
        if (Shape::kHolds && !params_.alternate && item + stride < count) continue;
        writer_.write_all();
      } else {
        writer_.write_fused(&sums[0][0]);
      }
      // The assembler takes the next product to read these; zeroing them here frees their
      // registers for the writer.
#pragma unroll
      for (int i = 0; i < Shape::kAccumulators; ++i) (&sums[0][0])[i] = 0.f;
    }
    writer_.close();
  }

 private:
  template <typename HandOver>
  __device__ __forceinline__ void multiply(Sums& sums, HandOver hand_over) {
    const int layout =
        Format::kNarrow * (2 * params_.feeds[0].transposed + params_.feeds[1].transposed);
    uint32_t previous = 0;
    int step = 0;
#pragma unroll 1
    do {
      ring_.wait_until_full();
      // The instruction takes its layouts as constants.
      if (layout == 0) {
        start_stage<false, false>(sums, step);
      } else if (layout == 1) {
        start_stage<false, true>(sums, step);
      } else if (layout == 2) {
        start_stage<true, false>(sums, step);
      } else {
        start_stage<true, true>(sums, step);
      }
      // One stage stays in flight, so the tensor cores never wait for this loop.
      ptx::wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = ring_.empty();
      ring_.advance();
      if (Shape::kHolds && writer_.holding()) writer_.write_one();
    } while (++step < params_.k_steps);
    hand_over();
    ptx::wgmma_wait<0>();
    release(previous);
#pragma unroll
    for (auto& product : sums) ptx::pin(product);
    if (Shape::kHolds) writer_.write_all();
  }

  __device__ __forceinline__ void multiply_planes(float (&total)[Shape::kWidth / 2]) {
    Sums part = {};
#pragma unroll 1
    for (int step = 0; step < params_.k_steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      Format::add_slab(total, part[0], [&](int order) {
        ptx::pin(part[0]);
        ptx::wgmma_begin();
#pragma unroll
        for (int i = 0; i <= order; ++i) start_slab<false, false>(part, i, order - i, true);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(part[0]);
      });
      release(ring_.empty());
    }
  }

  template <bool kTransposeA, bool kTransposeB>
  __device__ __forceinline__ void start_stage(Sums& sums, int step) const {
    ptx::wgmma_begin();
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      start_slab<kTransposeA, kTransposeB>(sums, slab, slab, slab > 0 || step > 0);
    }
    ptx::wgmma_commit();
  }

  // Four instructions cover a slab. Each moves 32 bytes along a row, or 16 rows if transposed.
  template <bool kTransposeA, bool kTransposeB>
  __device__ __forceinline__ void start_slab(Sums& sums, int a_slab, int b_slab,
                                             bool accumulate) const {
    constexpr int kBRowBytes = kTransposeB ? 2 * Shape::kPanel : kSlabBytes;
    constexpr int kAStep = kTransposeA ? 16 * kSlabBytes : 32;
    constexpr int kBStep = kTransposeB ? 16 * kBRowBytes : 32;
    const uint32_t a_start = first_row_ * kSlabBytes + a_slab * params_.feeds[0].slab_bytes;
    const uint32_t b_start = params_.feeds[1].offset + b_slab * Shape::kWidth * kSlabBytes;
    const uint64_t a = ptx::matrix_descriptor(ring_.data() + a_start, kSlabBytes, 64 * kSlabBytes);
    const uint64_t b = ptx::matrix_descriptor(ring_.data() + b_start, kBRowBytes, 64 * kBRowBytes);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i < Shape::kStack; ++i) {
        ptx::wgmma<typename Shape::Element, kTransposeA, kTransposeB>(
            sums[i], ptx::advanced(a, k * kAStep + i * 64 * kSlabBytes),
            ptx::advanced(b, k * kBStep), accumulate || k > 0);
      }
    }
  }

  // Every block of the cluster may have written to the stage, so lane r tells block r.
  __device__ __forceinline__ void release(uint32_t empty) const {
    if (threadIdx.x % 32 < params_.cluster_size) ptx::barrier_arrive(empty + peer_);
  }

  const Params& params_;
  Ring ring_;
  Writer<Shape> writer_;
  const int index_, first_row_, warp_row_;
  const uint32_t peer_;  // from this block's shared memory to that of the block this lane tells
};

}  // namespace pmpp::matmul::hopper
