// One overload's plans, cached by exact signature. Python plans each call that misses.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "plan.h"
#include "signature.h"

namespace pmpp::bindings {

// The key of the Python kernels.
constexpr auto kPythonKernel = c10::DispatchKey::CompositeExplicitAutograd;

class Planner {
 public:
  // `python` is the op that `pmpp.registration.planning` serves for `op`.
  Planner(c10::OperatorHandle op, c10::OperatorHandle python) : op_(op), python_(python) {}

  // Null when the call is for the Python kernel.
  std::shared_ptr<const Plan> plan_for(Arguments arguments, const at::Tensor* out) {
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

 private:
  // The plans kept for each overload. Each holds a few kilobytes of host memory.
  static constexpr size_t kCapacity = 4096;

  struct Entry {
    std::shared_ptr<const Plan> plan;
    std::list<const Signature*>::iterator place;
  };

  const c10::OperatorHandle op_, python_;
  std::mutex mutex_;
  std::unordered_map<Signature, Entry, Signature::Hash> plans_;
  // The keys of `plans_`, least recently used first.
  std::list<const Signature*> order_;
};

}  // namespace pmpp::bindings
