// The step that launches a kernel which Triton has compiled and loaded, with no Python.
// `pmpp.registration.triton_recorder` writes its settings.
#include <c10/util/SmallVector.h>
#include <c10/util/bit_cast.h>

#include "../kernels/driver.h"
#include "../kernels/step.h"

namespace pmpp::bindings {
namespace {

// Where a kernel parameter's value comes from. As `Source` in the recorder.
enum Source { kLiteral, kBuffer, kFloat32, kFloat64, kTensorMap };

// A TMA descriptor without its address. Triton chose the element type and the swizzle when it
// compiled the kernel, and the other arguments of the encoder are those of Triton's own launcher.
class Descriptor {
 public:
  // The element type and the swizzle, then a size, a stride in bytes and a box size for each axis,
  // the fastest axis first.
  explicit Descriptor(const std::vector<int64_t>& fields)
      : type_(static_cast<CUtensorMapDataType>(fields.at(0))),
        swizzle_(static_cast<CUtensorMapSwizzle>(fields.at(1))) {
    for (size_t i = 2; i < fields.size(); i += 3) {
      sizes_.push_back(fields.at(i));
      strides_.push_back(fields.at(i + 1));
      box_.push_back(fields.at(i + 2));
    }
  }

  void encode(CUtensorMap& map, void* address) const {
    static const auto encode_tiled = PMPP_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
    constexpr cuuint32_t kEveryElement[] = {1, 1, 1, 1, 1};
    // The driver takes no stride for the fastest axis.
    check(encode_tiled(&map, type_, sizes_.size(), address, sizes_.data(), strides_.data() + 1,
                       box_.data(), kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_,
                       CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "encoding a tensor map for a Triton kernel");
  }

 private:
  CUtensorMapDataType type_;
  CUtensorMapSwizzle swizzle_;
  c10::SmallVector<cuuint64_t, 5> sizes_, strides_;
  c10::SmallVector<cuuint32_t, 5> box_;
};

Step prepare_triton(const Settings& settings) {
  const auto function = reinterpret_cast<CUfunction>(settings.integer("function"));
  const std::vector<int64_t> grid = settings.integers("grid");
  CUlaunchConfig planned = {};
  planned.gridDimX = grid.at(0);
  planned.gridDimY = grid.at(1);
  planned.gridDimZ = grid.at(2);
  planned.blockDimX = 32 * settings.integer("warps");
  planned.blockDimY = planned.blockDimZ = 1;
  planned.sharedMemBytes = settings.integer("shared_bytes");
  planned.numAttrs = settings.integer("pdl");

  // One entry of each for every parameter. A value is the literal itself, or an index into the
  // call's buffers, the call's scalars or `descriptors`.
  const std::vector<int64_t> sources = settings.integers("sources");
  const std::vector<int64_t> values = settings.integers("values");
  // The buffer that each descriptor addresses, and its layout.
  std::vector<std::pair<int64_t, Descriptor>> descriptors;
  for (const int64_t buffer : settings.integers("descriptor_buffers")) {
    const std::string name = "descriptor" + std::to_string(descriptors.size());
    descriptors.emplace_back(buffer, settings.integers(name));
  }

  return [function, planned, sources, values, descriptors](const Call& call) {
    static const auto launch_kernel = PMPP_DRIVER_FUNCTION(cuLaunchKernelEx);
    if (!(planned.gridDimX && planned.gridDimY && planned.gridDimZ)) return;
    std::vector<CUtensorMap> maps(descriptors.size());
    for (size_t i = 0; i < maps.size(); ++i) {
      descriptors[i].second.encode(maps[i], call.buffers[descriptors[i].first]);
    }
    // The driver reads from each word only as many bytes as its parameter has.
    c10::SmallVector<int64_t, 64> words(values.begin(), values.end());
    c10::SmallVector<void*, 64> parameters;
    for (size_t i = 0; i < sources.size(); ++i) {
      int64_t& word = words[i];
      if (sources[i] == kBuffer) word = reinterpret_cast<intptr_t>(call.buffers[word]);
      if (sources[i] == kFloat32) word = c10::bit_cast<int32_t, float>(call.scalars[word]);
      if (sources[i] == kFloat64) word = c10::bit_cast<int64_t>(call.scalars[word]);
      parameters.push_back(sources[i] == kTensorMap ? static_cast<void*>(&maps[word]) : &word);
    }

    CUlaunchAttribute pdl = {};
    pdl.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    pdl.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config = planned;
    config.hStream = call.stream;
    config.attrs = &pdl;
    check(launch_kernel(&config, function, parameters.data(), nullptr),
          "launching a Triton kernel");
  };
}

const Registration triton("triton", prepare_triton);

}  // namespace
}  // namespace pmpp::bindings
