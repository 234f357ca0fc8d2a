// A plan from `pmpp.native.plan`, read once and then run with nothing but addresses.
#pragma once

#include <ATen/core/function_schema.h>

#include <array>
#include <string>
#include <vector>

#include "../kernels/step.h"
#include "arguments.h"

namespace pmpp::bindings {

class Plan {
 public:
  // Prepares the kernels that `text` names, for calls like this one.
  Plan(const std::string& text, const c10::FunctionSchema& schema, Arguments arguments);

  void run_into(Arguments arguments, const at::Tensor& out) const;
  // The result, and a second of the same layout if the op returns two.
  std::array<at::Tensor, 2> run(Arguments arguments) const;

 private:
  struct Buffer {
    // An argument's position, or one of those below.
    int source;
    int64_t offset;
  };
  static constexpr int kOut = -1, kSecond = -2, kScratch = -3;

  struct Launch {
    Step step;
    std::vector<Buffer> buffers;
  };

  static std::vector<Buffer> find_buffers(const Settings& step, const c10::FunctionSchema& schema);
  void launch(Arguments arguments, void* out, void* second, cudaStream_t stream) const;

  c10::DeviceIndex device_ = 0;
  std::vector<int64_t> shape_, strides_;
  c10::ScalarType dtype_;
  int64_t scratch_bytes_;
  bool has_second_;
  // The position of the float argument, if there is one.
  int scalar_ = -1;
  std::vector<Launch> launches_;
};

}  // namespace pmpp::bindings
