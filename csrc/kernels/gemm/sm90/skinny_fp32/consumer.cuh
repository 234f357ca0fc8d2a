// The consumers. Each multiplies whole k_blocks by itself, and they take turns to add their
// products, in K's order, to running totals in shared memory.
#pragma once

#include "../../../element.cuh"
#include "../../../ptx/barrier.cuh"
#include "../../../ptx/wgmma.cuh"
#include "params.cuh"

namespace pmpp::gemm::sm90_skinny_fp32 {

template <typename Shape>
class Consumer {
  static constexpr int kAccumulators = Shape::kAccumulators, kConsumers = Shape::kConsumers;
  using Accumulators = float[kAccumulators];
  enum Running { kTotal, kCarry, kEarlierChunks };

 public:
  __device__ __forceinline__ Consumer(const Params& params, char* shared, int index)
      : params_(params),
        shared_(shared),
        pipeline_(Shape::pipeline(shared, index)),
        index_(index) {}

  __device__ __forceinline__ void run() {
    const int halved = params_.halved, is_second = halved & threadIdx.x / (kWarpgroup / 2);
    const int adder = index_ << halved | is_second;
    const int next_adder = adder + 1 == kConsumers << halved ? 0 : adder + 1;
    // The order of turns carries on from one tile to the next.
    int stage = index_;
    uint32_t phase = adder == 0;  // The first has nobody to wait for.
#pragma unroll 1
    for (uint32_t at = blockIdx.x; at < params_.scheduler.count; at += gridDim.x) {
      const Work work(params_, at);
#pragma unroll 1
      for (; stage < work.stages; stage += kConsumers) {
        Accumulators products[3];
        multiply(products);
        if (is_second) {
#pragma unroll
          for (int i = 0; i < 3 * kAccumulators / 2; ++i)
            products[i % 3][i / 3] = products[i % 3][i / 3 + kAccumulators / 2];
        }
        const bool is_last = stage + 1 == work.stages && is_second == halved;
        ptx::mbarrier_wait(Shape::turn(pipeline_, adder), phase);
        phase ^= 1;
        add(products, stage << halved | is_second, is_last);
        ptx::mbarrier_arrive(Shape::turn(pipeline_, next_adder));
        if (is_last) write(products[0], work.tile);
      }
      stage -= work.stages;
    }
  }

 private:
  // The row of the tile that a lane gives wgmma as its upper or its lower one. This permutation
  // keeps its loads free of bank conflicts.
  static __device__ __forceinline__ int row(int lower) {
    const int first = threadIdx.x % kWarpgroup / 32 * 16, line = threadIdx.x % 32 / 4;
    return first + (Shape::kTransposed ? 2 * line + lower : line % 4 * 2 + line / 4 + 8 * lower);
  }

  // Two neighbours in a line of 64 values, half of which lie in each box.
  static __device__ __forceinline__ uint2 pair(const char* stage, uint32_t line, uint32_t at) {
    const uint32_t offset = at / 32 * kBoxBytes + swizzled(line, at % 32 / 4) + at % 4 * 4;
    return *reinterpret_cast<const uint2*>(stage + offset);
  }

  // A lane's eight values of one wgmma's A fragment.
  static __device__ __forceinline__ void load(uint32_t* bits, const char* stage, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = 16 * step + i / 2 * 8 + threadIdx.x % 4 * 2;
      if constexpr (Shape::kTransposed) {
        const uint2 rows = pair(stage, k + i % 2, row(0));
        bits[i / 2 * 4 + i % 2] = rows.x, bits[i / 2 * 4 + i % 2 + 2] = rows.y;
      } else {
        const uint2 terms = pair(stage, row(i % 2), k);
        bits[2 * i] = terms.x, bits[2 * i + 1] = terms.y;
      }
    }
  }

  __device__ __forceinline__ void multiply(Accumulators (&products)[3]) {
    uint32_t bits[8 * kSteps], components[kSteps / 2][3][8];
    pipeline_.consumer_wait();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      load(bits + 8 * step, shared_ + Shape::offset_of(pipeline_.stage), step);
#pragma unroll
    for (int half = 0; half < 2; ++half) Format::split(bits + 16 * half, components[half]);
    __syncwarp();

    const uint64_t first =
        ptx::matrix_descriptor(pipeline_.buffer() + 2 * kBoxBytes, kBlockKBytes, 0);
#pragma unroll
    for (Accumulators& product : products) ptx::undefine(product);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 3; ++i) {
#pragma unroll
        for (int j = 0; i + j < 3; ++j) {
          const int large = Shape::kSwapped ? j : i, small = Shape::kSwapped ? i : j;
          ptx::wgmma<Format::Element, false>(
              products[i + j],
              reinterpret_cast<uint32_t (&)[4]>(components[step / 2][large][step % 2 * 4]),
              ptx::advance_descriptor(first, small * Shape::kComponentBytes + 32 * step),
              step > 0 || i > 0);
        }
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
#pragma unroll
    for (Accumulators& product : products) ptx::pin(product);
    if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(pipeline_.empty());
    pipeline_.advance(kConsumers);
  }

  // Four of this thread's running totals, which all consumers share.
  __device__ __forceinline__ Vector<float, 4>& running(Running which, int first) const {
    const auto all = reinterpret_cast<Vector<float, 4>(*)[kWarpgroup]>(shared_ + kBarrierBytes);
    return all[(which * kAccumulators + first) / 4]
              [threadIdx.x & (kWarpgroup - 1) >> params_.halved];
  }

  // Adds one k_block's products. After a tile's last, its result is in `products[0]`.
  __device__ __forceinline__ void add(Accumulators (&products)[3], int k_block,
                                      bool is_last) const {
    const int in_chunk = k_block & (params_.chunk_k_blocks - 1);
    const bool ends_chunk = is_last || in_chunk + 1 == params_.chunk_k_blocks;
#pragma unroll
    for (int first = 0; first < kAccumulators; first += 4) {
      if (2 * first == kAccumulators && params_.halved) break;
      Vector<float, 4> total = {}, carry = {}, earlier = {};
      if (in_chunk > 0) total = running(kTotal, first), carry = running(kCarry, first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int order = 2; order >= 0; --order) {
          Format::add_product(total[i], carry[i], products[order][first + i], order);
        }
      }
      if (!ends_chunk) {
        running(kTotal, first) = total, running(kCarry, first) = carry;
        continue;
      }
      if (k_block > in_chunk) earlier = running(kEarlierChunks, first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        earlier[i] = __fadd_rn(earlier[i], Format::finished_sum(total[i], carry[i]));
        products[0][first + i] = earlier[i];
      }
      if (!is_last) running(kEarlierChunks, first) = earlier;
    }
  }

  __device__ __forceinline__ void write(const Accumulators& acc, const Coord& tile) const {
    const DirectEpilogue& epilogue = params_.epilogue;
    for_each_fragment<2, kAccumulators / 2>(acc, [&](float (&values)[2], int index) {
      if (4 * index >= kAccumulators && params_.halved) return;
      const Coord coord{tile.row + (row(index % 2) & (kTileM - 1) >> params_.halved),
                        tile.column + index / 2 * 8 + int(threadIdx.x % 4) * 2, tile.inner,
                        tile.outer};
      if (epilogue.contains(coord)) epilogue.finish_run<Format>(values, coord);
    });
  }

  const Params& params_;
  char* const shared_;
  sm90::Pipeline pipeline_;
  const int index_;
};

}  // namespace pmpp::gemm::sm90_skinny_fp32
