// The consumer: a warpgroup that multiplies stages as they fill, in order along K.
#pragma once

#include "pipeline.cuh"
#include "stage.cuh"
#include "writer.cuh"

namespace pmpp::gemm::sm90_general {

template <typename Shape>
class Consumer {
  using Format = typename Shape::Format;
  using Sums = typename Writer<Shape>::Sums;

 public:
  __device__ __forceinline__ Consumer(const Params& params, Ring ring, char* shared, int warp)
      : params_(params),
        ring_(ring),
        shared_(shared),
        writer_(params, shared, warp),
        index_(warp / 4),
        first_row_(params.ping_pong ? 0 : index_ * 64 * Shape::kStack),
        warp_row_(first_row_ + warp % 4 * 16),
        peer_(ptx::in_block(ring.shared, threadIdx.x & (params.cluster_size - 1)) - ring.shared) {}

  __device__ __forceinline__ void run() {
    const Walk walk(params_);
    const uint32_t count = params_.schedule.count, stride = walk.stride << params_.ping_pong;
    const bool direct = !Format::kNarrow || (Shape::kHasRoom && params_.store == Store::kDirect);
    uint32_t item = walk.first + (params_.ping_pong ? index_ * walk.stride : 0);
    Sums sums = {};
    ptx::pdl_wait();
#pragma unroll 1
    for (; item < count; item += stride) {
      Place corner = walk.tile<Shape>(params_, item);
      corner.row += warp_row_;
      if (!direct) writer_.fetch_addends(corner);
      if (params_.ping_pong && item != walk.first) await_turn();
      const bool other_follows = params_.ping_pong && item + walk.stride < count;
      const Span span(params_, corner);
      if constexpr (Shape::kShifts) {
        multiply_shifted(sums, span, corner.inner);
      } else if constexpr (Format::kPlanes > 1) {
        multiply_planes(sums, span.steps);
      } else {
        multiply(sums, Shape::kHasRoom ? span.steps : params_.k_steps, other_follows);
      }

      if (__builtin_expect(direct, !Format::kNarrow)) {
        writer_.write_directly(sums, corner);
      } else if constexpr (Format::kNarrow) {
        writer_.hold(sums, corner);
        const bool staging_is_free = !params_.epilogue.residual.data;
        if (Shape::kDefers && !params_.ping_pong && staging_is_free && item + stride < count)
          continue;
        writer_.write_all();
      }
      // Where the next product overwrites these, the assembler still takes it to read them;
      // zeroing them here frees their registers for the writer.
#pragma unroll
      for (float& sum : sums) sum = 0.f;
    }
    writer_.close();
  }

 private:
  // Ping-pong consumers hand the ring over, so one's epilogue runs under the other's products.
  __device__ __forceinline__ void await_turn() {
    ring_.skip(params_.k_steps);
    index_ ? ptx::named_barrier_wait<2>(2 * kWarpgroup)
           : ptx::named_barrier_wait<1>(2 * kWarpgroup);
  }

  __device__ __forceinline__ void hand_over() const {
    index_ ? ptx::named_barrier_signal<1>(2 * kWarpgroup)
           : ptx::named_barrier_signal<2>(2 * kWarpgroup);
  }

  __device__ __forceinline__ void multiply(Sums& sums, int steps, bool other_follows) {
    const bool transpose_a = Format::kNarrow && params_.feeds[0].transposed;
    const bool transpose_b = Format::kNarrow && params_.feeds[1].transposed;
    uint32_t previous = 0;
    int step = 0;
#pragma unroll 1
    do {
      ring_.wait_until_full();
      // The instruction takes its layouts as constants.
      if (!transpose_a) {
        transpose_b ? start_stage<false, true>(sums, step) : start_stage<false, false>(sums, step);
      } else {
        transpose_b ? start_stage<true, true>(sums, step) : start_stage<true, false>(sums, step);
      }
      // One stage stays in flight, so the tensor cores never wait for this loop.
      ptx::wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = ring_.empty();
      ring_.advance();
      if constexpr (Shape::kDefers) {
        if (writer_.holding()) writer_.write_some();
      }
    } while (++step < steps);
    if (other_follows) hand_over();
    ptx::wgmma_wait<0>();
    release(previous);
    ptx::pin(sums);
    if constexpr (Shape::kDefers) writer_.write_all();
  }

  // This and the next wait for every product; the other consumer fills the gaps.
  __device__ __forceinline__ void multiply_planes(Sums& total, int steps) {
    Sums carry = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      Format::add_slab(total, carry, [&](Sums& part, int order) {
        ptx::wgmma_begin();
        stage().start_part(part, order);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(part);
      });
      release(ring_.empty());
    }
    Format::settle(total, carry);
  }

  __device__ __forceinline__ void multiply_shifted(Sums& sums, const Span& span, int inner) {
    const int shift = params_.a_skew.shift(inner);
    [[maybe_unused]] Sums earlier = {};
#pragma unroll 1
    for (int step = span.first; step < span.first + span.steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      uint32_t a[4][4];
      const char* rows = shared_ + (ring_.data() - ring_.shared) + warp_row_ * kShiftedRowBytes;
      read_shifted(a, rows, shift, params_.k - step * Shape::kStageDepth);
      params_.feeds[1].transposed ? stage().template multiply_registers<true>(sums, a)
                                  : stage().template multiply_registers<false>(sums, a);
      release(ring_.empty());
      if (Shape::kFolds && ((step + 1) & (params_.chunk_steps - 1)) == 0) {
#pragma unroll
        for (int i = 0; i < Shape::kAccumulators; ++i) earlier[i] += sums[i], sums[i] = 0.f;
      }
    }
    if constexpr (Shape::kFolds) {
#pragma unroll
      for (int i = 0; i < Shape::kAccumulators; ++i) sums[i] += earlier[i];
    }
  }

  template <bool kTransposeA, bool kTransposeB>
  __device__ __forceinline__ void start_stage(Sums& sums, int step) const {
    ptx::wgmma_begin();
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      stage().template start<kTransposeA, kTransposeB>(sums, slab, slab, slab > 0 || step > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ Stage<Shape> stage() const {
    return {ring_.data(), ring_.data() + params_.feeds[1].offset, first_row_,
            static_cast<uint32_t>(params_.feeds[0].bytes) / Shape::kSlabs};
  }

  // Every block of the cluster may have written to the stage, so lane r tells block r.
  __device__ __forceinline__ void release(uint32_t empty) const {
    if (threadIdx.x % 32 < params_.cluster_size) ptx::barrier_arrive(empty + peer_);
  }

  const Params& params_;
  Ring ring_;
  const char* const shared_;
  Writer<Shape> writer_;
  const int index_, first_row_, warp_row_;
  const uint32_t peer_;  // from this block's shared memory to that of the block this lane tells
};

}  // namespace pmpp::gemm::sm90_general
