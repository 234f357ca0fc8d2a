// The host side of the fitted kernel: from a plan's settings to parameters and tensor maps.
#include <array>

#include "../../../unaligned.h"
#include "../../common/tensor_layout.h"
#include "launch.cuh"

namespace pmpp::gemm::sm90_swap_ab {
namespace {

Feed read_feed(const Settings& settings, int index) {
  if (index >= settings.integer("producers")) return {};
  const auto fields = settings.integers("feed" + std::to_string(index));
  const auto at = [&](int field) -> int { return fields.at(field); };
  return {
      at(0),  at(1),  at(2),  at(3),  at(4),  at(5), {at(6), at(7), at(8)}, {at(9), at(10), at(11)},
      at(12), at(13), at(14), at(15), at(16), at(17)};
}

Order read_order(const Settings& settings) {
  const auto batch = settings.integers("batch");
  const int64_t down = settings.integer("down"), across = settings.integer("across");
  const int64_t band = std::min(settings.integer("band"), down), last_band = (down - 1) / band;
  return {uint32_t(down * across * batch.at(0) * batch.at(1)),
          int(across),
          int(last_band),
          Divider(band * across),
          Divider(band),
          Divider(down - last_band * band),
          Divider(down * across),
          Divider(batch.at(0))};
}

Params read_params(const Settings& settings) {
  const auto out = settings.integers("out"), bias = settings.integers("bias");
  Params params = {};
#define PMPP_READ(field) params.field = settings.integer(#field)
  PMPP_READ(consumers), PMPP_READ(producers), PMPP_READ(stages), PMPP_READ(stage_bytes);
  PMPP_READ(ring_offset), PMPP_READ(readers), PMPP_READ(down_shift), PMPP_READ(cluster_shift);
  PMPP_READ(m), PMPP_READ(n), PMPP_READ(tokens), PMPP_READ(columns), PMPP_READ(slabs);
  PMPP_READ(depth), PMPP_READ(span), PMPP_READ(ping_pong), PMPP_READ(piece), PMPP_READ(gated);
  PMPP_READ(keeps_sums), PMPP_READ(chunk), PMPP_READ(tokens_piece_bytes), PMPP_READ(piece_bytes),
      PMPP_READ(consumer_bytes);
  PMPP_READ(weights_slab_bytes), PMPP_READ(tokens_offset), PMPP_READ(tokens_slab_bytes);
  PMPP_READ(last_row), PMPP_READ(last_column), PMPP_READ(is_swiglu);
  PMPP_READ(groups), PMPP_READ(table_offset), PMPP_READ(offsets_stride);
#undef PMPP_READ
  params.transposed = static_cast<Transposed>(settings.integer("transposed"));
  params.width = std::min(params.tokens, (params.m + 7) & ~7);
  params.order = read_order(settings);
  params.height = Divider(params.tokens << params.down_shift);
  for (int i = 0; i < kWarpgroup / 32; ++i) params.feeds[i] = read_feed(settings, i);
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
  params.is_plain = params.out.staged && params.activation == Activation::kNone && !params.gated;
  return params;
}

}  // namespace

Step prepare_launch(const Settings& settings, void (*kernel)(Params), bool trades_registers) {
  const Params planned = read_params(settings);
  const bool has_bias = settings.integers("bias").at(3) != 0;
  // L2 fetches two slabs of a row at once. If it evicts those first, the second is gone before a
  // stage of one slab comes for it.
  constexpr auto kWhole = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  const bool by_slabs = planned.feeds[0].evicts_first && planned.slabs == 1;
  const auto weights = by_slabs ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : kWhole;
  const std::array<TensorLayout, 3> layouts = {
      {{settings, "a_map", kWhole}, {settings, "b_map", weights}, {settings, "up_map", weights}}};
  const TensorLayout out(settings, "out_map"), last_out(settings, "last_out_map");
  // Registers are traded by whole warpgroups.
  Launcher launch(
      kernel, settings.integer("blocks"),
      planned.consumers * kWarpgroup + (trades_registers ? kWarpgroup : 32 * planned.producers),
      settings.integer("shared_bytes"), 1 << planned.cluster_shift);
  launch.limit_to_resident_clusters();
  return [=, kept = Unaligned(planned)](const Call& call) {
    Params params = kept.get();
    for (int i = 0; i < 3; ++i) layouts[i].encode(params.maps[i], call.buffers[i]);
    out.encode(params.out_maps[0], call.buffers[3]);
    last_out.encode(params.out_maps[1], call.buffers[3]);
    params.out.data = static_cast<char*>(call.buffers[3]);
    if (has_bias) params.bias.data = static_cast<const char*>(call.buffers[4]);
    params.offsets = static_cast<const char*>(call.buffers[5]);
    for (int i = 0; i < 2; ++i) {
      params.out.kept[i] = static_cast<char*>(call.buffers[6 + i]) - params.out.data;
    }
    launch(&params, call);
  };
}

}  // namespace pmpp::gemm::sm90_swap_ab
