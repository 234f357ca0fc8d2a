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
  std::shared_ptr<const Plan> plan_for(Arguments arguments, const at::Tensor* out);

 private:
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
