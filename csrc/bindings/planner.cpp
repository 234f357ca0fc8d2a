#include "planner.h"

namespace pmpp::bindings {
namespace {

// The plans kept for each overload. Each holds a few kilobytes of host memory.
constexpr size_t kCapacity = 4096;

}  // namespace

std::shared_ptr<const Plan> Planner::plan_for(Arguments arguments, const at::Tensor* out) {
  const Signature signature(arguments, out);
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = plans_.find(signature); found != plans_.end()) {
      order_.splice(order_.end(), order_, found->second.place);
      return found->second.plan;
    }
  }

  // The lock is released here, because Python takes the GIL, whose holder may wait for the lock.
  torch::jit::Stack stack(arguments.begin(), arguments.end());
  if (!out) stack.emplace_back();
  python_.callBoxedForDispatchKey(kPythonKernel, stack);
  const std::string& text = stack[0].toStringRef();
  const bool is_cacheable = stack[1].toBool();
  const auto plan =
      text.empty() ? nullptr : std::make_shared<const Plan>(text, op_.schema(), arguments);
  if (!is_cacheable) return plan;

  const std::lock_guard lock(mutex_);
  const auto [entry, is_added] = plans_.try_emplace(signature);
  if (is_added) entry->second = {plan, order_.insert(order_.end(), &entry->first)};
  if (plans_.size() > kCapacity) {
    plans_.erase(plans_.find(*order_.front()));
    order_.pop_front();
  }
  return plan;
}

}  // namespace pmpp::bindings
