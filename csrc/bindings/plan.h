// A plan from `pmpp.core.plan`, read once and then run with nothing but addresses.
#pragma once

#include <ATen/core/function_schema.h>
#include <c10/util/SmallVector.h>

#include <string>
#include <vector>

#include "../kernels/step.h"
#include "arguments.h"

namespace pmpp::bindings {

using Results = c10::SmallVector<at::Tensor, 2>;

class Plan {
 public:
  // Prepares the kernels that `text` names, for calls like this one.
  Plan(const std::string& text, const c10::FunctionSchema& schema, Arguments arguments);

  void run_into(Arguments arguments, const at::Tensor& out) const;
  Results run(Arguments arguments) const;

 private:
  struct Buffer {
    // An argument's position, `kScratch`, or `kOut` minus a result's position.
    int source;
    int64_t offset;
  };
  static constexpr int kScratch = -1, kOut = -2;

  struct Layout {
    std::vector<int64_t> shape, strides;
    c10::ScalarType dtype;
  };

  struct Launch {
    Step step;
    std::vector<Buffer> buffers;
  };

  static std::vector<Buffer> find_buffers(const Settings& step, const c10::FunctionSchema& schema);
  void launch(Arguments arguments, void* const* results, cudaStream_t stream) const;

  c10::DeviceIndex device_ = 0;
  std::vector<Layout> results_;
  int64_t scratch_bytes_;
  // The positions of the `float` and `Scalar` arguments.
  std::vector<int> scalars_;
  std::vector<Launch> launches_;
};

}  // namespace pmpp::bindings
