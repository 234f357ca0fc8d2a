// The kernels on every op's CUDA dispatch keys. Checks and planning stay in Python, which is asked
// about a call only when its signature is new.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <memory>

#include "autocast.h"
#include "device.h"
#include "linear.h"
#include "planner.h"

namespace pmpp::bindings {
namespace {

using torch::jit::Stack;

constexpr auto kPythonAutogradKernel = c10::DispatchKey::Autograd;

enum class Form { Default, Out, Into };

c10::OperatorHandle find_op(const std::string& name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("pmpp::" + name).c_str(), overload);
}

// Serves one overload of one op.
class Server {
 public:
  Server(Form form, c10::OperatorHandle op, c10::OperatorHandle python_planner)
      : form_(form),
        op_(op),
        count_(op.schema().arguments().size()),
        is_matmul_(op.schema().name() == "pmpp::matmul"),
        planner_(op, python_planner) {}

  void serve(Stack& stack) {
    const Arguments arguments = torch::jit::last(stack, count_);
    const at::Tensor* out = form_ == Form::Default ? nullptr : tensor_in(arguments.back());
    const std::shared_ptr<const Plan> plan =
        is_unusual(arguments, out) ? nullptr : planner_.plan_for(arguments, out);
    if (!plan) return op_.callBoxedForDispatchKey(kPythonKernel, stack);

    Results results;
    if (out) {
      if (!out->is_inference()) out->unsafeGetTensorImpl()->bump_version();
      plan->run_into(arguments, *out);
      if (form_ == Form::Out) results.push_back(std::move(stack.back()).toTensor());
    } else {
      results = plan->run(arguments);
    }
    torch::jit::drop(stack, count_);
    for (at::Tensor& result : results) stack.emplace_back(std::move(result));
  }

  // Skips Python's autograd kernel if there is nothing to record, or the call is a linear layer's.
  void serve_autograd(c10::DispatchKeySet keys, Stack& stack) {
    if ((keys & c10::after_autograd_keyset).highestPriorityTypeId() == kDeviceKey) {
      const Arguments arguments = torch::jit::last(stack, count_);
      if (!is_differentiated(arguments)) return serve(stack);
      if (is_matmul_ && record_linear(stack, [&] { serve(stack); })) return;
    }
    op_.callBoxedForDispatchKey(kPythonAutogradKernel, stack);
  }

 private:
  // `out=None`, and the errors that depend on more than the signature. Python deals with them.
  bool is_unusual(Arguments arguments, const at::Tensor* out) const {
    if (form_ == Form::Default) return false;
    if (!out) return true;
    return form_ == Form::Out && (is_differentiated(arguments) ||
                                  (out->is_inference() && !c10::InferenceMode::is_enabled()));
  }

  const Form form_;
  const c10::OperatorHandle op_;
  const size_t count_;
  const bool is_matmul_;
  Planner planner_;
};

template <typename Body>
struct Boxed final : c10::OperatorKernel {
  explicit Boxed(Body body) : body(std::move(body)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    body(op, keys, *stack);
  }

  const Body body;
};

// Servers and their library are never destroyed: at exit, other threads may still be calling them.
torch::Library& installed() {
  static auto* library =
      new torch::Library(torch::Library::IMPL, "pmpp", std::nullopt, __FILE__, __LINE__);
  return *library;
}

template <typename Body>
void install(const std::string& name, c10::DispatchKey key, Body body) {
  auto kernel = std::make_unique<Boxed<Body>>(std::move(body));
  installed().impl(
      name.c_str(),
      torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
}

Server* install_server(const std::string& name, Form form, c10::OperatorHandle op,
                       const std::string& planner) {
  auto* server = new Server(form, op, find_op(planner));
  install(name, kDeviceKey, [server](auto&, auto, Stack& stack) { server->serve(stack); });
  return server;
}

// The dispatcher would warn that the Python kernel is replaced, which is the intent.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Takes over the CUDA keys of the op `name`, which Python has defined. Python holds a lock.
// `lowers` is the op's autocast rule, and empty if it has none.
void serve_op(std::string name, std::vector<int64_t> lowers) {
  const std::string into = "_" + name + "_into", planner = "_" + name + "_plan";
  Server* server = install_server(name, Form::Default, find_op(name), planner);
  install(name, kDeviceAutogradKey, [server](auto&, c10::DispatchKeySet keys, Stack& stack) {
    server->serve_autograd(keys, stack);
  });
  if (!lowers.empty()) {
    Silence silence;
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    install(name, kDeviceAutocastKey,
            [lowers](auto& op, auto, Stack& stack) { call_lowered(op, lowers, stack); });
  }
  if (c10::Dispatcher::singleton().findSchema({"pmpp::" + name, "out"})) {
    install_server(name + ".out", Form::Out, find_op(name, "out"), planner);
    install_server(into, Form::Into, find_op(into), planner + "_into");
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(pmpp, library) {
  library.def("_serve(str name, int[] lowers) -> ()", &serve_op);
}

}  // namespace pmpp::bindings
