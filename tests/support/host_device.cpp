// Stands in for csrc/bindings/device.cpp, so that the rest of the bindings serve CPU tensors.
#include <c10/core/CPUAllocator.h>

#include "bindings/device.h"
#include "kernels/driver.h"
#include "kernels/step.h"

namespace pmpp {

// The tests put a function of their own here for each driver call of a Triton launch.
extern "C" {
void *cuLaunchKernelEx_stand_in, *cuTensorMapEncodeTiled_stand_in;
}

void* driver_function(const char* name, int) {
  const bool is_launch = name == std::string("cuLaunchKernelEx");
  return is_launch ? cuLaunchKernelEx_stand_in : cuTensorMapEncodeTiled_stand_in;
}

void check(CUresult, const char*) {}

}  // namespace pmpp

namespace pmpp::bindings {

const c10::DispatchKey kDeviceKey = c10::DispatchKey::CPU;
const c10::DispatchKey kDeviceAutogradKey = c10::DispatchKey::AutogradCPU;
const c10::DispatchKey kDeviceAutocastKey = c10::DispatchKey::AutocastCPU;

c10::Allocator* device_allocator() { return c10::GetCPUAllocator(); }
void prepare_on(c10::DeviceIndex, c10::function_ref<void()> body) { body(); }
void launch_on(c10::DeviceIndex, c10::function_ref<void(cudaStream_t)> body) { body(nullptr); }

// out = x + scale * y over `count` floats. An absent y counts as 0; no scale means the call's.
const Registration axpy("axpy", [](const Settings& settings) -> Step {
  return [count = settings.integer("count"), fixed = settings.reals("scale")](const Call& call) {
    float* const* buffers = reinterpret_cast<float* const*>(call.buffers);
    const double scale = fixed.empty() ? call.scalars[0] : fixed[0];
    for (int64_t i = 0; i < count; ++i) {
      buffers[0][i] = buffers[1][i] + (buffers[2] ? scale * buffers[2][i] : 0);
    }
  };
});

}  // namespace pmpp::bindings
