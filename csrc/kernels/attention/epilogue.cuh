// A consumer's epilogue. It combines the chunks of keys, whose running total is saved in shared
// memory, and then normalizes and stores O. For split-KV it hands its partial result to the first
// CTA of its cluster instead, or stores it for the combine kernel.
#pragma once

#include "../ptx/mma.cuh"
#include "shared_memory.cuh"
#include "softmax.cuh"

namespace pmpp::attention {

// The head and query of one of a consumer's rows, which undoes PackGQA.
struct Row {
  int head, query;
  bool is_valid;

  __device__ __forceinline__ Row(const Params& params, const Work& work, int consumer, int row) {
    uint32_t index = row;
    head = work.head + params.packed_heads.take(index);
    query = work.query + consumer * params.consumer_queries + index;
    is_valid = index < params.consumer_queries && query < work.query_end;
    query = min(query, work.query_end - 1);
  }

  __device__ __forceinline__ int64_t flat_index(const Output& output, int batch) const {
    return (int64_t{batch} * output.heads + head) * output.queries + query;
  }

  __device__ __forceinline__ int64_t offset(const TensorRef& out, int batch) const {
    return batch * out.batch + head * out.head + query * out.row;
  }
};

// The first of a thread's two rows.
__device__ __forceinline__ int first_row() {
  return threadIdx.x / kWarp % 4 * 16 + threadIdx.x % kWarp / 4;
}

template <typename Shape>
class Epilogue {
  using Element = typename Shape::Element;
  static constexpr int kCount = Shape::kValueDim / 2;
  // Columns of O that are rounded and stored at a time. More would not fit in registers.
  static constexpr int kStagedColumns = Shape::kValueDim < 128 ? Shape::kValueDim : 128;
  // A chunk that is sent within a cluster has, for each lane, its pairs of accumulators and then
  // its softmax state. It lands on the saved accumulators, which a CTA with one chunk does not use.
  static constexpr int kSentPairs = kCount / 4 + 1, kPairBytes = kWarp * sizeof(float2);
  static_assert((kMaxCluster - 1) * kSentPairs * kPairBytes <= Shape::kSavedBytes);

 public:
  __device__ __forceinline__ Epilogue(const Params& params, int consumer)
      : params_(params), consumer_(consumer) {}

  // Adds a chunk that is not the last.
  __device__ __forceinline__ void add(const float (&acc)[kCount], const SoftmaxState (&chunk)[2]) {
    with_combined(acc, chunk, [&](auto combined) {
#pragma unroll
      for (int i = 0; i < kCount; i += 4) saved(i) = combined(i);
    });
    is_empty_ = false;
  }

  // Adds the last chunk, and stores the rows.
  __device__ __forceinline__ void finish(const Work& work, float (&acc)[kCount],
                                         SoftmaxState (&chunk)[2]) {
    if (Shape::kDecode && sm90::warp_index() % 4 != 0) return;
    const Output& output = params_.output;
    const Row rows[] = {{params_, work, consumer_, first_row()},
                        {params_, work, consumer_, first_row() + 8}};
#pragma unroll
    for (int half = 0; half < Shape::kThreadRows; ++half) {
      const uint32_t index = rows[half].query - work.query;
      if (work.poisoned[index / 32] >> index % 32 & 1) chunk[half].row_sum = NAN;
    }
    if (Shape::kDecode && params_.cluster.divisor > 1) {
      if (work.chunk != 0) return send_chunk(work.chunk, acc, quad_reduce(chunk[0]));
      receive_chunks(acc, chunk[0]);
    }
    if (output.partials) return store_partial(work, rows, acc, chunk);
    with_combined(acc, chunk, [&](auto combined) {
      const Normalizer upper = Normalizer::of<Element>(output, rows[0].head, state_[0]);
      const Normalizer lower =
          Shape::kDecode ? upper : Normalizer::of<Element>(output, rows[1].head, state_[1]);
      int64_t offsets[2] = {-1, -1};
#pragma unroll
      for (int half = 0; half < Shape::kThreadRows; ++half) {
        if (!rows[half].is_valid) continue;
        offsets[half] = rows[half].offset(output.out, work.batch);
        if (first_column() == 0) {
          output.log_sum_exp[rows[half].flat_index(output, work.batch)] =
              (half ? lower : upper).log_sum_exp();
        }
      }
      const auto result = [&](int i) -> float4 {
        const float4 sum = combined(i);
        return {upper(sum.x), upper(sum.y), lower(sum.z), lower(sum.w)};
      };
      if (__builtin_expect(output.is_fp32, false)) {
        return store_pairs(static_cast<float*>(output.out.data), offsets, result);
      }
      if constexpr (Shape::kDecode) {
        store_pairs(static_cast<Element*>(output.out.data), offsets, result);
      } else {
#pragma unroll
        for (int left = 0; left < Shape::kValueDim; left += kStagedColumns)
          store_16bit(offsets, left, result);
      }
    });
  }

 private:
  __device__ __forceinline__ uint32_t warp_buffer() const {
    return Memory<Shape>::saved(params_, consumer_) +
           threadIdx.x / kWarp % 4 * (Shape::kSavedBytes / 4);
  }

  __device__ __forceinline__ float4& saved(int i) const {
    return static_cast<float4*>(
        __cvta_shared_to_generic(warp_buffer()))[i / 4 * kWarp + threadIdx.x % kWarp];
  }

  static __device__ __forceinline__ float4 four(const float (&acc)[kCount], int i) {
    return {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
  }

  // Combines the chunk's state with the total's, and calls `body` with a function that gives the
  // four combined accumulators from index `i` on.
  template <typename Body>
  __device__ __forceinline__ void with_combined(const float (&acc)[kCount],
                                                const SoftmaxState (&chunk)[2], Body body) {
    if (is_empty_) {
      state_[0] = quad_reduce(chunk[0]), state_[1] = quad_reduce(chunk[1]);
      return body([&](int i) { return four(acc, i); });
    }
    const Combiner upper(state_[0], quad_reduce(chunk[0])), lower(state_[1], quad_reduce(chunk[1]));
    body([&](int i) -> float4 {
      const float4 old = saved(i), now = four(acc, i);
      return {upper(old.x, now.x), upper(old.y, now.y), lower(old.z, now.z), lower(old.w, now.w)};
    });
  }

  __device__ __forceinline__ uint32_t sent_to(int chunk) const {
    return Memory<Shape>::saved(params_, 0) + (chunk - 1) * kSentPairs * kPairBytes +
           threadIdx.x % kWarp * sizeof(float2);
  }

  __device__ __forceinline__ void send_chunk(int chunk, const float (&acc)[kCount],
                                             SoftmaxState state) const {
    const uint32_t to = ptx::map_to_cta(sent_to(chunk), 0);
    const uint32_t barrier = ptx::map_to_cta(address_of(&control().chunks_barrier), 0);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      ptx::store_async(to + i / 4 * kPairBytes, acc[i], acc[i + 1], barrier);
    }
    ptx::store_async(to + kCount / 4 * kPairBytes, state.row_max, state.row_sum, barrier);
  }

  // Adds the other CTAs' chunks to the first, in order. `share` is this thread's part of the row's
  // state, and afterwards the row's first thread holds the whole row_sum.
  __device__ __forceinline__ void receive_chunks(float (&acc)[kCount], SoftmaxState& share) const {
    const int chunks = params_.cluster.divisor;
    const uint32_t barrier = address_of(&control().chunks_barrier);
    SoftmaxState total = quad_reduce(share);
    if (ptx::elect_one()) ptx::mbarrier_expect_tx(barrier, (chunks - 1) * kSentPairs * kPairBytes);
    ptx::mbarrier_wait(barrier, 0);
#pragma unroll 1
    for (int chunk = 1; chunk < chunks; ++chunk) {
      const auto sent = static_cast<const float2*>(__cvta_shared_to_generic(sent_to(chunk)));
      const float2 state = sent[kCount / 4 * kWarp];
      const Combiner combine(total, {state.x, state.y});
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const float2 pair = sent[i / 4 * kWarp];
        acc[i] = combine(acc[i], pair.x), acc[i + 1] = combine(acc[i + 1], pair.y);
      }
    }
    share = {total.row_max, first_column() == 0 ? total.row_sum : 0.f};
  }

  __device__ __forceinline__ void store_partial(const Work& work, const Row (&rows)[2],
                                                const float (&acc)[kCount],
                                                const SoftmaxState (&chunk)[2]) const {
    const Output& output = params_.output;
    int64_t offsets[2] = {-1, -1};
#pragma unroll
    for (int half = 0; half < Shape::kThreadRows; ++half) {
      const int64_t partial =
          rows[half].flat_index(output, work.batch) * output.chunks + work.chunk;
      offsets[half] = rows[half].is_valid ? partial * output.partial_floats() : -1;
      const SoftmaxState state = quad_reduce(chunk[half]);
      if (rows[half].is_valid && first_column() == 0) {
        *reinterpret_cast<float4*>(output.partials + offsets[half] + output.value_size) = {
            state.row_max, state.row_sum, __int_as_float(work.chunks)};
      }
    }
    store_pairs(output.partials, offsets, [&](int i) { return four(acc, i); });
  }

  // Stores straight from registers. A negative offset marks a row that is not stored.
  template <typename To, typename Values>
  __device__ __forceinline__ void store_pairs(To* to, const int64_t (&offsets)[2],
                                              Values values) const {
    const auto store = [&](int half, int i, float x, float y) {
      if (offsets[half] < 0 || 2 * i >= params_.output.value_size) return;
      To* pair = to + offsets[half] + first_column() + 2 * i;
      if constexpr (std::is_same_v<To, float>) {
        *reinterpret_cast<float2*>(pair) = {x, y};
      } else {
        *reinterpret_cast<uint32_t*>(pair) = pack_pair<To>(x, y);
      }
    };
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 value = values(i);
      store(0, i, value.x, value.y), store(1, i, value.z, value.w);
    }
  }

  // Stores `kStagedColumns` from column `left` on. They are staged in shared memory, so that a
  // thread writes 16 bytes at a time, on top of saved accumulators that have been read.
  template <typename Values>
  __device__ __forceinline__ void store_16bit(const int64_t (&offsets)[2], int left,
                                              Values values) const {
    // The padding spreads eight rows over all banks.
    constexpr int kPitch = kStagedColumns * sizeof(Element) + kVectorBytes;
    constexpr int kLanes = kStagedColumns * sizeof(Element) / kVectorBytes;
    const int lane = threadIdx.x % kWarp, column = lane % kLanes * 8;
    uint32_t pairs[kStagedColumns / 4];
#pragma unroll
    for (int i = 0; i < kStagedColumns / 2; i += 4) {
      const float4 value = values(left / 2 + i);
      pairs[i / 2] = pack_pair<Element>(value.x, value.y);
      pairs[i / 2 + 1] = pack_pair<Element>(value.z, value.w);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStagedColumns / 4; i += 4) {
      const int offset = lane % 16 * kPitch + (i / 2 + lane / 16) * kVectorBytes;
      ptx::stmatrix<false>(warp_buffer() + offset, pairs + i, true);
    }
    __syncwarp();
    const char* staged = static_cast<const char*>(__cvta_shared_to_generic(warp_buffer()));
    Element* out = static_cast<Element*>(params_.output.out.data) + left + column;
#pragma unroll
    for (int first = 0; first < 16; first += kWarp / kLanes) {
      const int row = first + lane / kLanes;
      const int64_t offset = __shfl_sync(kAllLanes, offsets[first / 8], row % 8 * 4);
      const uint4 vector =
          *reinterpret_cast<const uint4*>(staged + row * kPitch + column * sizeof(Element));
      if (offset >= 0 && left + column < params_.output.value_size)
        *reinterpret_cast<uint4*>(out + offset) = vector;
    }
    __syncwarp();
  }

  const Params& params_;
  const int consumer_;
  SoftmaxState state_[2];
  bool is_empty_ = true;
};

}  // namespace pmpp::attention
