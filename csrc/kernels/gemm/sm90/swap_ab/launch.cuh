// The host side of sm90_swap_ab, which all variants share.
#pragma once

#include "../../../step.h"
#include "params.cuh"

namespace pmpp::gemm::sm90_swap_ab {

// The buffers are the tokens, the weights, the second weights, out, the bias, the offsets, the
// two products that a gated call may keep, and the residual. A joined launch has the tokens, and
// then each product's weights, out and bias. Its kernel takes `JoinedParams`.
Step prepare_launch(const Settings& settings, void (*kernel)(Params), bool uses_setmaxnreg);

}  // namespace pmpp::gemm::sm90_swap_ab
