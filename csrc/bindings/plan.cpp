#include "plan.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/SmallVector.h>

#include <sstream>

#include "device.h"

namespace pmpp::bindings {

Plan::Plan(const std::string& text, const c10::FunctionSchema& schema, Arguments arguments)
    : has_second_(schema.returns().size() == 2) {
  for (size_t position = 0; position < arguments.size(); ++position) {
    const at::Tensor* tensor = tensor_in(arguments[position]);
    if (tensor && !tensor->is_cpu()) device_ = tensor->device().index();
    if (arguments[position].isDouble()) {
      TORCH_CHECK(scalar_ < 0, schema.name(), " has two float arguments, and a step takes one");
      scalar_ = position;
    }
  }

  std::istringstream lines(text);
  std::string line;
  std::getline(lines, line);
  const Settings memory(line);
  shape_ = memory.integers("shape");
  strides_ = memory.integers("strides");
  dtype_ = c10::getStringToDtypeMap().at(memory.word("dtype"));
  scratch_bytes_ = memory.integer("scratch");

  prepare_on(device_, [&] {
    while (std::getline(lines, line)) {
      const Settings step(line);
      launches_.push_back({prepare_step(step), find_buffers(step, schema)});
    }
  });
}

std::vector<Plan::Buffer> Plan::find_buffers(const Settings& step,
                                             const c10::FunctionSchema& schema) {
  const std::vector<int64_t> offsets = step.integers("offsets");
  std::vector<Buffer> buffers;
  for (const std::string& name : step.words("buffers")) {
    const std::optional<int> source = name == "out"       ? kOut
                                      : name == "second"  ? kSecond
                                      : name == "scratch" ? kScratch
                                                          : schema.argumentIndexWithName(name);
    TORCH_CHECK(source, "the plan for ", schema.name(), " names an unknown buffer, ", name);
    buffers.push_back({*source, offsets.at(buffers.size())});
  }
  return buffers;
}

void Plan::run_into(Arguments arguments, const at::Tensor& out) const {
  launch_on(device_, [&](cudaStream_t stream) {
    launch(arguments, out.mutable_data_ptr(), nullptr, stream);
  });
}

std::array<at::Tensor, 2> Plan::run(Arguments arguments) const {
  std::array<at::Tensor, 2> results;
  launch_on(device_, [&](cudaStream_t stream) {
    const auto allocate = [&](at::Tensor& result) {
      result = at::detail::empty_strided_generic(shape_, strides_, device_allocator(),
                                                 c10::DispatchKeySet(kDeviceKey), dtype_);
      return result.mutable_data_ptr();
    };
    void* const out = allocate(results[0]);
    launch(arguments, out, has_second_ ? allocate(results[1]) : nullptr, stream);
  });
  return results;
}

void Plan::launch(Arguments arguments, void* out, void* second, cudaStream_t stream) const {
  // Freed on return, which is safe: the allocator reuses it only for later work on this stream.
  const c10::DataPtr scratch =
      scratch_bytes_ ? device_allocator()->allocate(scratch_bytes_) : c10::DataPtr();
  const auto address_of = [&](int source) -> void* {
    if (source == kOut) return out;
    if (source == kSecond) return second;
    if (source == kScratch) return scratch.get();
    const at::Tensor* tensor = tensor_in(arguments[source]);
    return tensor ? const_cast<void*>(tensor->const_data_ptr()) : nullptr;
  };
  const double scalar = scalar_ < 0 ? 0.0 : arguments[scalar_].toDouble();

  for (const Launch& each : launches_) {
    c10::SmallVector<void*, 8> addresses;
    for (const Buffer& buffer : each.buffers) {
      char* base = static_cast<char*>(address_of(buffer.source));
      addresses.push_back(base ? base + buffer.offset : nullptr);
    }
    each.step({addresses.data(), scalar, stream});
  }
}

}  // namespace pmpp::bindings
