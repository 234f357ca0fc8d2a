// An op's autocast rule, applied with no Python.
#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "arguments.h"
#include "device.h"

namespace pmpp::bindings {

constexpr c10::ScalarType kEligible[] = {c10::kHalf, c10::kBFloat16, c10::kFloat};

// torch caches a weight's cast until the autocast region ends. It returns that cast even if it was
// made for another dtype or with gradients off, so those two cases cast again.
inline at::Tensor lowered(const at::Tensor& tensor, c10::ScalarType dtype, c10::DeviceType device) {
  at::Tensor kept = at::autocast::cached_cast(dtype, tensor, device);
  const bool needs_grad = tensor.requires_grad() && c10::GradMode::is_enabled();
  const bool fits = kept.scalar_type() == dtype && (kept.requires_grad() || !needs_grad);
  return fits ? kept : tensor.to(dtype);
}

// Lowers the arguments on `stack` and calls `op` again. `lowers` has an entry for each tensor, with
// a bit for each dtype that is lowered, as `pmpp.registration.autocast.table` gives it.
inline void call_lowered(const c10::OperatorHandle& op, const std::vector<int64_t>& lowers,
                         torch::jit::Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::DeviceType device = c10::dispatchKeyToDeviceType(kDeviceKey);
  const c10::ScalarType dtype = at::autocast::get_autocast_dtype(device);
  c10::IValue* const arguments = stack.data() + stack.size() - op.schema().arguments().size();
  for (size_t position = 0; position < lowers.size(); ++position) {
    const at::Tensor* tensor = tensor_in(arguments[position]);
    if (!tensor || tensor->scalar_type() == dtype) continue;
    const auto bit =
        std::find(std::begin(kEligible), std::end(kEligible), tensor->scalar_type()) - kEligible;
    if (lowers[position] >> bit & 1) arguments[position] = lowered(*tensor, dtype, device);
  }
  op.callBoxed(stack);
}

}  // namespace pmpp::bindings
