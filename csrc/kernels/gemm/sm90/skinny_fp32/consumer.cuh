// The consumers. Each multiplies whole slabs by itself, and they add their parts in K's order.
#pragma once

#include "../../../element.cuh"
#include "../../../ptx/barrier.cuh"
#include "../../../ptx/wgmma_registers.cuh"
#include "shape.cuh"

namespace pmpp::gemm::sm90_skinny_fp32 {

template <typename Shape>
class Consumer {
  static constexpr int kSums = Shape::kSums, kConsumers = Shape::kConsumers;
  using Sums = float[kSums];
  enum Kept { kTotal, kCarry, kEarlierChunks };

 public:
  __device__ __forceinline__ Consumer(const Params& params, char* shared, int index)
      : params_(params),
        shared_(shared),
        ring_{static_cast<uint32_t>(__cvta_generic_to_shared(shared)), index},
        index_(index) {}

  __device__ __forceinline__ void run() {
    const int halved = params_.halved, is_second = halved & threadIdx.x / (kWarpgroup / 2);
    const int seat = index_ << halved | is_second;
    const int next_seat = seat + 1 == kConsumers << halved ? 0 : seat + 1;
    // The turns go on from one item to the next.
    int stage = index_;
    uint32_t parity = seat == 0;  // The first has nobody to wait for.
#pragma unroll 1
    for (uint32_t at = blockIdx.x; at < params_.schedule.count; at += gridDim.x) {
      const Item item(params_, at);
#pragma unroll 1
      for (; stage < item.stages; stage += kConsumers) {
        Sums parts[3];
        multiply(parts);
        if (is_second) {
#pragma unroll
          for (int i = 0; i < 3 * kSums / 2; ++i)
            parts[i % 3][i / 3] = parts[i % 3][i / 3 + kSums / 2];
        }
        const bool is_last = stage + 1 == item.stages && is_second == halved;
        ptx::barrier_wait(ring_.turn(seat), parity);
        parity ^= 1;
        add(parts, stage << halved | is_second, is_last);
        ptx::barrier_arrive_locally(ring_.turn(next_seat));
        if (is_last) write(parts[0], item.tile);
      }
      stage -= item.stages;
    }
  }

 private:
  // Which of the tile's rows a lane gives the tensor cores as its upper and its lower one. This
  // order keeps its loads free of bank conflicts.
  static __device__ __forceinline__ int row(int lower) {
    const int first = threadIdx.x % kWarpgroup / 32 * 16, line = threadIdx.x % 32 / 4;
    return first + (Shape::kTransposed ? 2 * line + lower : line % 4 * 2 + line / 4 + 8 * lower);
  }

  // Two neighbours in a line of 64 values, of which each box has half.
  static __device__ __forceinline__ uint2 pair(const char* stage, uint32_t line, uint32_t place) {
    const uint32_t offset = place / 32 * kBoxBytes + swizzled(line, place % 32 / 4) + place % 4 * 4;
    return *reinterpret_cast<const uint2*>(stage + offset);
  }

  // A lane's eight values of one instruction's operand a.
  static __device__ __forceinline__ void load(uint32_t* bits, const char* stage, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int term = 16 * step + i / 2 * 8 + threadIdx.x % 4 * 2;
      if constexpr (Shape::kTransposed) {
        const uint2 rows = pair(stage, term + i % 2, row(0));
        bits[i / 2 * 4 + i % 2] = rows.x, bits[i / 2 * 4 + i % 2 + 2] = rows.y;
      } else {
        const uint2 terms = pair(stage, row(i % 2), term);
        bits[2 * i] = terms.x, bits[2 * i + 1] = terms.y;
      }
    }
  }

  __device__ __forceinline__ void multiply(Sums (&parts)[3]) {
    uint32_t bits[8 * kSteps], planes[kSteps / 2][3][8];
    ptx::barrier_wait(ring_.full(), ring_.lap);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) load(bits + 8 * step, shared_ + ring_.offset(), step);
#pragma unroll
    for (int half = 0; half < 2; ++half) Format::split(bits + 16 * half, planes[half]);
    __syncwarp();

    const uint64_t first =
        ptx::matrix_descriptor(ring_.shared + ring_.offset() + 2 * kBoxBytes, kSlabBytes, 0);
#pragma unroll
    for (Sums& part : parts) ptx::undefine(part);
    ptx::wgmma_begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 3; ++i) {
#pragma unroll
        for (int j = 0; i + j < 3; ++j) {
          const int wide = Shape::kSwapped ? j : i, narrow = Shape::kSwapped ? i : j;
          ptx::wgmma<Format::Element, false>(
              parts[i + j], reinterpret_cast<uint32_t (&)[4]>(planes[step / 2][wide][step % 2 * 4]),
              ptx::advanced(first, narrow * Shape::kPlaneBytes + 32 * step), step > 0 || i > 0);
        }
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
#pragma unroll
    for (Sums& part : parts) ptx::pin(part);
    if (threadIdx.x % 32 == 0) ptx::barrier_arrive_locally(ring_.empty());
    ring_.advance(kConsumers);
  }

  // Four of this thread's running sums, which all consumers share.
  __device__ __forceinline__ Vector<float, 4>& kept(Kept which, int first) const {
    const auto all = reinterpret_cast<Vector<float, 4>(*)[kWarpgroup]>(shared_ + kBarrierBytes);
    return all[(which * kSums + first) / 4][threadIdx.x & (kWarpgroup - 1) >> params_.halved];
  }

  // After an item's last slab, the sums are in `parts[0]`.
  __device__ __forceinline__ void add(Sums (&parts)[3], int slab, bool is_last) const {
    const int in_chunk = slab & (params_.chunk_slabs - 1);
    const bool ends_chunk = is_last || in_chunk + 1 == params_.chunk_slabs;
#pragma unroll
    for (int first = 0; first < kSums; first += 4) {
      if (2 * first == kSums && params_.halved) break;
      Vector<float, 4> total = {}, carry = {}, earlier = {};
      if (in_chunk > 0) total = kept(kTotal, first), carry = kept(kCarry, first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int order = 2; order >= 0; --order) {
          Format::add_part(total[i], carry[i], parts[order][first + i], order);
        }
      }
      if (!ends_chunk) {
        kept(kTotal, first) = total, kept(kCarry, first) = carry;
        continue;
      }
      if (slab > in_chunk) earlier = kept(kEarlierChunks, first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        earlier[i] = __fadd_rn(earlier[i], Format::settled(total[i], carry[i]));
        parts[0][first + i] = earlier[i];
      }
      if (!is_last) kept(kEarlierChunks, first) = earlier;
    }
  }

  __device__ __forceinline__ void write(const Sums& sums, const Place& tile) const {
    const Epilogue& epilogue = params_.epilogue;
    for_each_fragment<2, kSums / 2>(sums, [&](float (&values)[2], int index) {
      if (4 * index >= kSums && params_.halved) return;
      const Place place{tile.row + (row(index % 2) & (kHeight - 1) >> params_.halved),
                        tile.column + index / 2 * 8 + int(threadIdx.x % 4) * 2, tile.inner,
                        tile.outer};
      if (epilogue.contains(place)) epilogue.finish_run<Format>(values, place);
    });
  }

  const Params& params_;
  char* const shared_;
  Ring<Shape> ring_;
  const int index_;
};

}  // namespace pmpp::gemm::sm90_skinny_fp32
