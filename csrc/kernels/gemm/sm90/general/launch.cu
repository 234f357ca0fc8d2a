// The host side of the Hopper matmul: from a plan's settings to parameters and tensor maps.
#include <array>

#include "../../../unaligned.h"
#include "../../common/tensor_layout.h"
#include "launch.cuh"

namespace pmpp::gemm::sm90_general {
namespace {

Feed read_feed(const Settings& settings, const std::string& operand) {
  const auto get = [&](const char* name) -> int { return settings.integer(operand + "_" + name); };
  const auto move = [&](const char* name) {
    const auto by = settings.integers(operand + "_" + name);
    return Move{int(by.at(0)), int(by.at(1)), int(by.at(2)), int(by.at(3))};
  };
  return {get("transposed"), get("offset"),  get("bytes"),     get("chunk_shift"),
          get("boxes"),      get("sharers"), move("next_box"), move("next_share"),
          get("inner"),      get("outer")};
}

Skew read_skew(const Settings& settings, const char* name) {
  const auto fields = settings.integers(name);
  return {int(fields.at(0)), int(fields.at(1)), int(fields.at(2))};
}

Params read_params(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  return {{},
          {read_feed(settings, "a"), read_feed(settings, "b")},
          Schedule(settings),
          get("cluster_rows"),
          get("cluster_size"),
          get("tile_rows"),
          get("consumers"),
          get("ping_pong"),
          get("k_steps"),
          get("last_steps"),
          Divider(get("spans")),
          get("chunk_steps"),
          get("stages"),
          get("stage_bytes"),
          get("prefetch"),
          get("stages") * get("stage_bytes"),
          get("staging_buffers"),
          get("barrier_offset"),
          static_cast<Store>(get("store")),
          get("k"),
          read_skew(settings, "a_skew"),
          read_skew(settings, "out_skew"),
          Epilogue(settings),
          static_cast<Activation>(get("second")),
          0};
}

}  // namespace

Step prepare(const Settings& settings, void (*kernel)(Params), int producer_threads) {
  const Params planned = read_params(settings);
  const std::array<TensorLayout, 3> layouts = {
      {{settings, "a_map"}, {settings, "b_map"}, {settings, "out_map"}}};
  Launcher launch(kernel, settings.integer("blocks"),
                  planned.consumers * kWarpgroup + producer_threads,
                  settings.integer("shared_bytes"), planned.cluster_size);
  launch.limit_to_resident_clusters();
  return [=, kept = Unaligned(planned)](const Call& call) {
    Params params = kept.get();
    for (int i = 0; i < 3; ++i) layouts[i].encode(params.maps[i], call.buffers[i]);
    params.epilogue.bind(call.buffers + 2);
    if (params.second != Activation::kNone) {
      layouts[2].encode(params.maps[3], call.buffers[5]);
      params.second_offset = static_cast<char*>(call.buffers[5]) - params.epilogue.out.data;
    }
    launch(&params, call);
  };
}

}  // namespace pmpp::gemm::sm90_general
