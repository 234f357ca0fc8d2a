// All that an op's checks and plan may depend on. Two calls with one signature share a plan.
#pragma once

#include <ATen/Context.h>
#include <c10/util/SmallVector.h>
#include <c10/util/bit_cast.h>

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <string_view>

#include "arguments.h"

namespace pmpp::bindings {

class Signature {
 public:
  // `out` is null when the call allocates its result.
  Signature(Arguments arguments, const at::Tensor* out) {
    // `out` comes first, because `mutable_data_ptr` moves a copy-on-write tensor to new memory.
    const Extent written = out ? add_tensor(*out, out->mutable_data_ptr()) : Extent{};
    for (const c10::IValue& argument : arguments) {
      const at::Tensor* tensor = tensor_in(argument);
      if (!tensor) {
        add_option(argument);
      } else if (tensor != out) {
        const Extent read = add_tensor(*tensor, tensor->const_data_ptr());
        if (read.begin < written.end && written.begin < read.end) {
          add(head(Kind::Overlap));
          add(read.begin - written.begin);
        }
      }
    }
    if (has_fp32_) {
      for (const at::Float32Op op : {at::Float32Op::MATMUL, at::Float32Op::CONV}) {
        add(static_cast<uint64_t>(
            at::globalContext().float32Precision(at::Float32Backend::CUDA, op)));
      }
    }
  }

  bool operator==(const Signature& other) const { return words_ == other.words_; }

  struct Hash {
    size_t operator()(const Signature& signature) const { return signature.hash_; }
  };

 private:
  static constexpr uintptr_t kVectorBytes = 16;

  // Each entry starts with its kind and its length, so two different calls never give equal words.
  enum class Kind { None, Tensor, Overlap, Bool, Int, Float, Complex, Text, Floats, Ints };

  static uint64_t head(Kind kind, uint64_t detail = 0) {
    return static_cast<uint64_t>(kind) | detail << 8;
  }

  // Bytes from a tensor's first element to the end of its last.
  struct Extent {
    intptr_t begin = 0, end = 0;
  };

  void add(uint64_t word) {
    words_.push_back(word);
    hash_ = (hash_ ^ hash_ >> 32 ^ word) * 0x9e3779b97f4a7c15;
  }

  Extent add_tensor(const at::Tensor& tensor, const void* address) {
    const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    const c10::Device device = tensor.device();
    const c10::ScalarType dtype = tensor.scalar_type();
    has_fp32_ |= dtype == c10::kFloat;

    uint64_t detail = sizes.size();
    detail = detail << 8 | static_cast<uint8_t>(dtype);
    detail = detail << 8 | static_cast<uint8_t>(device.type());
    detail = detail << 8 | static_cast<uint8_t>(device.index());
    detail = detail << 4 | reinterpret_cast<uintptr_t>(address) % kVectorBytes;
    add(head(Kind::Tensor, detail << 1 | tensor.is_neg()));

    int64_t elements = 1;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      add(sizes[axis]);
      add(strides[axis]);
      elements += (sizes[axis] - 1) * strides[axis];
    }
    if (tensor.numel() == 0) return {};
    const auto begin = reinterpret_cast<intptr_t>(address);
    return {begin, begin + elements * static_cast<int64_t>(tensor.itemsize())};
  }

  void add_option(const c10::IValue& option) {
    if (option.isNone() || option.isTensor()) {
      add(head(Kind::None));
    } else if (option.isString()) {
      add_text(option.toStringView());
    } else if (option.isBool()) {
      add(head(Kind::Bool, option.toBool()));
    } else if (option.isInt()) {
      add(head(Kind::Int));
      add(option.toInt());
    } else if (option.isUnsigned()) {  // Past the signed range.
      add(head(Kind::Int, 1));
      add(option.toUInt());
    } else if (option.isDouble()) {
      // The value goes to the kernel at each launch. Only what a range check can see is kept.
      const double size = std::abs(option.toDouble());
      const int range = std::isfinite(size) + (size <= FLT_MAX) + (size == 0);
      add(head(Kind::Float, range << 1 | (option.toDouble() < 0)));
    } else if (option.isDoubleList() || option.isIntList()) {
      const auto values = option.toListRef();
      add(head(option.isIntList() ? Kind::Ints : Kind::Floats, values.size()));
      for (const c10::IValue& value : values) {
        add(value.isInt() ? value.toInt() : c10::bit_cast<uint64_t>(value.toDouble()));
      }
    } else {
      TORCH_CHECK_TYPE(option.isComplexDouble(), "pmpp: cannot take an option of type ",
                       option.tagKind());
      add(head(Kind::Complex));
      add(c10::bit_cast<uint64_t>(option.toComplexDouble().real()));
      add(c10::bit_cast<uint64_t>(option.toComplexDouble().imag()));
    }
  }

  void add_text(std::string_view text) {
    add(head(Kind::Text, text.size()));
    for (size_t start = 0; start < text.size(); start += sizeof(uint64_t)) {
      uint64_t word = 0;
      for (const char letter : text.substr(start, sizeof word)) {
        word = word << 8 | static_cast<uint8_t>(letter);
      }
      add(word);
    }
  }

  // Five tensors of five dimensions fit without a trip to the heap.
  c10::SmallVector<uint64_t, 80> words_;
  uint64_t hash_ = 0;
  bool has_fp32_ = false;
};

}  // namespace pmpp::bindings
