// A call's arguments as the dispatcher boxes them, in the schema's order.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace pmpp::bindings {

using Arguments = c10::ArrayRef<c10::IValue>;

// Null unless the argument holds a tensor. Python's None can arrive as an undefined one.
inline const at::Tensor* tensor_in(const c10::IValue& argument) {
  return argument.isTensor() && argument.toTensor().defined() ? &argument.toTensor() : nullptr;
}

}  // namespace pmpp::bindings
