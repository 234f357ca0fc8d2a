// All that an op's checks and plan may depend on. Two calls with one signature share a plan.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <string_view>

#include "arguments.h"

namespace pmpp::bindings {

class Signature {
 public:
  // `out` is null when the call allocates its result.
  Signature(Arguments arguments, const at::Tensor* out);

  bool operator==(const Signature& other) const { return words_ == other.words_; }

  struct Hash {
    size_t operator()(const Signature& signature) const { return signature.hash_; }
  };

 private:
  // Bytes from a tensor's first element to the end of its last.
  struct Extent {
    intptr_t begin = 0, end = 0;
  };

  void add(uint64_t word);
  Extent add_tensor(const at::Tensor& tensor, const void* address);
  void add_option(const c10::IValue& option);
  void add_text(std::string_view text);

  // Five tensors of five dimensions fit without a trip to the heap.
  c10::SmallVector<uint64_t, 80> words_;
  uint64_t hash_ = 0;
  bool has_fp32_ = false;
};

}  // namespace pmpp::bindings
