#include "kernel.cuh"

namespace pmpp::matmul::hopper {
static const Registration kKernels[] = {
    offer<SplitFloat32, 1, 32>(),
    offer<SplitFloat32, 1, 128>(),
    offer<TFloat32, 1, 64>(),
    offer<TFloat32, 1, 256>(),
};
}  // namespace pmpp::matmul::hopper
