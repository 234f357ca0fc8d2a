// vadd over whole, aligned vectors of one dtype. Small sizes are bound by the launch, so this
// kernel has the fewest parameters and instructions.
#include "../ptx/overlap.cuh"
#include "arguments.cuh"

namespace pmpp::vadd {
namespace {

using Bits = Vector<uint32_t, kVectorBytes / 4>;

struct DenseParams {
  Bits* out;
  const Bits *a, *b;
  uint64_t alpha;
  Kind kind;
  uint32_t vectors;
  uint32_t prefetch;
};

template <typename Word, int kChunks>
__global__ void add_dense(const DenseParams params) {
  using Words = Vector<Word, kVectorBytes / sizeof(Word)>;
  ptx::let_next_kernel_start();

  // Threads past the end load the last vector again, which keeps branches away from the loads.
  const uint32_t first = blockIdx.x * blockDim.x * kChunks + threadIdx.x;
  uint32_t index[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) index[i] = min(first + i * blockDim.x, params.vectors - 1);

  // While the kernel before this one finishes, memory can already be on its way.
  if (blockIdx.x < params.prefetch) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      ptx::prefetch_to_l2(params.a + index[i]);
      ptx::prefetch_to_l2(params.b + index[i]);
    }
  }
  ptx::wait_for_earlier_kernels();

  Bits a[kChunks], b[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) a[i] = params.a[index[i]], b[i] = params.b[index[i]];

  const Sum sum{params.alpha, 0, {params.kind, sizeof(Word)}};
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const Words result =
        sum.apply<sizeof(Word)>(bit_cast<Words>(a[i]), bit_cast<Words>(b[i]), false, false);
    if (first + i * blockDim.x < params.vectors) params.out[index[i]] = bit_cast<Bits>(result);
  }
}

Step prepare_dense(const Settings& settings) {
  const auto kernel = with_word(settings, [&](auto word) {
    using Word = decltype(word);
    return with_chunks<1, 2, 4>(settings, [](auto n) { return &add_dense<Word, n.value>; });
  });
  const Launcher launch(kernel, settings.integer("blocks"), settings.integer("threads"));
  const uint32_t vectors = settings.integer("vectors"), prefetch = settings.integer("prefetch");
  return [=, arguments = Arguments(settings)](const Call& call) {
    const auto [each, sum] = arguments.bind(call);
    const auto data = [](const Operand& operand) { return static_cast<Bits*>(operand.data); };
    const DenseParams params{data(each[kOut]), data(each[kA]), data(each[kB]), sum.alpha,
                             sum.dtype.kind,   vectors,        prefetch};
    launch(&params, call.stream);
  };
}

const Registration dense("vadd_dense", prepare_dense);

}  // namespace
}  // namespace pmpp::vadd
