// A consumer warpgroup: its loop over the tiles, and the main loops over K.
#pragma once

#include "../../../ptx/pdl.cuh"
#include "epilogue.cuh"
#include "mma.cuh"
#include "tile_scheduler.cuh"

namespace pmpp::gemm::sm90_general {

template <typename Shape>
class Consumer {
  using Format = typename Shape::Format;
  using Accumulators = typename Epilogue<Shape>::Accumulators;

 public:
  __device__ __forceinline__ Consumer(const Params& params, sm90::Pipeline pipeline, char* shared,
                                      int warp)
      : params_(params),
        pipeline_(pipeline),
        shared_(shared),
        epilogue_(params, shared, warp),
        index_(warp / 4),
        first_row_(params.ping_pong ? 0 : index_ * 64 * Shape::kAtoms),
        warp_row_(first_row_ + warp % 4 * 16),
        peer_(ptx::map_to_cta(pipeline.buffers, threadIdx.x & (params.cluster_size - 1)) -
              pipeline.buffers) {}

  __device__ __forceinline__ void run() {
    const ClusterScheduler scheduler(params_);
    const uint32_t count = params_.scheduler.count, stride = scheduler.stride << params_.ping_pong;
    const bool direct = !Format::kIs16Bit || params_.store == Store::kDirect;
    uint32_t work = scheduler.first + (params_.ping_pong ? index_ * scheduler.stride : 0);
    Accumulators acc = {};
    ptx::pdl_wait();
#pragma unroll 1
    for (; work < count; work += stride) {
      Coord origin = scheduler.tile<Shape>(params_, work);
      origin.row += warp_row_;
      if (!direct) epilogue_.fetch_addends(origin);
      if (params_.ping_pong && work != scheduler.first) {
        pipeline_.skip(params_.k_steps);  // the other consumer's tile
        sm90::wait_turn(index_);
      }
      const bool other_follows = params_.ping_pong && work + scheduler.stride < count;
      const KSlice slice(params_, origin);
      if constexpr (Shape::kShifts) {
        mainloop_shifted(acc, slice, origin.inner);
      } else if constexpr (Format::kComponents > 1) {
        mainloop_bf16x3(acc, slice.steps);
      } else {
        mainloop(acc, slice.steps, other_follows);
      }

      if (__builtin_expect(direct, !Format::kIs16Bit)) {
        epilogue_.write_directly(acc, origin);
      } else if constexpr (Format::kIs16Bit) {
        epilogue_.hold(acc, origin);
        const bool staging_is_free = !params_.epilogue.residual.data;
        if (Shape::kOverlapsEpilogue && !params_.ping_pong && staging_is_free &&
            work + stride < count)
          continue;
        epilogue_.write_all();
      }
      // ptxas assumes that the next tile's first wgmma reads these, though it overwrites them.
      // Zeroing them here ends their live range, which frees their registers for the epilogue.
#pragma unroll
      for (float& value : acc) value = 0.f;
    }
    epilogue_.close();
  }

 private:
  __device__ __forceinline__ void mainloop(Accumulators& acc, int steps, bool other_follows) {
    const bool transpose_a = Format::kIs16Bit && params_.loads[0].transposed;
    const bool transpose_b = Format::kIs16Bit && params_.loads[1].transposed;
    uint32_t previous = 0;
    int step = 0;
#pragma unroll 1
    do {
      pipeline_.consumer_wait();
      // wgmma takes its operands' layouts as immediates.
      if (!transpose_a) {
        transpose_b ? issue_stage<false, true>(acc, step) : issue_stage<false, false>(acc, step);
      } else {
        transpose_b ? issue_stage<true, true>(acc, step) : issue_stage<true, false>(acc, step);
      }
      // One stage stays in flight, so the tensor cores never wait for this loop.
      ptx::wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = pipeline_.empty();
      pipeline_.advance();
      if constexpr (Shape::kOverlapsEpilogue) {
        if (epilogue_.holding()) epilogue_.write_some();
      }
    } while (++step < steps);
    if (other_follows) sm90::pass_turn(index_);
    ptx::wgmma_wait<0>();
    release(previous);
    ptx::pin(acc);
    if constexpr (Shape::kOverlapsEpilogue) epilogue_.write_all();
  }

  // This main loop and the next wait for each group of wgmmas, and rely on the other consumer to
  // keep the tensor cores busy.
  __device__ __forceinline__ void mainloop_bf16x3(Accumulators& total, int steps) {
    Accumulators carry = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipeline_.advance()) {
      pipeline_.consumer_wait();
      Format::add_k_block(total, carry, [&](Accumulators& product, int order) {
        ptx::wgmma_fence();
        stage().issue_order(product, order);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(product);
      });
      release(pipeline_.empty());
    }
    Format::finish_sum(total, carry);
  }

  __device__ __forceinline__ void mainloop_shifted(Accumulators& acc, const KSlice& slice,
                                                   int inner) {
    const int shift = params_.a_skew.shift(inner);
    [[maybe_unused]] Accumulators total = {};
#pragma unroll 1
    for (int step = slice.first; step < slice.first + slice.steps; ++step, pipeline_.advance()) {
      pipeline_.consumer_wait();
      uint32_t a[4][4];
      const char* rows =
          shared_ + (pipeline_.buffer() - pipeline_.buffers) + warp_row_ * kShiftedRowBytes;
      read_shifted(a, rows, shift, params_.k - step * Shape::kStageK);
      params_.loads[1].transposed ? stage().template multiply_registers<true>(acc, a)
                                  : stage().template multiply_registers<false>(acc, a);
      release(pipeline_.empty());
      if (Shape::kCanReduceInCta && ((step + 1) & (params_.chunk_steps - 1)) == 0) {
#pragma unroll
        for (int i = 0; i < Shape::kAccumulators; ++i) total[i] += acc[i], acc[i] = 0.f;
      }
    }
    if constexpr (Shape::kCanReduceInCta) {
#pragma unroll
      for (int i = 0; i < Shape::kAccumulators; ++i) acc[i] += total[i];
    }
  }

  template <bool kTransposeA, bool kTransposeB>
  __device__ __forceinline__ void issue_stage(Accumulators& acc, int step) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int k_block = 0; k_block < Shape::kStageKBlocks; ++k_block) {
      stage().template issue<kTransposeA, kTransposeB>(acc, k_block, k_block > 0 || step > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ StageMma<Shape> stage() const {
    return {pipeline_.buffer(), pipeline_.buffer() + params_.loads[1].offset, first_row_,
            static_cast<uint32_t>(params_.loads[0].bytes) / Shape::kStageKBlocks};
  }

  // Any CTA of the cluster may have multicast into the stage, so lane r signals CTA r.
  __device__ __forceinline__ void release(uint32_t empty) const {
    if (threadIdx.x % 32 < params_.cluster_size) ptx::mbarrier_arrive_cluster(empty + peer_);
  }

  const Params& params_;
  sm90::Pipeline pipeline_;
  const char* const shared_;
  Epilogue<Shape> epilogue_;
  const int index_, first_row_, warp_row_;
  const uint32_t peer_;  // from this CTA's shared memory to that of the CTA that this lane signals
};

}  // namespace pmpp::gemm::sm90_general
