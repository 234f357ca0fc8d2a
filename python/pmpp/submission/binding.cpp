// A Python module over the library's signatures and plans. It reads no pybind11 header, which
// would take longer to compile than all the rest. The GIL, held throughout, guards the plans.
#include <Python.h>

#include <memory>
#include <sstream>
#include <unordered_map>

#include "../csrc/bindings/plan.h"
#include "../csrc/bindings/signature.h"

namespace pmpp::bindings {
namespace {

// Signatures kept: host memory against planning again.
constexpr size_t kCapacity = 4096;

using Values = c10::SmallVector<c10::IValue, 3>;

// Never destroyed: at exit, CUDA may already be gone.
auto& plans = *new std::unordered_map<Signature, std::shared_ptr<const Plan>, Signature::Hash>;
PyObject *tensor_type, *cdata_name;

// Empty unless `data` is a tuple or list of plain tensors.
Values tensors_of(PyObject* data) {
  Values values;
  if (!PyTuple_Check(data) && !PyList_Check(data)) return {};
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(data); ++i) {
    PyObject* item = PySequence_Fast_GET_ITEM(data, i);
    if (reinterpret_cast<PyObject*>(Py_TYPE(item)) != tensor_type) return {};
    PyObject* address = PyObject_GetAttr(item, cdata_name);
    TORCH_CHECK(address, "pmpp: cannot reach the tensor behind item ", i, " of data");
    auto* impl = static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(address));
    Py_DECREF(address);
    if (!impl->has_storage()) return {};
    values.emplace_back(at::Tensor(
        c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl)));
  }
  return values;
}

Signature signature_of(const Values& values) { return {values, &values.back().toTensor()}; }

// The plan is held by value: allocating scratch may run Python, which may let the cache be cleared.
void launch(std::shared_ptr<const Plan> plan, const Values& values) {
  plan->run_into(values, values.back().toTensor());
}

PyObject* report(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  PyErr_SetString(PyExc_RuntimeError, own ? own->what_without_backtrace() : error.what());
  return nullptr;
}

// run(data): launches the plan for `data`, and returns whether there was one.
PyObject* run(PyObject*, PyObject* data) try {
  const Values values = tensors_of(data);
  const auto found = values.empty() ? plans.end() : plans.find(signature_of(values));
  if (found == plans.end()) Py_RETURN_FALSE;
  launch(found->second, values);
  Py_RETURN_TRUE;
} catch (const std::exception& error) {
  return report(error);
}

// prepare_and_run(data, names, text): for checked `data`, the names of its items, and its plan.
PyObject* prepare_and_run(PyObject*, PyObject* arguments) try {
  PyObject* data;
  const char *names, *text;
  if (!PyArg_ParseTuple(arguments, "Oss", &data, &names, &text)) return nullptr;
  const Values values = tensors_of(data);
  TORCH_CHECK(!values.empty(), "pmpp: an item of data has no memory");

  std::vector<c10::Argument> parameters;
  std::istringstream words(names);
  for (std::string name; words >> name;) parameters.emplace_back(name);
  const c10::FunctionSchema schema("custom_kernel", "", parameters, {});
  const auto plan = std::make_shared<const Plan>(text, schema, values);

  if (plans.size() >= kCapacity) plans.clear();
  plans.emplace(signature_of(values), plan);
  launch(plan, values);
  Py_RETURN_NONE;
} catch (const std::exception& error) {
  return report(error);
}

PyMethodDef methods[] = {
    {"run", run, METH_O, nullptr}, {"prepare_and_run", prepare_and_run, METH_VARARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, C10_STRINGIZE(TORCH_EXTENSION_NAME), nullptr, -1,
                          methods};

PyObject* create_module() {
  PyObject* torch = PyImport_ImportModule("torch");
  tensor_type = torch ? PyObject_GetAttrString(torch, "Tensor") : nullptr;
  Py_XDECREF(torch);
  cdata_name = tensor_type ? PyUnicode_InternFromString("_cdata") : nullptr;
  return cdata_name ? PyModule_Create(&definition) : nullptr;
}

}  // namespace
}  // namespace pmpp::bindings

PyMODINIT_FUNC C10_CONCATENATE(PyInit_, TORCH_EXTENSION_NAME)() {
  return pmpp::bindings::create_module();
}
