// Reads the settings of `pmpp.ops.attention.backward_cuda`, and launches.
#include <algorithm>
#include <cfloat>

#include "../../sm90/tensor_map.h"
#include "../../unaligned.h"
#include "launch.cuh"

namespace pmpp::attention::backward {
namespace {

// A pass's buffers. The first four are Q, dO, K and V.
enum Buffer { kMask = 4, kRecords, kGradients };

// `shape` is (batch, heads, rows, columns), and a box is one panel of `rows` rows.
sm90::TensorMapEncoder encoder_for(const std::vector<int64_t>& shape, const TensorRef& tensor,
                                   int rows) {
  constexpr int kBytes = 2;
  return sm90::TensorMapEncoder({kBytes, shape.at(3), shape[2], shape[1], shape[0], 1,
                                 kBytes * tensor.row, kBytes * tensor.head, kBytes * tensor.batch,
                                 0, kPanel, rows, 1});
}

}  // namespace

TensorRef read_strides(const Settings& settings, const char* name) {
  const std::vector<int64_t> strides = settings.integers(name);
  return {nullptr, strides.at(0), strides.at(1), strides.at(2)};
}

Records read_records(const Settings& settings) {
  const std::vector<int64_t> shape = settings.integers("query_shape");
  const int tiles = (shape.at(2) + kTileRows - 1) / kTileRows + 1;
  return {nullptr, nullptr, static_cast<int>(shape[1]), tiles};
}

Gradients read_gradients(const Settings& settings, bool of_keys) {
  const std::vector<int64_t> shape = settings.integers(of_keys ? "key_shape" : "query_shape");
  Gradients gradients = {{read_strides(settings, of_keys ? "dk" : "dq")}};
  gradients.batches = shape.at(0), gradients.heads = shape.at(1), gradients.rows = shape.at(2);
  gradients.columns[0] = shape.at(3), gradients.splits = 1;
  if (of_keys) {
    gradients.tensors[1] = read_strides(settings, "dv");
    gradients.columns[1] = settings.integer("value_size");
    gradients.splits = settings.integer("splits");
  }
  return gradients;
}

Step make_step(const Settings& settings, const Launcher& launch, bool of_keys, int block_rows,
               int block_n) {
  Params planned = {};
  planned.mask = read_mask(settings), planned.records = read_records(settings);
  const Gradients& gradients = planned.gradients = read_gradients(settings, of_keys);
  const int matrices = gradients.batches * gradients.heads;
  const int section = std::min<int>(settings.integer("section_heads"), matrices);
  planned.group = Divider(planned.records.heads / settings.integers("key_shape").at(1));
  planned.queries = settings.integers("query_shape").at(2);
  planned.keys = settings.integers("key_shape").at(2);
  planned.blocks = (gradients.rows + block_rows - 1) / block_rows;
  planned.heads = Divider(gradients.heads), planned.splits = Divider(gradients.splits);
  // The last section also takes the heads that are left over.
  planned.last_section = matrices / section - 1;
  planned.section_works = Divider(section * planned.blocks);
  planned.section_heads = Divider(section);
  planned.last_section_heads = Divider(section + matrices % section);
  planned.work_count = matrices * planned.blocks * gradients.splits;

  std::vector<sm90::TensorMapEncoder> encoders;
  for (const char* name : {"q", "grad", "k", "v"}) {
    const bool has_keys = encoders.size() >= 2;
    std::vector<int64_t> shape = settings.integers(has_keys ? "key_shape" : "query_shape");
    if (encoders.size() % 2) shape.at(3) = settings.integer("value_size");
    const int rows = has_keys == of_keys ? block_rows : block_n;
    encoders.push_back(encoder_for(shape, read_strides(settings, name), rows));
  }

  return [=, kept = Unaligned(planned)](const Call& call) {
    Params params = kept.get();
    for (int i = 0; i < 4; ++i) {
      CUtensorMap& map = ((i >= 2) == of_keys ? params.own : params.streamed)[i % 2];
      encoders[i].encode(map, call.buffers[i]);
    }
    params.mask.data = call.buffers[kMask];
    params.records.bind(call.buffers[kRecords]);
    params.gradients.bind(call.buffers + kGradients);
    // The scale is clamped because zero would turn a masked score, -inf, into NaN.
    const double scale = std::max<double>(call.scalars[0], FLT_MIN), soft_cap = call.scalars[1];
    params.scale = call.scalars[0], params.scale_log2 = scale * M_LOG2E;
    params.inverse_scale = 1 / scale;
    params.cap = std::min<double>(soft_cap / scale, FLT_MAX);
    params.inverse_cap = soft_cap ? 2 * M_LOG2E / params.cap : 0;
    launch(&params, call);
  };
}

}  // namespace pmpp::attention::backward
