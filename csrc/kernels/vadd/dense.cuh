// vadd over dense, aligned tensors of one dtype. Small sizes are bound by the launch, so this
// kernel has the fewest parameters and instructions.
#pragma once

#include "../ptx/pdl.cuh"
#include "arguments.cuh"

namespace pmpp::vadd {
namespace {

using Bits = uint4;

struct DenseParams {
  char* out;
  const char *a, *b;
  uint64_t alpha;
  Kind kind;
  uint32_t vectors, tail;  // `tail` counts the elements after the last whole vector.
};

template <typename Word, bool kEvictFirst>
__global__ void add_dense(const DenseParams params) {
  constexpr int kSize = kVectorBytes / sizeof(Word);
  using Words = Vector<Word, kSize>;
  ptx::pdl_launch_dependents();

  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  // Threads past the end load the last vector again, which keeps branches away from the loads.
  const uint32_t source = min(index, params.vectors - 1);
  ptx::pdl_wait();

  const auto load = [&](const char* input) {
    const Bits* const from = reinterpret_cast<const Bits*>(input) + source;
    return bit_cast<Words>(kEvictFirst ? __ldcs(from) : Bits{*from});
  };
  const Words a = load(params.a), b = load(params.b);
  const AddOp op{params.alpha, 0, {params.kind, sizeof(Word)}};
  const Words result = op.apply<sizeof(Word)>(a, b, false, false);
  if (__builtin_expect(index < params.vectors, true)) {
    reinterpret_cast<Bits*>(params.out)[source] = bit_cast<Bits>(result);
  } else if (const uint32_t edge = index - params.vectors; edge < params.tail) {
    using One = Vector<Word, 1>;
    const int at = params.vectors * kSize + edge;
    const auto of = [&](const char* input) { return reinterpret_cast<const One*>(input)[at]; };
    reinterpret_cast<One*>(params.out)[at] =
        op.apply<sizeof(Word)>(of(params.a), of(params.b), false, false);
  }
}

Step prepare_dense(const Settings& settings) {
  if (settings.integer("mixed")) throw std::logic_error("pmpp: vadd_dense takes one dtype");
  const bool evict_first = settings.integer("evict_first");
  const auto kernel = with_word(settings, [=](auto word) {
    using Word = decltype(word);
    return evict_first ? &add_dense<Word, true> : &add_dense<Word, false>;
  });
  const Launcher launch(kernel, settings.integer("blocks"), settings.integer("threads"));
  const uint32_t vectors = settings.integer("vectors"), tail = settings.integer("tail");
  return [=, arguments = Arguments(settings)](const Call& call) {
    const auto [each, op] = arguments.bind(call);
    const auto data = [](const Operand& operand) { return static_cast<char*>(operand.data); };
    const DenseParams params{
        data(each[kOut]), data(each[kA]), data(each[kB]), op.alpha, op.dtype.kind, vectors, tail};
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::vadd
