// Driver calls, reached through the runtime so that nothing links to libcuda.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "call.h"

namespace pmpp {

// Each throws, naming `what`, unless the status is success.
void check(cudaError_t status, const char* what);
void check(CUresult status, const char* what);

// In the form that it has in that version of CUDA, which the driver must support.
void* driver_function(const char* name, int version = 12000);

#define PMPP_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&name)>(::pmpp::driver_function(#name))

// A kernel with its launch shape, on the device that was current when it was made.
//
// From Hopper on, programmatic dependent launch (PDL) lets a kernel begin while the one before it
// still runs. So every kernel calls `ptx::pdl_wait()` before it reads or writes global memory.
class Launcher {
 public:
  // The kernel takes one argument, a struct. Clusters lie along the grid's x.
  template <typename Params>
  Launcher(void (*kernel)(Params), dim3 grid, dim3 block, int shared_bytes = 0, int cluster = 1)
      : Launcher(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, cluster) {}

  // Shrinks the grid to the clusters that the card runs at once, for a persistent kernel.
  void limit_to_resident_clusters();

  // Defined in call.cpp.
  void operator()(const void* params, const Call& call) const;

 private:
  Launcher(const void* kernel, dim3 grid, dim3 block, int shared_bytes, int cluster);
  // The launch's shape. Any cluster becomes the first of `attributes`.
  CUlaunchConfig config(CUlaunchAttribute* attributes) const;
  void start(const CUlaunchConfig& launch, const void* params) const;

  CUfunction function_;
  dim3 grid_, block_;
  unsigned shared_bytes_, cluster_;
  // False for code that was compiled for a card before Hopper, whichever card runs it.
  bool has_pdl_wait_;
};

}  // namespace pmpp
