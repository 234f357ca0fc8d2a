// vadd over dense tensors of one dtype. Small sizes are bound by the launch, so this kernel has the
// fewest parameters and instructions.
#pragma once

#include "../ptx/pdl.cuh"
#include "arguments.cuh"

namespace pmpp::vadd {
namespace {

using Bits = uint4;

struct DenseParams {
  // They point to the first element of out's first whole vector.
  char* out;
  const char *a, *b;
  uint64_t alpha;
  Kind kind;
  uint32_t vectors;
  uint32_t tail, edges;  // Elements after the last vector; those plus the ones before the first.
};

// One vectorised load of an input. If `kShifted`, the input may be misaligned: two aligned vectors
// are loaded, and shifted into place in registers.
template <bool kShifted, bool kEvictFirst>
class Input {
 public:
  __device__ __forceinline__ Input(const char* data, uint32_t index)
      : shift_(kShifted ? reinterpret_cast<uintptr_t>(data) % kVectorBytes : 0) {
    const Bits* const from = reinterpret_cast<const Bits*>(data - shift_) + index;
    const auto load = [&](int i) { return kEvictFirst ? __ldcs(from + i) : from[i]; };
    vectors_[0] = load(0), vectors_[1] = shift_ ? load(1) : Bits{};
  }

  template <typename Words>
  __device__ __forceinline__ Words get() const {
    auto words = bit_cast<Vector<uint32_t, 8>>(vectors_);
    if constexpr (kShifted) drop_bytes<4>(words.values, shift_);
    return bit_cast<Words>(words);
  }

 private:
  const uint32_t shift_;
  Bits vectors_[2];
};

template <typename Word, bool kShifted, bool kEvictFirst>
__global__ void add_dense(const DenseParams params) {
  constexpr int kSize = kVectorBytes / sizeof(Word);
  using Words = Vector<Word, kSize>;
  ptx::pdl_launch_dependents();

  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  // Threads past the end load the last vector again, which keeps branches away from the loads.
  const uint32_t source = min(index, params.vectors - 1);
  ptx::pdl_wait();

  const Input<kShifted, kEvictFirst> a(params.a, source), b(params.b, source);
  const AddOp op{params.alpha, 0, {params.kind, sizeof(Word)}};
  const Words result =
      op.apply<sizeof(Word)>(a.template get<Words>(), b.template get<Words>(), false, false);
  if (__builtin_expect(index < params.vectors, true)) {
    reinterpret_cast<Bits*>(params.out)[source] = bit_cast<Bits>(result);
  } else if (const uint32_t edge = index - params.vectors; edge < params.edges) {
    using One = Vector<Word, 1>;
    const int at = edge < params.tail ? params.vectors * kSize + edge : edge - params.edges;
    const auto of = [&](const char* input) { return reinterpret_cast<const One*>(input)[at]; };
    reinterpret_cast<One*>(params.out)[at] =
        op.apply<sizeof(Word)>(of(params.a), of(params.b), false, false);
  }
}

template <bool kShifted>
Step prepare_dense(const Settings& settings) {
  require_fragments(settings, 1);
  if (settings.integer("mixed")) throw std::logic_error("pmpp: vadd_dense takes one dtype");
  const bool evict_first = settings.integer("evict_first");
  const auto kernel = with_word(settings, [=](auto word) {
    using Word = decltype(word);
    return evict_first ? &add_dense<Word, kShifted, true> : &add_dense<Word, kShifted, false>;
  });
  const Launcher launch(kernel, settings.integer("blocks"), settings.integer("threads"));
  const uint32_t vectors = settings.integer("vectors");
  const uint32_t head = settings.integer("head"), tail = settings.integer("tail");
  return [=, arguments = Arguments(settings)](const Call& call) {
    const auto [each, op] = arguments.bind(call);
    const auto data = [head](const Operand& operand) {
      return static_cast<char*>(operand.data) + head * operand.dtype.bytes;
    };
    const DenseParams params{data(each[kOut]), data(each[kA]), data(each[kB]), op.alpha,
                             op.dtype.kind,    vectors,        tail,           tail + head};
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::vadd
