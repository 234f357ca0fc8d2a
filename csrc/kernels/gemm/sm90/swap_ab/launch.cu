// The host side of sm90_swap_ab: from a plan's settings to parameters and tensor maps.
#include <array>
#include <climits>

#include "../../../sm90/tensor_map.h"
#include "../../../unaligned.h"
#include "launch.cuh"

namespace pmpp::gemm::sm90_swap_ab {
namespace {

TmaLoad read_load(const Settings& settings, int index) {
  if (index >= settings.integer("producers")) return {};
  const auto fields = settings.integers("load" + std::to_string(index));
  const auto at = [&](int field) -> int { return fields.at(field); };
  return {
      at(0),  at(1),  at(2),  at(3),  at(4),  at(5), {at(6), at(7), at(8)}, {at(9), at(10), at(11)},
      at(12), at(13), at(14), at(15), at(16), at(17)};
}

Params read_params(const Settings& settings) {
  const auto out = settings.integers("out"), bias = settings.integers("bias");
  Params params = {};
#define PMPP_READ(field) params.field = settings.integer(#field)
  PMPP_READ(consumers), PMPP_READ(producers), PMPP_READ(stages), PMPP_READ(stage_bytes);
  PMPP_READ(readers), PMPP_READ(cluster_m_shift), PMPP_READ(cluster_shift);
  PMPP_READ(m), PMPP_READ(n), PMPP_READ(tokens), PMPP_READ(columns);
  PMPP_READ(ping_pong), PMPP_READ(gated), PMPP_READ(consumer_bytes), PMPP_READ(tokens_offset);
  PMPP_READ(last_row), PMPP_READ(last_column), PMPP_READ(is_swiglu);
  PMPP_READ(groups), PMPP_READ(table_offset), PMPP_READ(offsets_stride);
  PMPP_READ(pipeline_offset), PMPP_READ(atom_weights), PMPP_READ(stores_aux);
  PMPP_READ(stage_k_blocks), PMPP_READ(k_blocks), PMPP_READ(slice_k_blocks);
  PMPP_READ(chunk_k_blocks), PMPP_READ(atom_bytes), PMPP_READ(tokens_panel_bytes);
  PMPP_READ(weights_k_block_bytes), PMPP_READ(tokens_k_block_bytes);
#undef PMPP_READ
  params.transposed = static_cast<Transposed>(settings.integer("transposed"));
  params.width = std::min(params.tokens, (params.m + 7) & ~7);
  const auto batch = settings.integers("batch");
  const int64_t tiles_m = settings.integer("tiles_m"), tiles_n = settings.integer("tiles_n");
  params.tile_count = tiles_m * tiles_n * batch.at(0) * batch.at(1);
  params.order = RasterOrder(tiles_m, tiles_n, settings.integer("raster_group"), batch.at(0));
  params.height = Divider(params.tokens << params.cluster_m_shift);
  for (int i = 0; i < kWarpgroup / 32; ++i) params.loads[i] = read_load(settings, i);
  params.activation = static_cast<Activation>(settings.integer("activation"));
  params.out = {nullptr,
                out.at(0),
                out.at(1),
                out.at(2),
                out.at(3),
                out.at(4) == 4,
                int(settings.integer("staged")),
                int(settings.integer("swapped")),
                !settings.integers("out_map").empty()};
  params.bias = {nullptr, bias.at(0), bias.at(1), bias.at(2), bias.at(3) == 4};
  const auto residual = settings.integers("residual");
  if (!residual.empty()) params.residual = {nullptr, residual[0], residual.at(1), residual.at(2)};
  params.is_plain = params.out.staged && params.activation == Activation::kNone && !params.gated;
  return params;
}

// The step of a joined launch. `common` is what its products share.
Step prepare_joined(const Settings& settings, const Params& common, const Launcher& launch,
                    const sm90::TensorMapEncoder& tokens, CUtensorMapL2promotion promotion) {
  JoinedParams planned = {common};
  std::vector<sm90::TensorMapEncoder> weights;
  std::array<bool, JoinedParams::kMaxProducts> has_bias = {};
  for (auto& span : planned.spans) span.first = INT_MAX;
  for (int i = 0; i < settings.integer("joined"); ++i) {
    const std::string name = "product" + std::to_string(i);
    const auto fields = settings.integers(name);
    planned.spans[i] = {int(fields.at(0)), int(fields.at(1)), int(fields.at(2))};
    planned.outs[i] = common.out, planned.outs[i].row = fields.at(3);
    planned.biases[i] = {nullptr, fields.at(4), 0, 0, fields.at(5) == 4};
    has_bias[i] = fields.at(5);
    weights.emplace_back(settings.integers(name + "_map"), promotion);
  }
  return [=, kept = Unaligned(planned)](const Call& call) {
    JoinedParams params = kept.get();
    tokens.encode(params.maps[0], call.buffers[0]);
    for (size_t i = 0; i < weights.size(); ++i) {
      void* const* buffers = call.buffers + 1 + 3 * i;
      weights[i].encode(params.weights[i], buffers[0]);
      params.outs[i].data = static_cast<char*>(buffers[1]);
      if (has_bias[i]) params.biases[i].data = static_cast<const char*>(buffers[2]);
    }
    launch(&params, call);
  };
}

}  // namespace

Step prepare_launch(const Settings& settings, void (*kernel)(Params), bool uses_setmaxnreg) {
  const Params planned = read_params(settings);
  const bool has_bias = settings.integers("bias").at(3) != 0;
  const bool has_residual = !settings.integers("residual").empty();
  // With 256-byte promotion, L2 fetches two k_blocks of a row at once. Under evict-first, the
  // second is gone before the next stage asks for it, so stages of one k_block promote only 128
  // bytes.
  constexpr auto kPromote256 = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  const bool promotes_128 = planned.loads[0].evicts_first && planned.stage_k_blocks == 1;
  const auto weights = promotes_128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : kPromote256;
  const auto encoder = [&](const char* name, auto... promotion) {
    return sm90::TensorMapEncoder(settings.integers(name), promotion...);
  };
  const std::array encoders = {encoder("a_map", kPromote256), encoder("b_map", weights),
                               encoder("up_map", weights)};
  const auto out = encoder("out_map"), last_out = encoder("last_out_map");
  // setmaxnreg acts on whole warpgroups, so it needs a full one of producers.
  Launcher launch(
      kernel, settings.integer("blocks"),
      planned.consumers * kWarpgroup + (uses_setmaxnreg ? kWarpgroup : 32 * planned.producers),
      settings.integer("shared_bytes"), 1 << planned.cluster_shift);
  launch.limit_to_resident_clusters();
  if (settings.integer("joined")) {
    return prepare_joined(settings, planned, launch, encoders[0], weights);
  }
  return [=, kept = Unaligned(planned)](const Call& call) {
    Params params = kept.get();
    for (int i = 0; i < 3; ++i) encoders[i].encode(params.maps[i], call.buffers[i]);
    out.encode(params.out_maps[0], call.buffers[3]);
    last_out.encode(params.out_maps[1], call.buffers[3]);
    params.out.data = static_cast<char*>(call.buffers[3]);
    if (has_bias) params.bias.data = static_cast<const char*>(call.buffers[4]);
    params.offsets = static_cast<const char*>(call.buffers[5]);
    for (int i = 0; i < 2; ++i) {
      params.out.kept[i] = static_cast<char*>(call.buffers[6 + i]) - params.out.data;
    }
    if (has_residual) params.residual.data = static_cast<const char*>(call.buffers[8]);
    if (params.residual.data == params.out.data) {
      // Tiles must not overlap at the edges here, since one would add what the other has written.
      params.last_row = (params.m - 1) / params.tokens * params.tokens;
      params.last_column = (params.n - 1) / params.columns * params.columns;
    }
    launch(&params, call);
  };
}

}  // namespace pmpp::gemm::sm90_swap_ab
