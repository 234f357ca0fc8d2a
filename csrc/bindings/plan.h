// A plan from `pmpp.core.plan`, read once and then run with nothing but addresses.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/function_schema.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <string>
#include <vector>

#include "../kernels/step.h"
#include "arguments.h"
#include "device.h"

namespace pmpp::bindings {

using Results = c10::SmallVector<at::Tensor, 2>;

class Plan {
 public:
  // Prepares the kernels that `text` names, for calls like this one.
  Plan(const std::string& text, const c10::FunctionSchema& schema, Arguments arguments) {
    for (size_t position = 0; position < arguments.size(); ++position) {
      const at::Tensor* tensor = tensor_in(arguments[position]);
      if (tensor && !tensor->is_cpu()) device_ = tensor->device().index();
      if (is_scalar(schema.arguments()[position])) scalars_.push_back(position);
    }

    const std::vector<std::string> lines = split(text, '\n');
    const Settings memory(lines.at(0));
    for (size_t index = 0; index < std::max<size_t>(schema.returns().size(), 1); ++index) {
      const std::string& name = kResults[index];
      results_.push_back({memory.integers(name + "_shape"), memory.integers(name + "_strides"),
                          c10::getStringToDtypeMap().at(memory.word(name + "_dtype"))});
    }
    scratch_bytes_ = memory.integer("scratch");

    prepare_on(device_, [&] {
      for (size_t index = 1; index < lines.size(); ++index) {
        const Settings step(lines[index]);
        launches_.push_back({prepare_step(step), find_buffers(step, schema)});
      }
    });
  }

  void run_into(Arguments arguments, const at::Tensor& out) const {
    launch_on(device_, [&](cudaStream_t stream) {
      void* const address = out.mutable_data_ptr();
      launch(arguments, &address, stream);
    });
  }

  Results run(Arguments arguments) const {
    Results results;
    launch_on(device_, [&](cudaStream_t stream) {
      void* addresses[std::size(kResults)];
      for (const Layout& layout : results_) {
        results.push_back(
            at::detail::empty_strided_generic(layout.shape, layout.strides, device_allocator(),
                                              c10::DispatchKeySet(kDeviceKey), layout.dtype));
        addresses[results.size() - 1] = results.back().mutable_data_ptr();
      }
      launch(arguments, addresses, stream);
    });
    return results;
  }

 private:
  struct Buffer {
    // An argument's position, `kScratch`, or `kOut` minus a result's position.
    int source;
    int64_t offset;
  };
  static constexpr int kScratch = -1, kOut = -2;
  // As `RESULTS` in `pmpp.core.plan`.
  static inline const std::string kResults[] = {"out", "second", "third", "fourth"};

  struct Layout {
    std::vector<int64_t> shape, strides;
    c10::ScalarType dtype;
  };

  struct Launch {
    Step step;
    std::vector<Buffer> buffers;
  };

  static bool is_scalar(const c10::Argument& parameter) {
    const auto optional = parameter.type()->cast<c10::OptionalType>();
    const c10::TypeKind kind = (optional ? optional->getElementType() : parameter.type())->kind();
    return kind == c10::TypeKind::FloatType || kind == c10::TypeKind::NumberType;
  }

  static std::vector<Buffer> find_buffers(const Settings& step, const c10::FunctionSchema& schema) {
    const std::vector<int64_t> offsets = step.integers("offsets");
    std::vector<Buffer> buffers;
    for (const std::string& name : step.words("buffers")) {
      const int result = std::find(std::begin(kResults), std::end(kResults), name) - kResults;
      const std::optional<int> source = result < int{std::size(kResults)} ? kOut - result
                                        : name == "scratch" ? kScratch
                                                            : schema.argumentIndexWithName(name);
      TORCH_CHECK(source, "the plan for ", schema.name(), " names an unknown buffer, ", name);
      buffers.push_back({*source, offsets.at(buffers.size())});
    }
    return buffers;
  }

  void launch(Arguments arguments, void* const* results, cudaStream_t stream) const {
    // Freed on return, which is safe: the allocator reuses it only for later work on this stream.
    const c10::DataPtr scratch =
        scratch_bytes_ ? device_allocator()->allocate(scratch_bytes_) : c10::DataPtr();
    const auto address_of = [&](int source) -> void* {
      if (source <= kOut) return results[kOut - source];
      if (source == kScratch) return scratch.get();
      const at::Tensor* tensor = tensor_in(arguments[source]);
      return tensor ? const_cast<void*>(tensor->const_data_ptr()) : nullptr;
    };
    c10::SmallVector<double, 4> scalars;
    for (const int position : scalars_) {
      scalars.push_back(arguments[position].isDouble() ? arguments[position].toDouble() : 0.0);
    }

    for (const Launch& each : launches_) {
      c10::SmallVector<void*, 8> addresses;
      for (const Buffer& buffer : each.buffers) {
        char* base = static_cast<char*>(address_of(buffer.source));
        addresses.push_back(base ? base + buffer.offset : nullptr);
      }
      each.step({addresses.data(), scalars.data(), stream});
    }
  }

  c10::DeviceIndex device_ = 0;
  std::vector<Layout> results_;
  int64_t scratch_bytes_;
  // The positions of the `float` and `Scalar` arguments.
  std::vector<int> scalars_;
  std::vector<Launch> launches_;
};

}  // namespace pmpp::bindings
