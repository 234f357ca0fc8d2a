// All that the bindings need from CUDA. The tests link a stand-in, to run the rest on the CPU.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/core/DispatchKey.h>
#include <c10/util/FunctionRef.h>
#include <cuda_runtime_api.h>

namespace pmpp::bindings {

extern const c10::DispatchKey kDeviceKey;
extern const c10::DispatchKey kDeviceAutogradKey;
extern const c10::DispatchKey kDeviceAutocastKey;

c10::Allocator* device_allocator();

// Each calls `body` with the device and its primary context current on this thread.
void prepare_on(c10::DeviceIndex device, c10::function_ref<void()> body);
void launch_on(c10::DeviceIndex device, c10::function_ref<void(cudaStream_t)> body);

}  // namespace pmpp::bindings
