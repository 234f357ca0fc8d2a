// matmul's gradients for the call that a linear layer makes, so that training runs no Python.
// `pmpp.ops.matmul.derivatives` has the general rule, and gives the same bits.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/custom_function.h>

#include "arguments.h"

namespace pmpp::bindings {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The arguments of `pmpp::matmul`.
enum { kA, kB, kBias, kResidual, kActivation, kOutDtype, kBatchInvariant, kBackend, kCount };

// The flags that backward needs. They are saved as a string of letters, because compiled autograd
// would treat a saved integer as a dynamic value.
enum Fact { kIsInvariant, kIsColumnMajor, kHasBias, kHasWideBias };

inline bool is_column_major(const at::Tensor& matrices) {
  return matrices.stride(-2) == 1 && matrices.stride(-1) != 1;
}

inline at::Tensor multiply(at::Tensor a, at::Tensor b, bool is_invariant,
                           const c10::IValue& backend) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("pmpp::matmul", "");
  torch::jit::Stack stack(kCount);
  stack[kA] = std::move(a);
  stack[kB] = std::move(b);
  stack[kBatchInvariant] = is_invariant;
  stack[kBackend] = backend;
  op.callBoxed(stack);
  return std::move(stack.back()).toTensor();
}

inline at::Tensor as_rows(const at::Tensor& matrices) {
  if (matrices.dim() == 2) return matrices;
  const c10::SymIntArrayRef sizes = matrices.sym_sizes();
  c10::SymInt rows = 1;
  for (const c10::SymInt& size : sizes.slice(0, sizes.size() - 1)) rows *= size;
  return matrices.reshape_symint({rows, sizes.back()});  // `flatten` has no batching rule.
}

// Backward is made of differentiable ops, so higher derivatives follow from it.
struct PmppMatmulBackward : torch::autograd::Function<PmppMatmulBackward> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& a, const at::Tensor& b,
                            const std::optional<at::Tensor>& bias, torch::jit::Stack* stack,
                            c10::function_ref<void()> compute) {
    const Arguments arguments = torch::jit::last(*stack, kCount);
    const bool is_wide = bias && bias->itemsize() > a.itemsize();
    const auto letter = [](bool fact) { return fact ? 'y' : 'n'; };
    context->saved_data["facts"] =
        std::string{letter(arguments[kBatchInvariant].toBool()), letter(is_column_major(b)),
                    letter(bias.has_value()), letter(is_wide)};
    context->saved_data["backend"] = arguments[kBackend];
    context->set_materialize_grads(false);
    context->save_for_backward(
        {b.requires_grad() ? a : at::Tensor(), a.requires_grad() ? b : at::Tensor()});
    compute();
    return torch::jit::pop(*stack).toTensor();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(5);
    const at::Tensor& grad = grads[0];
    if (!grad.defined()) return result;
    const std::string& facts = context->saved_data["facts"].toStringRef();
    const auto holds = [&](Fact fact) { return facts[fact] == 'y'; };
    const c10::IValue backend = context->saved_data["backend"];
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &a = saved[kA], &b = saved[kB];

    if (b.defined() && context->needs_input_grad(kA)) {
      result[kA] = multiply(grad, b.t(), holds(kIsInvariant), backend);
    }
    if (a.defined() && context->needs_input_grad(kB)) {
      // In `b`'s layout, so that autograd copies nothing. A sum over all rows has no invariance.
      const at::Tensor x = as_rows(a), y = as_rows(grad);
      result[kB] = holds(kIsColumnMajor) ? multiply(y.t(), x, false, backend).t()
                                         : multiply(x.t(), y, false, backend);
    }
    if (holds(kHasBias) && context->needs_input_grad(kBias)) {
      // Autograd sums the rows, but would round the sum to the gradient's dtype.
      result[kBias] = holds(kHasWideBias) ? as_rows(grad).sum(0, false, c10::kFloat) : grad;
    }
    return result;
  }
};

// If the arguments of `pmpp::matmul` on `stack` are rows, a matrix and at most a row of bias,
// has `compute` replace them with the result, records that for autograd, and returns true.
inline bool record_linear(torch::jit::Stack& stack, c10::function_ref<void()> compute) {
  const Arguments arguments = torch::jit::last(stack, kCount);
  const at::Tensor *a = tensor_in(arguments[kA]), *b = tensor_in(arguments[kB]),
                   *bias = tensor_in(arguments[kBias]);
  const bool is_linear = a && a->dim() >= 2 && !is_column_major(*a) && b && b->dim() == 2 &&
                         (!bias || (bias->dim() == 1 && bias->size(0) == b->size(1))) &&
                         !tensor_in(arguments[kResidual]) && arguments[kActivation].isNone() &&
                         arguments[kOutDtype].isNone();
  const auto is_dual = [](const at::Tensor* x) { return x && x->_fw_grad(/*level=*/0).defined(); };
  if (!is_linear || is_dual(a) || is_dual(b) || is_dual(bias)) return false;
  // Copies, since `compute` takes the arguments off the stack.
  const at::Tensor left = *a, right = *b;
  const std::optional<at::Tensor> addend = bias ? std::optional(*bias) : std::nullopt;
  stack.emplace_back(PmppMatmulBackward::apply(left, right, addend, &stack, compute));
  return true;
}

}  // namespace pmpp::bindings
