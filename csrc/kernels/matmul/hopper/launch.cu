// The host side of the Hopper matmul: from a plan's settings to parameters and tensor maps.
#include <algorithm>
#include <array>

#include "../../driver.h"
#include "launch.cuh"

namespace pmpp::matmul::hopper {
namespace {

// All of a rank-4 tensor map but its address.
class TensorLayout {
 public:
  // The setting lists the element's bytes, four sizes, three strides in bytes, and the box.
  TensorLayout(const Settings& settings, const std::string& name) {
    const auto fields = settings.integers(name);
    if (fields.empty()) return;
    // Copies do not look at 16-bit values; fp32 ones are rounded to TF32 on their way in.
    type_ = fields[0] == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    std::copy_n(&fields[1], 4, sizes_);
    std::copy_n(&fields[5], 3, strides_);
    std::copy_n(&fields[8], 2, box_);
    const int row_bytes = box_[0] * fields[0];
    swizzle_ = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
               : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                 : CU_TENSOR_MAP_SWIZZLE_32B;
    }

  void encode(CUtensorMap& map, void* address) const {
    static const auto encode_tiled = PMPP_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
    constexpr cuuint32_t kEveryElement[] = {1, 1, 1, 1};
    if (sizes_[0] == 0) return;
    check(encode_tiled(&map, type_, 4, address, sizes_, strides_, box_, kEveryElement,
                       CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "encoding a tensor map");
  }

 private:
  CUtensorMapDataType type_{};
  CUtensorMapSwizzle swizzle_{};
  cuuint64_t sizes_[4] = {}, strides_[3] = {};
  cuuint32_t box_[4] = {1, 1, 1, 1};
};

Feed read_feed(const Settings& settings, const std::string& operand) {
  const auto get = [&](const char* name) -> int { return settings.integer(operand + "_" + name); };
  return {get("transposed"), get("slab_bytes"), get("offset"), get("boxes"),    get("panel"),
          get("sharers"),    get("inner"),      get("outer"),  get("prefetch"), get("read_once")};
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
          get("alternate"),
          get("k_steps"),
          get("split_depth"),
          get("stages"),
          get("stage_bytes"),
          get("staging_offset"),
          get("staging_buffers"),
          get("barrier_offset"),
          static_cast<Store>(get("store")),
          get("plain"), get("early_bias"), get("early_residual"),
          Epilogue(settings)};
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
  return [=](const Call& call) {
    Params params = planned;
    for (int i = 0; i < 3; ++i) layouts[i].encode(params.maps[i], call.buffers[i]);
    params.epilogue.bind(call.buffers + 2);
    launch(&params, call.stream);
  };
}

}  // namespace pmpp::matmul::hopper
