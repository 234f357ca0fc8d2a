// A Python module that keeps a plan for each kind of `data`. It reads no pybind11 header, which
// would take longer to compile than all the rest. The GIL, held throughout, guards the plans.
#include <Python.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/TensorImpl.h>

#include <algorithm>
#include <map>
#include <memory>

#include "../csrc/kernels/driver.h"
#include "../csrc/kernels/step.h"

namespace pmpp {
namespace {

// The most plans that are cached.
constexpr size_t kCapacity = 4096;

// The items of `data`, which keeps them alive. The last is `out`.
using Tensors = c10::SmallVector<c10::TensorImpl*, 3>;
using Signature = c10::SmallVector<int64_t, 32>;

class Plan {
 public:
  // `names` are those of the items of `data`, as the plan's buffers have them.
  Plan(const std::string& text, std::vector<std::string> names) {
    const std::vector<std::string> lines = split(text, '\n');
    scratch_bytes_ = Settings(lines.at(0)).integer("scratch");
    names.push_back("scratch");
    for (size_t i = 1; i < lines.size(); ++i) {
      const Settings settings(lines[i]);
      Launch launch{prepare_step(settings), {}, settings.integers("offsets")};
      for (const std::string& name : settings.words("buffers")) {
        launch.sources.push_back(std::find(names.begin(), names.end(), name) - names.begin());
        TORCH_CHECK(launch.sources.back() < names.size(), "pmpp: a plan names the buffer ", name);
      }
      launches_.push_back(std::move(launch));
    }
  }

  void run(const Tensors& tensors) const {
    c10::SmallVector<const void*, 4> bases;
    for (const c10::TensorImpl* tensor : tensors) bases.push_back(tensor->data());
    c10::DataPtr scratch;
    if (scratch_bytes_) {
      scratch = c10::GetAllocator(tensors.back()->device_type())->allocate(scratch_bytes_);
    }
    bases.push_back(scratch.get());
    for (const Launch& launch : launches_) {
      c10::SmallVector<void*, 8> buffers;
      for (size_t i = 0; i < launch.sources.size(); ++i) {
        void* const base = const_cast<void*>(bases[launch.sources[i]]);
        buffers.push_back(static_cast<char*>(base) + launch.offsets[i]);
      }
      launch.step({buffers.data(), nullptr});
    }
  }

 private:
  struct Launch {
    Step step;
    std::vector<size_t> sources;
    std::vector<int64_t> offsets;
  };

  int64_t scratch_bytes_;
  std::vector<Launch> launches_;
};

// Makes out's device current. A new thread has no context there, and the driver binds none.
class OnDevice {
 public:
  explicit OnDevice(const Tensors& tensors) : guard_(tensors.back()->device()) {
    const c10::Device device = guard_.current_device();
    if (device.is_cuda()) check(cudaSetDevice(device.index()), "selecting the device");
  }

 private:
  c10::DeviceGuard guard_;
};

// Never destroyed: at exit, CUDA may already be gone.
auto& plans = *new std::map<Signature, std::shared_ptr<const Plan>>;
PyObject *tensor_type, *cdata_name;

// Empty unless `data` is a tuple or list of plain, contiguous tensors.
Tensors tensors_of(PyObject* data) {
  Tensors tensors;
  if (!PyTuple_Check(data) && !PyList_Check(data)) return {};
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(data); ++i) {
    PyObject* item = PySequence_Fast_GET_ITEM(data, i);
    if (reinterpret_cast<PyObject*>(Py_TYPE(item)) != tensor_type) return {};
    PyObject* address = PyObject_GetAttr(item, cdata_name);
    TORCH_CHECK(address, "pmpp: cannot reach the tensor behind item ", i, " of data");
    auto* tensor = static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(address));
    Py_DECREF(address);
    if (!tensor->has_storage() || tensor->is_nested() || tensor->is_neg()) return {};
    if (!tensor->is_contiguous()) return {};
    tensors.push_back(tensor);
  }
  return tensors;
}

// All that the checks and the plan depend on.
Signature signature_of(const Tensors& tensors) {
  const auto bytes = [](c10::TensorImpl* tensor) -> int64_t {
    return tensor->numel() * tensor->itemsize();
  };
  // `out` comes first, because `mutable_data` moves a copy-on-write tensor to new memory.
  const auto out = reinterpret_cast<int64_t>(tensors.back()->mutable_data());
  Signature words;
  for (c10::TensorImpl* tensor : tensors) {
    const auto address = reinterpret_cast<int64_t>(tensor->data());
    const bool overlaps = -bytes(tensor) < address - out && address - out < bytes(tensors.back());
    words.append({int64_t(tensor->dtype().toScalarType()), int64_t(tensor->device_type()),
                  tensor->device().index(), address % 16, overlaps, overlaps ? address - out : 0,
                  tensor->dim()});
    words.append(tensor->sizes().begin(), tensor->sizes().end());
  }
  return words;
}

PyObject* report(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  PyErr_SetString(PyExc_RuntimeError, own ? own->what_without_backtrace() : error.what());
  return nullptr;
}

// run(data): launches the plan for `data`, and returns whether there was one.
PyObject* run(PyObject*, PyObject* data) try {
  const Tensors tensors = tensors_of(data);
  const auto found = tensors.empty() ? plans.end() : plans.find(signature_of(tensors));
  if (found == plans.end()) Py_RETURN_FALSE;
  // A copy: allocating scratch may run Python, which may let the plans be cleared.
  const std::shared_ptr<const Plan> plan = found->second;
  const OnDevice device(tensors);
  plan->run(tensors);
  Py_RETURN_TRUE;
} catch (const std::exception& error) {
  return report(error);
}

// prepare_and_run(data, names, text): for checked `data`, the names of its items, and its plan.
PyObject* prepare_and_run(PyObject*, PyObject* arguments) try {
  PyObject* data;
  const char *names, *text;
  if (!PyArg_ParseTuple(arguments, "Oss", &data, &names, &text)) return nullptr;
  const Tensors tensors = tensors_of(data);
  TORCH_CHECK(!tensors.empty(), "pmpp: an item of data has no memory");

  const OnDevice device(tensors);
  const auto plan = std::make_shared<const Plan>(text, split(names, ' '));
  if (plans.size() >= kCapacity) plans.clear();
  plans.emplace(signature_of(tensors), plan);
  plan->run(tensors);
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
}  // namespace pmpp

PyMODINIT_FUNC C10_CONCATENATE(PyInit_, TORCH_EXTENSION_NAME)() { return pmpp::create_module(); }
