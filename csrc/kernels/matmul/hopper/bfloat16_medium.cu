#include "kernel.cuh"

namespace pmpp::matmul::hopper {
static const Registration kKernels[] = {
    offer<BFloat16, 1, 128, 1>("bfloat16"),
    offer<BFloat16, 1, 160, 1>("bfloat16"),
    offer<BFloat16, 2, 128, 1>("bfloat16"),
    offer<BFloat16, 1, 192, 1, Rows::kShifted>("bfloat16"),
};
}  // namespace pmpp::matmul::hopper
