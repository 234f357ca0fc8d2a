#include "kernel.cuh"

namespace pmpp::matmul::hopper {
static const Registration kKernels[] = {
    offer<BFloat16, 1, 192, 1>("bfloat16"), offer<BFloat16, 1, 224, 1>("bfloat16"),
    offer<BFloat16, 1, 256, 1>("bfloat16"), offer<BFloat16, 2, 160, 1>("bfloat16"),
    offer<BFloat16, 2, 192, 1>("bfloat16"), offer<BFloat16, 1, 256, 1, Rows::kShifted>("bfloat16"),
};
}  // namespace pmpp::matmul::hopper
