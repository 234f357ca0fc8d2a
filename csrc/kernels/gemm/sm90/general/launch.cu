// The host side of sm90_general: from a plan's settings to parameters and tensor maps.
#include <array>

#include "../../../sm90/tensor_map.h"
#include "../../../unaligned.h"
#include "launch.cuh"

namespace pmpp::gemm::sm90_general {
namespace {

TmaLoad read_load(const Settings& settings, const std::string& operand) {
  const auto get = [&](const char* name) -> int { return settings.integer(operand + "_" + name); };
  const auto step = [&](const char* name) {
    const auto by = settings.integers(operand + "_" + name);
    return BoxStep{int(by.at(0)), int(by.at(1)), int(by.at(2)), int(by.at(3))};
  };
  return {get("transposed"), get("offset"),  get("bytes"),     get("panel_shift"),
          get("boxes"),      get("sharers"), step("next_box"), step("next_share"),
          get("inner"),      get("outer")};
}

Skew read_skew(const Settings& settings, const char* name) {
  const auto fields = settings.integers(name);
  return {int(fields.at(0)), int(fields.at(1)), int(fields.at(2))};
}

Params read_params(const Settings& settings) {
  const auto get = [&](const char* name) -> int { return settings.integer(name); };
  return {{},
          {read_load(settings, "a"), read_load(settings, "b")},
          TileScheduler(settings),
          get("cluster_m"),
          get("cluster_size"),
          get("tile_m"),
          get("consumers"),
          get("ping_pong"),
          get("k_steps"),
          get("last_steps"),
          Divider(get("slices")),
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
          DirectEpilogue(settings),
          static_cast<Activation>(get("second")),
          0};
}

}  // namespace

Step prepare(const Settings& settings, void (*kernel)(Params), int producer_threads) {
  const Params planned = read_params(settings);
  const auto encoder = [&](const char* name) {
    return sm90::TensorMapEncoder(settings.integers(name));
  };
  const std::array encoders = {encoder("a_map"), encoder("b_map"), encoder("out_map")};
  Launcher launch(kernel, settings.integer("blocks"),
                  planned.consumers * kWarpgroup + producer_threads,
                  settings.integer("shared_bytes"), planned.cluster_size);
  launch.limit_to_resident_clusters();
  return [=, kept = Unaligned(planned)](const Call& call) {
    Params params = kept.get();
    for (int i = 0; i < 3; ++i) encoders[i].encode(params.maps[i], call.buffers[i]);
    params.epilogue.bind(call.buffers + 2);
    if (params.second != Activation::kNone) {
      encoders[2].encode(params.maps[3], call.buffers[5]);
      params.second_offset = static_cast<char*>(call.buffers[5]) - params.epilogue.out.data;
    }
    launch(&params, call);
  };
}

}  // namespace pmpp::gemm::sm90_general
