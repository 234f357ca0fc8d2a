#include "kernel.cuh"

namespace pmpp::matmul::hopper {
static const Registration kKernels[] = {
    offer<Float16, 1, 128, 1>("float16"),
    offer<Float16, 1, 160, 1>("float16"),
    offer<Float16, 2, 128, 1>("float16"),
    offer<Float16, 1, 192, 1, Rows::kShifted>("float16"),
};
}  // namespace pmpp::matmul::hopper
