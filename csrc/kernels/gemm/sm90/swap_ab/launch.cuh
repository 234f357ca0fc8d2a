#pragma once

#include "../../../step.h"
#include "params.cuh"

namespace pmpp::gemm::sm90_swap_ab {

// The buffers are the tokens, the weights, the second weights, out, the bias, the offsets, and the
// two sums that a gated product may keep.
Step prepare_launch(const Settings& settings, void (*kernel)(Params), bool trades_registers);

}  // namespace pmpp::gemm::sm90_swap_ab
