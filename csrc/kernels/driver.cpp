#include "driver.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <tuple>

namespace pmpp {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10;

[[noreturn]] void fail(const char* what, const char* reason) {
  throw std::runtime_error(std::string("pmpp: ") + what + " failed: " + reason);
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so not left for torch's next check to find.
  fail(what, cudaGetErrorString(status));
}

void check(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  PMPP_DRIVER_FUNCTION(cuGetErrorString)(status, &reason);
  fail(what, reason ? reason : "unknown driver error");
}

void* driver_function(const char* name, int version) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  if (!function) fail(name, "the driver is older than CUDA 12");
  return function;
}

Launcher::Launcher(const void* kernel, dim3 grid, dim3 block, int shared_bytes, int cluster)
    : grid_(grid), block_(block), shared_bytes_(shared_bytes), cluster_(cluster) {
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, kernel), "loading a kernel");
  has_pdl_wait_ = compiled.ptxVersion >= 90;
  if (shared_bytes + compiled.sharedSizeBytes > kDefaultSharedBytes) {
    // It is raised to the card's limit, since plans with other needs share the kernel.
    int device, limit;
    check(cudaGetDevice(&device), "finding the current device");
    check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          "reading a device attribute");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               limit - compiled.sharedSizeBytes),
          "raising a kernel's shared memory");
  }
  check(cudaGetFuncBySymbol(&function_, kernel), "loading a kernel");
}

void Launcher::limit_to_resident_clusters() {
  if (cluster_ == 1) return;
  // The answers are cached, since the occupancy query would slow the planning of each new size.
  static std::mutex mutex;
  static auto& known = *new std::map<std::tuple<CUfunction, unsigned, unsigned, unsigned>, int>;
  const std::lock_guard lock(mutex);
  int& most = known[{function_, block_.x * block_.y * block_.z, shared_bytes_, cluster_}];
  if (most == 0) {
    CUlaunchAttribute cluster;
    CUlaunchConfig launch = config(&cluster);
    // More than any card runs at once, so that the answer holds for every grid.
    launch.gridDimX = 4096 * cluster_;
    int clusters;
    check(PMPP_DRIVER_FUNCTION(cuOccupancyMaxActiveClusters)(&clusters, function_, &launch),
          "counting resident clusters");
    most = std::max(clusters, 1);
  }
  grid_.x = std::min(grid_.x, most * cluster_);
}

CUlaunchConfig Launcher::config(CUlaunchAttribute* attributes) const {
  CUlaunchConfig launch{grid_.x, grid_.y, grid_.z, block_.x, block_.y, block_.z, shared_bytes_};
  launch.attrs = attributes;
  if (cluster_ > 1) {
    CUlaunchAttribute& clusters = attributes[launch.numAttrs++];
    clusters.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    clusters.value.clusterDim = {cluster_, 1, 1};
  }
  return launch;
}

void Launcher::start(const CUlaunchConfig& launch, const void* params) const {
  static const auto launch_kernel = PMPP_DRIVER_FUNCTION(cuLaunchKernelEx);
  void* arguments[] = {const_cast<void*>(params)};
  check(launch_kernel(&launch, function_, arguments, nullptr), "launching a kernel");
}

}  // namespace pmpp
