#include "kernel.cuh"

namespace pmpp::matmul::hopper {
static const Registration kKernels[] = {
    offer<BFloat16, 1, 16, 4>("bfloat16"), offer<BFloat16, 1, 32, 2>("bfloat16"),
    offer<BFloat16, 1, 32, 4>("bfloat16"), offer<BFloat16, 1, 64, 1>("bfloat16"),
    offer<BFloat16, 1, 64, 2>("bfloat16"), offer<BFloat16, 1, 96, 1>("bfloat16"),

};
}  // namespace pmpp::matmul::hopper
