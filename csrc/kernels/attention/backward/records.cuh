// The first kernel of the backward pass. It writes each query's record, which is all that the two
// passes know of lengths, windows and the forward's results.
#pragma once

#include "../../ptx/pdl.cuh"
#include "launch.cuh"

namespace pmpp::attention::backward {

// The threads that share a row.
constexpr int kRowThreads = 4, kRecordThreads = kTileRows * kRowThreads;
// Beside a mask's entry of this size, fp32 has no bit left for a score.
constexpr float kAbsorbing = 1 << 24;

struct RecordParams {
  TensorRef grad, out, lse, extents;
  float* delta;
  Mask mask;
  // Each has null data if it is absent.
  Indices cu_seqlens_q, cu_seqlens_k, seqused_k;
  Band band;
  Records records;
  int queries, keys, value_size, sequences;
};

// The keys that the lengths and the band let a query see. Bad lengths still give keys that exist.
__device__ __forceinline__ Interval band_of(const RecordParams& params, int batch, int query) {
  int sequence = batch, queries = params.queries, first = 0, keys = params.keys;
  if (params.cu_seqlens_q.data) {
    const int token = batch * params.queries + query;
    sequence = 0;
    for (int end = params.sequences; sequence < end;) {
      const int middle = (sequence + end) / 2;
      params.cu_seqlens_q(middle + 1) <= token ? sequence = middle + 1 : end = middle;
    }
    if (sequence == params.sequences) return {0, 0};
    query = token - params.cu_seqlens_q(sequence);
    queries = params.cu_seqlens_q(sequence + 1) - params.cu_seqlens_q(sequence);
    first = params.cu_seqlens_k(sequence) - batch * params.keys;
    keys = params.cu_seqlens_k(sequence + 1) - params.cu_seqlens_k(sequence);
  }
  if (params.seqused_k.data) keys = min(max(params.seqused_k(sequence), 0), params.keys);
  const int diagonal = first + query + (params.band.lower_right ? keys - queries : 0);
  return params.band.around(diagonal, {max(first, 0), min(first + keys, params.keys)});
}

// Sums over the threads that share a row. They need not be in step with the rest of their warp.
template <typename Value>
__device__ __forceinline__ Value row_sum(Value value) {
  const unsigned lanes = 0xf << (threadIdx.x % kWarp / kRowThreads * kRowThreads);
  value += __shfl_xor_sync(lanes, value, 1);
  return value + __shfl_xor_sync(lanes, value, 2);
}

// A CTA writes one `QueryTile`.
template <typename Element>
__global__ void __launch_bounds__(kRecordThreads)
    attention_backward_records(const __grid_constant__ RecordParams params) {
  const Records& records = params.records;
  const int matrix = blockIdx.x / records.tiles_per_head, row = threadIdx.x / kRowThreads;
  const int batch = matrix / records.heads, head = matrix % records.heads;
  const int query = blockIdx.x % records.tiles_per_head * kTileRows + row;
  const int rank = threadIdx.x % kRowThreads;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (blockIdx.x == 0 && threadIdx.x < 2) records.counters[threadIdx.x] = 0;

  Extent extent = {0, 0, -INFINITY, true};
  float lse = 0.f, delta = 0.f;
  int has_gradient = 0, is_absorbed = 0;
  if (query < params.queries) {
    lse = *row_of<float>(params.lse, batch, head, query);
    if (params.mask.type != MaskType::kNone) {
      extent = bit_cast<Extent>(*row_of<int[4]>(params.extents, batch, head, query));
    }
    using Row = Vector<Element, 8>;
    const auto* grad = reinterpret_cast<uint4*>(row_of<Element>(params.grad, batch, head, query));
    const auto* out = reinterpret_cast<uint4*>(row_of<Element>(params.out, batch, head, query));
    for (int first = rank; first < params.value_size / 8; first += 2 * kRowThreads) {
      uint4 loaded[2][2] = {{grad[first], out[first]}};
      const int second = first + kRowThreads;
      if (second < params.value_size / 8) loaded[1][0] = grad[second], loaded[1][1] = out[second];
      for (const auto& [x, y] : loaded) {
        has_gradient |= ((x.x | x.y | x.z | x.w) & 0x7fff7fff) != 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          delta += convert<float>(bit_cast<Row>(x)[i]) * convert<float>(bit_cast<Row>(y)[i]);
        }
      }
    }
    if (params.mask.type == MaskType::kNone) {
      const Interval keys = band_of(params, batch, query);
      extent.low = keys.low, extent.high = keys.high;
    }
    has_gradient = row_sum(has_gradient) && extent.low < extent.high;
    delta = row_sum(delta);
    if (rank == 0)
      params.delta[int64_t{matrix} * params.queries + query] = has_gradient ? delta : 0.f;
  }

  // Such a row's forward has weighed its keys evenly, and its log-sum-exp has lost their count.
  if (has_gradient && params.mask.type > MaskType::kBool && fabsf(lse) >= kAbsorbing &&
      fabsf(extent.threshold) >= kAbsorbing) {
    const Mask& mask = params.mask;
    int count = 0;
    with_entries<Element>(mask, [&](auto* entries) {
      entries += batch * mask.batch + head * mask.head + query * mask.row;
      for (int key = extent.low + rank; key < extent.high; key += kRowThreads) {
        count += bias_of(entries[key]) > extent.threshold;
      }
    });
    is_absorbed = true, lse = logf(row_sum(count));
  }
  // A row that has met NaN or infinity makes P infinite at the keys that it sees, and only there.
  if (!isfinite(lse + delta)) lse = -1e30f, delta = 0.f;

  QueryTile& tile = records.tiles[blockIdx.x];
  const bool is_empty = extent.low >= extent.high;
  if (rank == 0) {
    // A row whose result has no gradient is taken to see nothing, so a padded query may hold NaN.
    QueryPair& pair = tile.pairs[row / 2];
    pair.lse[row % 2] = lse * kLog2E, pair.delta[row % 2] = delta;
    pair.low[row % 2] = has_gradient ? extent.low : 0;
    pair.count[row % 2] = has_gradient ? extent.high - extent.low : 0;
    pair.threshold[row % 2] = extent.threshold, pair.is_absorbed[row % 2] = is_absorbed;
  }

  // Each of these is a maximum over the tile's rows, with a minimum negated.
  constexpr int kValues = 5, kWarps = kRecordThreads / kWarp;
  int values[kValues] = {is_empty ? -INT_MAX : -extent.low, is_empty ? 0 : extent.high, extent.low,
                         has_gradient && extent.is_interval ? -extent.high : 0,
                         has_gradient && !extent.is_interval};
  __shared__ int of_warps[kWarps][kValues];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    const int most = __reduce_max_sync(kAllLanes, values[i]);
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp][i] = most;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (const auto& warp : of_warps) {
    for (int i = 0; i < kValues; ++i) values[i] = max(values[i], warp[i]);
  }
  tile.low = -values[0], tile.high = values[1];
  tile.unmasked_low = values[2], tile.unmasked_high = -values[3];
  tile.has_entries = values[4], tile.head = head, tile.first_query = query;
}

template <typename Element>
Step prepare_records(const Settings& settings) {
  RecordParams planned = {read_strides(settings, "grad"), read_strides(settings, "result"),
                          read_strides(settings, "lse"), read_strides(settings, "extents")};
  planned.mask = read_mask(settings), planned.records = read_records(settings);
  const std::vector<int64_t> shape = settings.integers("query_shape");
  planned.queries = shape.at(2), planned.keys = settings.integer("keys");
  planned.value_size = settings.integer("value_size");
  planned.sequences = settings.integer("sequences");
  planned.band = read_band(settings), planned.seqused_k = read_indices(settings, "seqused_k");
  planned.cu_seqlens_q = read_indices(settings, "cu_seqlens_q");
  planned.cu_seqlens_k = read_indices(settings, "cu_seqlens_k");
  const int ctas = shape[0] * shape[1] * planned.records.tiles_per_head;
  const Launcher launch(attention_backward_records<Element>, ctas, kRecordThreads);
  return [=](const Call& call) {
    RecordParams params = planned;
    void* const* buffer = call.buffers;
    params.records.bind(*buffer++);
    params.grad.data = *buffer++, params.out.data = *buffer++, params.lse.data = *buffer++;
    params.delta = static_cast<float*>(*buffer++);
    params.mask.data = *buffer++, params.extents.data = *buffer++;
    for (Indices* lengths : {&params.cu_seqlens_q, &params.cu_seqlens_k, &params.seqused_k}) {
      lengths->data = static_cast<int*>(*buffer++);
    }
    launch(&params, call);
  };
}

}  // namespace pmpp::attention::backward
