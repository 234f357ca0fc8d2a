// Row-wise reductions of the form `finish(sum(term(x - centre)) / divisor)`: sums, means,
// variances, norms and softmax. A first pass over the row may find the centre, which is its mean or
// its maximum.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "fixed_point.cuh"
#include "tree.cuh"

namespace pmpp::reduce {
namespace {

// Each enum is in the order of its names in `prepare_reduce`.
enum class Centre { kNone, kMean, kMax, kGiven };
enum class Term { kValue, kMax, kSquare, kAbs, kPower, kExp, kFixedPointExp, kFixedPoint };
enum class Finish { kNone, kSqrt, kRoot, kLog, kSoftmax, kLogSoftmax };

struct ReduceParams {
  Rows rows;
  Output out;
  ThreadMap map;
  Centre centre;
  Term term;
  Finish finish;
  // A long row may be split among CTAs. A split takes every 2^log2_splits-th element.
  int log2_splits;
  int64_t length, x_stride, out_stride;
  // Whether a centre that is infinite counts as zero, as in logsumexp.
  bool zeroes_infinite_centre;
  // Whether the row's first element is subtracted from all of them first. That leaves a variance
  // as it is, but keeps the rounding error of a large mean out of it.
  bool subtracts_first;
  float divisor = 1, power = 1;
  const void* x = nullptr;
  const float* centres = nullptr;
};

__device__ __noinline__ float abs_pow(float value, float power) {
  return powf(fabsf(value), power);
}

template <typename T, int kWidth>
__device__ __forceinline__ float reduce_row(const Row<T, kWidth>& row, const ThreadMap& map,
                                            Term term, float pivot, float centre, float power) {
  float acc[kWidth], stack[kMaxLog2Leaves][kWidth];
  const auto add = [&](auto function) { thread_reduce(row, map, function, Add{}, acc, stack); };
  if (term == Term::kMax) {
    thread_reduce(row, map, [](float value) { return value; }, Max{}, acc, stack);
    return cta_reduce(map, Max{}, acc);
  } else if (term == Term::kFixedPointExp) {
    return softmax_sum(row, map, centre);
  } else if (term == Term::kValue) {
    add([=](float value) { return value - pivot; });
  } else if (term == Term::kSquare) {
    add([=](float value) {
      const float deviation = value - pivot - centre;
      return __fmul_rn(deviation, deviation);
    });
  } else if (term == Term::kAbs) {
    add([](float value) { return fabsf(value); });
  } else if (term == Term::kPower) {
    add([=](float value) { return abs_pow(value, power); });
  } else {
    add([=](float value) { return expf(value - centre); });
  }
  // A sum of negative zeros is positive, with or without padding.
  return __fadd_rn(cta_reduce(map, Add{}, acc), 0.0f);
}

template <typename Out, typename T, int kWidth>
__device__ __forceinline__ void write_softmax(const ReduceParams& params, const Row<T, kWidth>& row,
                                              int64_t first, float centre, float total) {
  using Results = Vector<Out, kWidth>;
  const bool is_log = params.finish == Finish::kLogSoftmax;
  const float factor = is_log ? logf(total) : 1.0f / total;
  Out* const out = static_cast<Out*>(params.out.data) + first - row.begin * params.out_stride;
  const bool is_aligned =
      params.out_stride == 1 && reinterpret_cast<uintptr_t>(out) % alignof(Results) == 0;
  const int64_t stride = int64_t{kWidth} << params.map.log2_lanes;
  int64_t at = params.map.lane() * kWidth;
  for (Vector<T, kWidth> next = row.load(at); at < row.end; at += stride) {
    const Vector<T, kWidth> raw = next;
    next = row.load(at + stride);
    Results results;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float shifted = convert<float>(raw[i]) - centre;
      results[i] =
          convert<Out>(is_log ? __fsub_rn(shifted, factor) : __fmul_rn(expf(shifted), factor));
    }
    if (is_aligned && row.has_all(at)) {
      *reinterpret_cast<Results*>(out + at) = results;
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (row.has(at + i)) out[(at + i) * params.out_stride] = results[i];
      }
    }
  }
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kMaxThreads)
    reduce_rows(const __grid_constant__ ReduceParams params) {
  ptx::pdl_launch_dependents();
  // A thread past the last row reduces an empty one, since it must reach the CTA's barriers.
  const bool has_row = params.map.row() < params.rows.count;
  const Offsets offsets = params.rows[has_row ? params.map.row() : 0];
  const int64_t length = ((params.length - 1 - offsets.split) >> params.log2_splits) + 1;
  const T* const x = static_cast<const T*>(params.x);
  const Row<T, kWidth> row(x + offsets.x, has_row ? length : 0, params.x_stride);
  ptx::pdl_wait();

  // Split number s starts at element s of its row, and `x_stride` steps over all the splits.
  const int64_t row_start = offsets.x - offsets.split * (params.x_stride >> params.log2_splits);
  // `volatile` keeps it on the stack between passes. The 16-bit kernels have no register for it.
  const volatile float pivot = params.subtracts_first ? convert<float>(x[row_start]) : 0.0f;
  float centre = params.centre == Centre::kGiven ? params.centres[offsets.centre] : 0.0f, total;
  bool is_centred = params.centre == Centre::kNone || params.centre == Centre::kGiven;
#pragma unroll 1
  for (;; is_centred = true) {
    if (params.zeroes_infinite_centre && isinf(centre)) centre = 0.0f;
    const Term first = params.centre == Centre::kMax ? Term::kMax : Term::kValue;
    total =
        reduce_row(row, params.map, is_centred ? params.term : first, pivot, centre, params.power);
    if (is_centred) break;
    centre = params.centre == Centre::kMax ? total : total / static_cast<float>(length);
  }

  if (params.finish == Finish::kSoftmax || params.finish == Finish::kLogSoftmax) {
    if (sizeof(T) < 4 && params.out.dtype == Output::Dtype::kFloat32) {
      write_softmax<float>(params, row, offsets.out, centre, total);
    } else {
      write_softmax<T>(params, row, offsets.out, centre, total);
    }
  } else if (has_row && params.map.lane() == 0) {
    total /= params.divisor;
    if (params.finish == Finish::kSqrt) total = sqrtf(total);
    if (params.finish == Finish::kRoot) total = abs_pow(total, 1.0f / params.power);
    if (params.finish == Finish::kLog) total = __fadd_rn(logf(total), centre);
    params.out.store(offsets.out, total);
  }
}

// A kernel of its own, since `reduce_rows` has no register to spare. Its rows are never split.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kMaxThreads)
    mean_rows(const __grid_constant__ ReduceParams params) {
  ptx::pdl_launch_dependents();
  const bool has_row = params.map.row() < params.rows.count;
  const Offsets offsets = params.rows[has_row ? params.map.row() : 0];
  const T* const x = static_cast<const T*>(params.x) + offsets.x;
  const Row<T, kWidth> row(x, has_row ? params.length : 0, params.x_stride);
  ptx::pdl_wait();
  const float mean = fixed_point_mean(row, params.map, params.divisor);
  if (has_row && params.map.lane() == 0) params.out.store(offsets.out, mean);
}

template <typename Choice>
Choice choose(const Settings& settings, const char* name, std::initializer_list<const char*> all) {
  const auto found = std::find(all.begin(), all.end(), settings.word(name));
  if (found == all.end()) throw std::logic_error(std::string("pmpp: a plan has a bad ") + name);
  return static_cast<Choice>(found - all.begin());
}

// The buffers are x, out and the centres. The scalar is a variance's correction or a norm's power.
template <typename T, int kWidth>
Step prepare_reduce(const Settings& settings) {
  const auto small = [&](const char* name) { return static_cast<int>(settings.integer(name)); };
  const ReduceParams planned{
      Rows(settings),
      Output(settings),
      {small("log2_lanes"), small("log2_lane_stride"), small("log2_leaves")},
      choose<Centre>(settings, "centre", {"none", "mean", "max", "given"}),
      choose<Term>(
          settings, "term",
          {"value", "max", "square", "abs", "power", "exp", "fixed_point_exp", "fixed_point"}),
      choose<Finish>(settings, "finish", {"none", "sqrt", "root", "log", "softmax", "log_softmax"}),
      small("log2_splits"),
      settings.integer("length"),
      settings.integer("x_stride"),
      settings.integer("out_stride"),
      small("zeroes_infinite_centre") != 0,
      small("subtracts_first") != 0};
  const int threads = small("threads");
  const auto kernel =
      planned.term == Term::kFixedPoint ? mean_rows<T, kWidth> : reduce_rows<T, kWidth>;
  const Launcher launch(kernel, settings.integer("blocks"), threads,
                        threads * std::max(kWidth * sizeof(float), sizeof(uint64_t)));
  const double divisor = settings.integer("divisor");
  return [=, subtracts_correction = small("subtracts_correction")](const Call& call) {
    ReduceParams params = planned;
    params.x = call.buffers[0];
    params.out.data = call.buffers[1];
    params.centres = static_cast<const float*>(call.buffers[2]);
    params.divisor = subtracts_correction ? std::max(divisor - call.scalars[0], 0.0) : divisor;
    params.power = call.scalars[0];
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::reduce
