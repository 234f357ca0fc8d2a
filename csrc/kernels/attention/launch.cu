// Reads the settings of `pmpp.ops.attention.cuda`, and launches.
#include <algorithm>
#include <cfloat>

#include "../sm90/tensor_map.h"
#include "../unaligned.h"
#include "launch.cuh"

namespace pmpp::attention {
namespace {

// After those of `Output`.
enum Buffer { kQueries = 4, kKeys, kValues, kMask, kExtents, kIndices };

TensorRef read_tensor(const Settings& settings, const char* name) {
  const std::vector<int64_t> strides = settings.integers(name);
  return {nullptr, strides.at(0), strides.at(1), strides.at(2)};
}

struct Axis {
  int64_t size, stride, box = 1;  // in elements
};

// For a 16-bit tensor whose boxes are one panel wide.
sm90::TensorMapEncoder encoder_for(int64_t columns, Axis y, Axis z, Axis batch,
                                   Axis outer = {1, 0}) {
  constexpr int kBytes = 2;
  return sm90::TensorMapEncoder({kBytes, columns, y.size, z.size, batch.size, outer.size,
                                 kBytes * y.stride, kBytes * z.stride, kBytes * batch.stride,
                                 kBytes * outer.stride, kPanel, y.box, z.box});
}

Params read_params(const Settings& settings, int head_dim) {
  Params params = {};
  params.mask = read_mask(settings), params.output = read_output(settings);
  if (params.mask.type != MaskType::kNone) params.extents = read_extents(settings);
  params.band = read_band(settings), params.chunk = Divider(settings.integer("chunk"));
  params.queries = Divider(params.output.queries), params.keys = Divider(settings.integer("keys"));
  params.capacity = settings.integer("capacity"), params.key_size = settings.integer("key_size");
  params.batches = settings.integers("rows")[0], params.sequences = settings.integer("sequences");
  params.k_rows = read_tensor(settings, "k"), params.v_rows = read_tensor(settings, "v");
  params.cu_seqlens_q = read_indices(settings, "cu_seqlens_q");
  params.cu_seqlens_k = read_indices(settings, "cu_seqlens_k");
  params.seqused_k = read_indices(settings, "seqused_k");
  params.positions = read_indices(settings, "positions");
  params.table = {read_indices(settings, "block_table"), Divider(settings.integer("page_size")),
                  static_cast<uint32_t>(settings.integer("pages"))};
  params.consumers = settings.integer("consumers");
  params.cluster = Divider(settings.integer("cluster"));
  params.prefetches_chunk = settings.integer("prefetches_chunk");
  params.evict_first = settings.integer("evict_first");

  const Sizes sizes(head_dim);
  const int free =
      sm90::kMaxSharedBytes - sizeof(Control) - params.consumers * (sizes.q + sizes.saved);
  params.stages = std::min(free / sizes.stage, kMaxStages);

  const int heads = params.output.heads, packed_heads = settings.integer("packed_heads");
  const int section_packs = settings.integer("section_packs");
  const int section_stride = settings.integer("section_stride");
  const int packs = params.batches * (heads / packed_heads);
  params.consumer_queries = kBlockM / packed_heads;
  params.block_queries = Divider(params.consumers * params.consumer_queries);
  params.m_blocks = settings.integer("m_blocks");
  params.packed_heads = Divider(packed_heads), params.packs = Divider(heads / packed_heads);
  params.group = Divider(heads / settings.integer("key_heads"));
  // The last section also takes the packs that are left over.
  params.last_section = packs / section_packs - 1;
  params.section_stride = Divider(section_stride), params.section_packs = Divider(section_packs);
  params.last_section_packs = Divider(section_packs + packs % section_packs);
  const int works_per_chunk =
      params.last_section * section_stride + params.last_section_packs.divisor * params.m_blocks;
  params.works_per_chunk = Divider(works_per_chunk);
  params.work_count = works_per_chunk * params.output.chunks;
  return params;
}

}  // namespace

Mask read_mask(const Settings& settings) {
  const auto type = static_cast<MaskType>(settings.integer("mask_bytes"));
  return {type == MaskType::kNone ? TensorRef{} : read_tensor(settings, "mask"), type};
}

Extents read_extents(const Settings& settings) {
  const std::vector<int64_t> shape = settings.integers("mask_shape");
  const int batches = shape.at(0), heads = shape.at(1), rows = shape.at(2);
  return {nullptr, nullptr, nullptr, rows, batches > 1 ? heads : 0, heads > 1, batches * heads};
}

Indices read_indices(const Settings& settings, const char* name) {
  const std::vector<int64_t> strides = settings.integers(name);
  return {nullptr, strides.at(0), strides.at(1)};
}

Band read_band(const Settings& settings) {
  const std::vector<int64_t> band = settings.integers("band");
  const auto side = [&](int at) -> int { return band.at(at) < 0 ? Band::kUnbounded : band[at]; };
  return {side(0), side(1), band.at(2) != 0};
}

Output read_output(const Settings& settings) {
  Output output = {read_tensor(settings, "out")};
  const std::vector<int64_t> rows = settings.integers("rows");
  output.heads = rows.at(1), output.queries = rows.at(2);
  output.value_size = settings.integer("value_size"), output.chunks = settings.integer("splits");
  output.is_fp32 = settings.integer("is_fp32");
  output.skips_chunks = settings.integer("skips_chunks");
  output.sinks_step = settings.integer("sinks_step");
  output.has_fp32_sinks = settings.integer("has_fp32_sinks");
  return output;
}

Step make_step(const Settings& settings, void (*kernel)(Params), int head_dim, int consumers) {
  const Params planned = read_params(settings, head_dim);
  const TensorRef q = read_tensor(settings, "q");
  const auto queries = encoder_for(
      planned.key_size, {planned.output.heads, q.head, planned.packed_heads.divisor},
      {planned.output.queries, q.row, planned.consumer_queries}, {planned.batches, q.batch});
  // The keys are a sliding window of one tile, and the outer axis moves it. See `window_for`.
  const int64_t block_n = block_n_for(head_dim), rows = planned.keys.divisor;
  const int64_t window = std::min(rows, block_n);
  const auto kv_encoder = [&](const TensorRef& tensor, int columns) {
    return encoder_for(
        columns, {window, tensor.row, block_n}, {settings.integer("key_heads"), tensor.head},
        {settings.integer("key_batches"), tensor.batch}, {rows - window + 1, tensor.row});
  };
  const auto keys = kv_encoder(planned.k_rows, planned.key_size);
  const auto values = kv_encoder(planned.v_rows, planned.output.value_size);
  const Launcher launch(kernel, settings.integer("blocks"), (consumers + 1) * kWarpgroup,
                        sm90::kMaxSharedBytes, planned.cluster.divisor);

  return [=, kept = Unaligned(planned)](const Call& call) {
    Params params = kept.get();
    queries.encode(params.q, call.buffers[kQueries]);
    keys.encode(params.k, params.k_rows.data = call.buffers[kKeys]);
    values.encode(params.v, params.v_rows.data = call.buffers[kValues]);
    void* const* next = call.buffers + kIndices;
    for (Indices* each : {&params.cu_seqlens_q, &params.cu_seqlens_k, &params.seqused_k,
                          &params.table.pages, &params.positions}) {
      each->data = static_cast<const int*>(*next++);
    }
    if (Mask& mask = params.mask; mask.type != MaskType::kNone) {
      mask.data = call.buffers[kMask];
      const uintptr_t pair_bytes = 2 * static_cast<int>(mask.type);
      params.has_mask_pairs = (mask.batch | mask.head | mask.row | params.capacity) % 2 == 0 &&
                              reinterpret_cast<uintptr_t>(mask.data) % pair_bytes == 0;
      params.extents.bind(call.buffers[kExtents]);
      params.table.pages = {params.extents.key_lists, params.capacity, 1};
    }
    params.output.bind(call.buffers);
    // The scale is clamped because zero would turn a masked score, -inf, into NaN. At FLT_MIN all
    // keys already have the same probability.
    const double scale = std::max<double>(call.scalars[0], FLT_MIN);
    params.scale_log2 = scale * M_LOG2E, params.inverse_scale = 1 / scale;
    params.lowest = -FLT_MAX / 2 / std::max(params.scale_log2, 1.f);
    if (const double softcap = call.scalars[1]) {
      params.softcap = std::clamp<double>(softcap / scale, FLT_MIN, FLT_MAX / 4);
      params.softcap_exponent = 2 * M_LOG2E / params.softcap;
    }
    launch(&params, call);
  };
}

}  // namespace pmpp::attention
