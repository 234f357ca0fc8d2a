// The step of a kernel that reads both operands in place, at any strides.
#pragma once

#include "../../driver.h"
#include "../../step.h"

namespace pmpp::gemm {

// The buffers are a, b, out, bias and residual.
template <typename Params>
Step step_in_place(const Launcher& launch, const Params& planned) {
  return [=](const Call& call) {
    Params params = planned;
    params.a.bind(call.buffers[0]);
    params.b.bind(call.buffers[1]);
    params.epilogue.bind(call.buffers + 2);
    launch(&params, call);
  };
}

}  // namespace pmpp::gemm
