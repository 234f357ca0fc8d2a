#include "kernel.cuh"

namespace pmpp::matmul::hopper {
static const Registration kKernels[] = {
    offer<Float16, 1, 192, 1>("float16"), offer<Float16, 1, 224, 1>("float16"),
    offer<Float16, 1, 256, 1>("float16"), offer<Float16, 2, 160, 1>("float16"),
    offer<Float16, 2, 192, 1>("float16"), offer<Float16, 1, 256, 1, Rows::kShifted>("float16"),
};
}  // namespace pmpp::matmul::hopper
