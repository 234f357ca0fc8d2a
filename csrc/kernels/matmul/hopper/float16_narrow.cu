#include "kernel.cuh"

namespace pmpp::matmul::hopper {
static const Registration kKernels[] = {
    offer<Float16, 1, 16, 4>("float16"), offer<Float16, 1, 32, 2>("float16"),
    offer<Float16, 1, 32, 4>("float16"), offer<Float16, 1, 64, 1>("float16"),
    offer<Float16, 1, 64, 2>("float16"), offer<Float16, 1, 96, 1>("float16"),

};
}  // namespace pmpp::matmul::hopper
