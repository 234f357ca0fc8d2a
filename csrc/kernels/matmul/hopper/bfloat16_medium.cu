#include "shapes.cuh"

namespace pmpp::matmul::hopper {
static const auto kKernels = offer_medium<BFloat16>();
}
