// The invariance mode's most used routes, in C++. These kernels override the Python kernels of
// `pmpp.invariance`, serve the common forms of a call, and hand all other forms to Python.
#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/layer_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/matmul_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rms_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <memory>
#include <mutex>
#include <utility>

#include "arguments.h"
#include "device.h"

namespace pmpp::bindings {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

// Gives the result, or an undefined tensor to leave the call to Python.
using Route = Tensor (*)(Arguments);

// Mirrors `pmpp.core.unrouted`.
thread_local bool is_unrouted = false;

// Calls one of pmpp's ops below autograd and autocast, with the back end "auto", for its first
// result.
template <typename... Values>
Tensor call(const c10::OperatorHandle& op, Values&&... values) {
  static const IValue backend("auto");
  Stack stack;
  stack.reserve(sizeof...(values) + 1);
  torch::jit::push(stack, std::forward<Values>(values)..., backend);
  RECORD_FUNCTION(op.schema().name().c_str(), stack);  // A profiler misses a redispatch.
  op.redispatchBoxed(c10::DispatchKeySet(kDeviceKey), &stack);
  return std::move(stack.front()).toTensor();
}

c10::OperatorHandle find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

bool is_covered(const Tensor& tensor) {
  const c10::ScalarType dtype = tensor.scalar_type();
  return dtype == c10::kBFloat16 || dtype == c10::kHalf || dtype == c10::kFloat;
}

bool are_alike(const Tensor& first, const Tensor& second) {
  return first.scalar_type() == second.scalar_type() && first.device() == second.device();
}

// `a` has one axis or more, and `b` is a matrix.
bool can_multiply(const Tensor& a, const Tensor& b, const Tensor* bias) {
  return is_covered(a) && are_alike(a, b) && a.size(-1) == b.size(0) && b.size(0) > 1 &&
         (!bias || (are_alike(a, *bias) && bias->dim() == 1 && bias->size(0) == b.size(1)));
}

Tensor product(const Tensor& a, const Tensor& b, const Tensor* bias) {
  static const auto matmul = find("pmpp::matmul");
  if (!can_multiply(a, b, bias)) return {};
  return call(matmul, a, b, bias ? IValue(*bias) : IValue(), IValue(), IValue(), IValue(), true);
}

// The same product through `mm` or `addmm`, so that autograd records it.
Tensor recorded_product(const Tensor& a, const Tensor& b, const Tensor* bias) {
  if (!can_multiply(a, b, bias)) return {};
  at::DimVector shape(a.sizes());
  shape.back() = b.size(1);
  const Tensor rows = a.reshape({a.numel() / b.size(0), b.size(0)});
  return at::_unsafe_view(bias ? bias->addmm(rows, b) : rows.mm(b), shape);
}

Tensor mm(Arguments arguments) {
  const Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
  return a.dim() == 2 && b.dim() == 2 ? product(a, b, nullptr) : Tensor();
}

// Serves only the outer product, with which rotary embeddings compute their angles.
Tensor bmm(Arguments arguments) {
  const Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
  const bool is_outer = a.dim() == 3 && b.dim() == 3 && a.size(0) == b.size(0) && a.size(2) == 1 &&
                        b.size(1) == 1 && is_covered(a) && are_alike(a, b);
  return is_outer ? a.mul(b).contiguous() : Tensor();
}

bool is_one(const IValue& scale) {
  return scale.isInt() ? scale.toInt() == 1 : scale.isDouble() && scale.toDouble() == 1;
}

Tensor addmm(Arguments arguments) {
  const Tensor &a = arguments[1].toTensor(), &b = arguments[2].toTensor();
  if (a.dim() != 2 || b.dim() != 2 || !is_one(arguments[3]) || !is_one(arguments[4])) return {};
  return product(a, b, &arguments[0].toTensor());
}

Tensor linear(Arguments arguments) {
  const Tensor &x = arguments[0].toTensor(), &weight = arguments[1].toTensor();
  const Tensor* bias = tensor_in(arguments[2]);
  if (x.dim() == 0 || weight.dim() != 2) return {};
  if (is_differentiated(arguments)) return recorded_product(x, weight.t(), bias);
  const at::AutoDispatchBelowADInplaceOrView untracked;
  return product(x, weight.t(), bias);
}

Tensor matmul(Arguments arguments) {
  const Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
  if (a.dim() > 0 && b.dim() == 2) {
    return (is_differentiated(arguments) ? recorded_product : product)(a, b, nullptr);
  }
  const bool is_batched =
      a.dim() == b.dim() && (a.dim() > 3 || (a.dim() == 3 && a.size(0) == b.size(0)));
  return is_batched ? at::compositeimplicitautograd::matmul(a, b) : Tensor();
}

// An aligned input needs no route, and goes straight to torch.
template <bool kRms>
Tensor norm(Arguments arguments) {
  const Tensor& x = arguments[0].toTensor();
  if (x.storage_offset() * x.element_size() % 16 != 0) return {};
  const auto shape = arguments[1].toDimVector();
  const auto weight = arguments[2].toOptional<Tensor>();
  if constexpr (kRms) {
    return at::compositeimplicitautograd::rms_norm(x, shape, weight,
                                                   arguments[3].toOptional<double>());
  } else {
    return at::compositeimplicitautograd::layer_norm(
        x, shape, weight, arguments[3].toOptional<Tensor>(), arguments[4].toDouble());
  }
}

bool is_head(int64_t size) { return 0 < size && size <= 512 && size % 8 == 0; }

bool is_mask_for(const Tensor& mask, const Tensor& q, const Tensor& k) {
  return mask.device() == q.device() &&
         (mask.scalar_type() == c10::kBool || mask.scalar_type() == q.scalar_type()) &&
         at::is_expandable_to(mask.sizes(), {q.size(0), q.size(1), q.size(2), k.size(2)});
}

Tensor attention(Arguments arguments) {
  const Tensor &q = arguments[0].toTensor(), &k = arguments[1].toTensor(),
               &v = arguments[2].toTensor();
  const Tensor* mask = tensor_in(arguments[3]);
  if (q.dim() != 4 || k.dim() != 4 || !k.sizes().equals(v.sizes()) || q.size(0) != k.size(0) ||
      q.size(3) != k.size(3) || !is_head(q.size(3)) || q.numel() == 0 || k.numel() == 0) {
    return {};
  }
  const bool is_grouped = arguments[7].toBool() && q.size(1) % k.size(1) == 0;
  const double scale = arguments[6].isNone() ? 1 / std::sqrt(q.size(3)) : arguments[6].toDouble();
  if (!is_covered(q) || !are_alike(q, k) || !are_alike(q, v) || arguments[4].toDouble() != 0 ||
      !(is_grouped || q.size(1) == k.size(1)) || (mask && !is_mask_for(*mask, q, k)) ||
      !(0 < scale && scale <= FLT_MAX) || is_differentiated(arguments)) {
    return {};
  }
  static const auto op = find("pmpp::_attention");
  const IValue none;
  return call(op, q, k, v, mask ? IValue(*mask) : none, none, none, none, none, none, none, none,
              scale, arguments[5], false, false, -1, -1, 0.0);
}

Tensor reduce(const IValue& kind, const Tensor& x, int64_t dim, bool keepdim, bool widen) {
  static const auto op = find("pmpp::_reduce");
  const int64_t rank = x.dim();
  if (!is_covered(x) || x.numel() == 0 || rank > 6 || dim < -rank || dim >= rank) return {};
  return call(op, x, kind, dim < 0 ? dim + rank : dim, keepdim, widen, 0.0, 1);
}

template <bool kMean>
Tensor sum(Arguments arguments) {
  static const IValue kind(kMean ? "mean" : "sum");
  if (!arguments[1].isList() || arguments[1].toListRef().size() != 1) return {};
  if (!arguments[3].isNone()) return {};
  const int64_t dim = arguments[1].toListRef()[0].toInt();
  return reduce(kind, arguments[0].toTensor(), dim, arguments[2].toBool(), false);
}

template <bool kLog>
Tensor softmax(Arguments arguments) {
  static const IValue kind(kLog ? "log_softmax" : "softmax");
  const Tensor& x = arguments[0].toTensor();
  const bool widen = arguments[2].toBool();
  if (widen && x.scalar_type() != c10::kHalf) return {};
  return reduce(kind, x, arguments[1].toInt(), false, widen);
}

struct Entry {
  const char *name, *overload;
  Route route;
  // A composite op has no derivative of its own, so its autograd key is overridden too.
  bool is_composite = false;
};

constexpr Entry kRoutes[] = {
    {"mm", "", mm},
    {"bmm", "", bmm},
    {"addmm", "", addmm},
    {"linear", "", linear, true},
    {"matmul", "", matmul, true},
    {"scaled_dot_product_attention", "", attention, true},
    {"layer_norm", "", norm<false>, true},
    {"rms_norm", "", norm<true>, true},
    {"sum", "dim_IntList", sum<false>},
    {"mean", "dim", sum<true>},
    {"_softmax", "", softmax<false>},
    {"_log_softmax", "", softmax<true>},
};

// One of `kRoutes` as it is installed, with the Python kernels that it overrides.
struct Installed {
  c10::OperatorHandle op;
  Route route;
  c10::SafeKernelFunction python;
  std::optional<c10::SafeKernelFunction> python_autograd;
};
using Table = std::vector<Installed>;

// A call keeps its own reference to the table, so the mode may end while the call runs. Neither
// of these is destroyed at exit, when torch may be gone.
std::mutex& table_mutex = *new std::mutex;
std::shared_ptr<const Table>& current_table = *new std::shared_ptr<const Table>;

std::shared_ptr<const Table> table_in_use() {
  const std::lock_guard lock(table_mutex);
  return current_table;
}

// The dispatcher replaces a kernel's state and its function one after the other, with no lock. A
// plain function has no state, so a thread that calls in between still runs a whole kernel.
//
// `keys` cannot tell which key was called, since the compiler calls a kernel with higher keys set.
template <bool kIsAutograd>
void serve(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto table = table_in_use();
  if (!table) return op.redispatchBoxed(keys, stack);
  const Installed& installed =
      *std::find_if(table->begin(), table->end(), [&](const auto& each) { return each.op == op; });

  const size_t count = op.schema().arguments().size();
  // Whether nothing, such as a tensor subclass, lies between autograd and the device.
  const bool is_plain =
      !kIsAutograd || (keys & c10::after_autograd_keyset).highestPriorityTypeId() == kDeviceKey;
  Tensor result =
      is_plain && !is_unrouted ? installed.route(torch::jit::last(*stack, count)) : Tensor();
  if (result.defined()) {
    torch::jit::drop(*stack, count);
    stack->emplace_back(std::move(result));
    return;
  }
  try {
    (kIsAutograd ? *installed.python_autograd : installed.python).callBoxed(op, keys, stack);
  } catch (const c10::Error& error) {
    // The mode has ended since this call began, and the Python kernel with it.
    if (error.msg().rfind("SafeKernelFunction has been invalidated", 0) != 0) throw;
    op.redispatchBoxed(keys, stack);
  }
}

// Python calls this with the GIL and its own lock held.
void set_routes(bool enabled) noexcept {
  static torch::Library* library = nullptr;
  if (enabled == (library != nullptr)) return;
  std::shared_ptr<Table> table;
  if (enabled) {
    table = std::make_shared<Table>();
    for (const auto& [name, overload, route, is_composite] : kRoutes) {
      const std::string full = std::string("aten::") + name;
      const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(full.c_str(), overload);
      table->push_back({op, route, op.getComputedKernelForDispatchKey(kDeviceKey), std::nullopt});
      if (is_composite) {
        table->back().python_autograd = op.getComputedKernelForDispatchKey(kDeviceAutogradKey);
      }
    }
  }
  delete std::exchange(library, nullptr);
  {
    const std::lock_guard lock(table_mutex);
    current_table = table;
  }
  if (!enabled) return;
  library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const Installed& each : *table) {
    using torch::CppFunction;
    const std::string name = c10::toString(each.op.operator_name());
    library->impl(name.c_str(), kDeviceKey, CppFunction::makeFromBoxedFunction<serve<false>>());
    if (!each.python_autograd) continue;
    library->impl(name.c_str(), kDeviceAutogradKey,
                  CppFunction::makeFromBoxedFunction<serve<true>>());
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(pmpp, library) {
  library.def("_routes_switch() -> int", [] { return reinterpret_cast<int64_t>(&set_routes); });
  library.def("_set_unrouted(bool value) -> ()", [](bool value) { is_unrouted = value; });
}

}  // namespace pmpp::bindings
