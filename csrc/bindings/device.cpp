#include "device.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "../kernels/driver.h"

namespace pmpp::bindings {
namespace {

// torch's guard does nothing when the device is already the thread's, which device 0 is even for a
// new thread with no context. The runtime would bind one on demand; the driver does not.
void bind_primary_context(c10::DeviceIndex device) {
  static const auto current_context = PMPP_DRIVER_FUNCTION(cuCtxGetCurrent);
  CUcontext context = nullptr;
  check(current_context(&context), "finding the current context");
  if (!context) check(cudaSetDevice(device), "selecting the device");
}

}  // namespace

const c10::DispatchKey kDeviceKey = c10::DispatchKey::CUDA;
const c10::DispatchKey kDeviceAutogradKey = c10::DispatchKey::AutogradCUDA;
const c10::DispatchKey kDeviceAutocastKey = c10::DispatchKey::AutocastCUDA;

c10::Allocator* device_allocator() { return c10::cuda::CUDACachingAllocator::get(); }

void prepare_on(c10::DeviceIndex device, c10::function_ref<void()> body) {
  const c10::cuda::CUDAGuard guard(device);
  // Loading a kernel is no work for a stream, so a capture in progress need not object to it.
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  bind_primary_context(device);
  body();
}

void launch_on(c10::DeviceIndex device, c10::function_ref<void(cudaStream_t)> body) {
  const c10::cuda::CUDAGuard guard(device);
  bind_primary_context(device);
  body(c10::cuda::getCurrentCUDAStream(device).stream());
}

}  // namespace pmpp::bindings
