// The library's launches: on the caller's stream, and with programmatic dependent launch (PDL)
// wherever that is faster.
#include <cudaTypedefs.h>

#include <string_view>

#include "driver.h"

namespace pmpp {
namespace {

// The state of a stream's graph capture.
struct Capture {
  bool is_active = false;
  cuuint64_t id = 0;
  // The node that the next launch will depend on, if there is exactly one.
  CUgraphNode last = nullptr;
};

Capture capture_of(CUstream stream) {
  static const auto query = reinterpret_cast<PFN_cuStreamGetCaptureInfo_v11030>(
      driver_function("cuStreamGetCaptureInfo"));
  CUstreamCaptureStatus status;
  cuuint64_t id;
  const CUgraphNode* nodes;
  size_t count;
  // If the stream is invalid, the launch fails too and reports that.
  if (query(stream, &status, &id, nullptr, &nodes, &count) != CUDA_SUCCESS) return {};
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return {};
  return {true, id, count == 1 ? nodes[0] : nullptr};
}

// Whether the node is a kernel that Inductor has written. Drivers before 12.3 cannot tell.
bool is_from_inductor(CUgraphNode node) {
  static const auto get_name = reinterpret_cast<CUresult (*)(const char**, CUfunction)>([] {
    int version = 0;
    check(cudaDriverGetVersion(&version), "asking for the driver's version");
    return version >= 12030 ? driver_function("cuFuncGetName", 12030) : nullptr;
  }());
  static const auto get_params = PMPP_DRIVER_FUNCTION(cuGraphKernelNodeGetParams);
  static const auto get_type = PMPP_DRIVER_FUNCTION(cuGraphNodeGetType);
  CUgraphNodeType type;
  CUDA_KERNEL_NODE_PARAMS params;
  const char* name;
  return get_name && node && get_type(node, &type) == CUDA_SUCCESS &&
         type == CU_GRAPH_NODE_TYPE_KERNEL && get_params(node, &params) == CUDA_SUCCESS &&
         params.func && get_name(&name, params.func) == CUDA_SUCCESS &&
         std::string_view(name).substr(0, 7) == "triton_";
}

thread_local Capture after_our_last_launch;

}  // namespace

void Launcher::operator()(const void* params, const Call& call) const {
  CUlaunchAttribute attributes[2];
  CUlaunchConfig launch = config(attributes);
  launch.hStream = call.stream;
  // In a graph, PDL saves 0.3 us after one of our kernels, which signal their dependents early,
  // and costs 0.2 us after one of torch's, which do not. In a decode step, Inductor's do too.
  const Capture now = has_pdl_wait_ ? capture_of(call.stream) : Capture{};
  const bool follows_another = now.id != after_our_last_launch.id ||  //
                               now.last != after_our_last_launch.last;
  if (has_pdl_wait_ && (!now.is_active || !follows_another || is_from_inductor(now.last))) {
    CUlaunchAttribute& pdl = attributes[launch.numAttrs++];
    pdl.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    pdl.value.programmaticStreamSerializationAllowed = 1;
  }
  start(launch, params);
  if (now.is_active) after_our_last_launch = capture_of(call.stream);
}

}  // namespace pmpp
