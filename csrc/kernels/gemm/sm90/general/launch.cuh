// The host side of sm90_general, which all variants share.
#pragma once

#include "params.cuh"

namespace pmpp::gemm::sm90_general {

// The step that launches `kernel` on the buffers a, b, out, bias, residual and second output.
Step prepare(const Settings& settings, void (*kernel)(Params), int producer_threads);

}  // namespace pmpp::gemm::sm90_general
