#include "kernel.cuh"

namespace pmpp::matmul::hopper {
static const Registration kKernels[] = {
    offer<SplitFloat32, 1, 32>("split"),
    offer<SplitFloat32, 1, 128>("split"),
    offer<TFloat32, 1, 64>("tf32"),
    offer<TFloat32, 1, 256>("tf32"),
};
}  // namespace pmpp::matmul::hopper
