// Row-wise reductions of the form `finish(sum(term(x, centre)) / divisor)`: sums, means, variances,
// norms and softmax. A first pass over the row may find the centre: its mean or its maximum.
#pragma once

#include "fixed_point.cuh"
#include "tree.cuh"

namespace pmpp::reduce {
namespace {

// Each enum is in the order of its names in `prepare_reduce`.
enum class Centre { kNone, kMean, kMax, kGiven };
// A variance's terms, `kShifted` and `kDeviation`, first subtract the pivot, which is the row's
// first element. That keeps the rounding error of a large mean out of the result.
enum class Term {
  kValue,
  kNotNan,
  kNotZero,
  kSquare,
  kAbs,
  kPower,
  kExp,
  kShifted,
  kDeviation,
  kMax,
  kMean
};
enum class Finish { kNone, kSqrt, kRoot, kLog, kSoftmax, kLogSoftmax };
// A few long rows of a softmax are cut into chunks, one for each CTA. They take the last three.
enum class Pass { kAll, kMaxima, kTotals, kResults };

struct ReduceParams {
  Layout layout;
  Output out;
  Centre centre;
  Term term;
  Finish finish;
  Pass pass;
  int64_t out_stride;
  // The number of elements that a mean is taken over.
  float length;
  float divisor = 1, power = 1;
  const void* x = nullptr;
  // What launches leave for later ones: for each row if the centre is given, else for each chunk.
  float* centres = nullptr;
  void* totals = nullptr;
};

__device__ __noinline__ float abs_pow(float value, float power) {
  return powf(fabsf(value), power);
}

template <typename Reader, int kRows>
__device__ __forceinline__ void load_given(const Reader& reader, const float* given,
                                           float (&values)[kRows]) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t at = reader.offsets.centre + r * reader.layout.row_step.centre;
    values[r] = reader.ends[r] ? given[at] : 0.0f;
  }
}

template <typename Reader, int kRows>
__device__ __forceinline__ void store_results(const Reader& reader, const Output& out,
                                              const float (&results)[kRows]) {
  if (reader.layout.map.lane() != 0) return;
  int count = 0;
#pragma unroll
  for (int r = 0; r < kRows; ++r) count += reader.ends[r] > 0;
  out.as<__half, __nv_bfloat16>([&](auto* data) {
    store(data + reader.offsets.out, reader.layout.row_step.out, results, 0, count);
  });
}

template <typename Reader, int kRows>
__device__ __forceinline__ void sum_rows(const Reader& reader, Term term,
                                         const float (&pivot)[kRows], const float (&centre)[kRows],
                                         float power, float (&total)[kRows]) {
  float acc[Reader::kWidth];
  thread_sum(reader, term == Term::kExp ? -kInfinity : 0.0f, acc, [&](const auto& leaf) {
    // A term needs the mask unless it is zero for the value that fills the places outside a row.
    const auto add = [&](bool needs_mask, auto function) {
#pragma unroll
      for (int i = 0; i < Reader::kWidth; ++i) {
        float terms[Reader::kLoads];
#pragma unroll
        for (int k = 0; k < Reader::kLoads; ++k) {
          terms[k] = function(leaf.value(k, i), i % kRows);
          if (needs_mask && !reader.has(leaf, k, i)) terms[k] = 0.0f;
        }
        fold<1>(terms, Add{});
        acc[i] = terms[0];
      }
    };
    const auto square = [](float value) { return __fmul_rn(value, value); };
    if (term == Term::kValue) {
      add(false, [](float value, int) { return value; });
    } else if (term == Term::kNotNan) {
      add(false, [](float value, int) { return isnan(value) ? 0.0f : value; });
    } else if (term == Term::kNotZero) {
      add(false, [](float value, int) { return value != 0.0f ? 1.0f : 0.0f; });
    } else if (term == Term::kSquare) {
      add(false, [&](float value, int) { return square(value); });
    } else if (term == Term::kAbs) {
      add(false, [](float value, int) { return fabsf(value); });
    } else if (term == Term::kExp) {
      add(false, [&](float value, int r) { return expf(value - centre[r]); });
    } else if (term == Term::kShifted) {
      add(true, [&](float value, int r) { return value - pivot[r]; });
    } else if (term == Term::kDeviation) {
      add(true, [&](float value, int r) { return square(value - pivot[r] - centre[r]); });
    } else {
      add(true, [&](float value, int) { return abs_pow(value, power); });
    }
  });
  cta_reduce<kRows>(reader.layout.map, Add{}, acc);
  // A sum of negative zeros is positive, with or without padding.
#pragma unroll
  for (int r = 0; r < kRows; ++r) total[r] = __fadd_rn(acc[r], 0.0f);
}

template <typename Reader>
__global__ void __launch_bounds__(kMaxThreads)
    reduce_rows(const __grid_constant__ ReduceParams params) {
  constexpr int kRows = Reader::kRows;
  ptx::pdl_launch_dependents();
  const Reader reader(params.layout, params.x);
  ptx::pdl_wait();

  float pivot[kRows] = {}, centre[kRows] = {}, total[kRows];
  if (params.centre == Centre::kGiven) load_given(reader, params.centres, centre);
  if (params.centre == Centre::kMax) row_max<false>(reader, centre);
  if (params.term == Term::kMax) return store_results(reader, params.out, centre);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if ((params.term == Term::kShifted || params.term == Term::kDeviation) && reader.ends[r]) {
      const int64_t at = reader.offsets.pivot + r * params.layout.row_step.pivot;
      pivot[r] = convert<float>(static_cast<const typename Reader::Element*>(params.x)[at]);
    }
    // As in torch's logsumexp, an infinite maximum counts as zero.
    if (params.term != Term::kDeviation && isinf(centre[r])) centre[r] = 0.0f;
  }
#pragma unroll 1
  for (bool is_centred = params.centre != Centre::kMean;; is_centred = true) {
    sum_rows(reader, is_centred ? params.term : Term::kShifted, pivot, centre, params.power, total);
    if (is_centred) break;
#pragma unroll
    for (int r = 0; r < kRows; ++r) centre[r] = total[r] / params.length;
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (params.divisor != 1.0f) total[r] /= params.divisor;
    if (params.finish == Finish::kSqrt) total[r] = sqrtf(total[r]);
    if (params.finish == Finish::kRoot) total[r] = abs_pow(total[r], 1.0f / params.power);
    if (params.finish == Finish::kLog) total[r] = __fadd_rn(logf(total[r]), centre[r]);
  }
  store_results(reader, params.out, total);
}

template <typename Reader>
__global__ void __launch_bounds__(kMaxThreads)
    mean_rows(const __grid_constant__ ReduceParams params) {
  ptx::pdl_launch_dependents();
  const Reader reader(params.layout, params.x);
  ptx::pdl_wait();
  float mean[Reader::kRows];
  fixed_point_mean(reader, params.length, mean);
  store_results(reader, params.out, mean);
}

// Stores this chunk's `values` if they are new, and otherwise combines those of all chunks.
template <typename Value, int kRows, typename Combine>
__device__ __forceinline__ void share(const ThreadMap& map, bool is_new, Value* chunks,
                                      Combine combine, Value (&values)[kRows]) {
  auto* const all = reinterpret_cast<Value(*)[kRows]>(chunks) + map.row() * gridDim.y;
  if (is_new) {
#pragma unroll
    for (int r = 0; r < kRows && map.lane() == 0; ++r) all[blockIdx.y][r] = values[r];
    return;
  }
#pragma unroll 1
  for (unsigned chunk = map.lane(); chunk < gridDim.y; chunk += 1 << map.log2_lanes) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) values[r] = combine(values[r], all[chunk][r]);
  }
  cta_reduce<kRows>(map, combine, values);
}

template <typename Reader>
__global__ void __launch_bounds__(kMaxThreads)
    softmax_rows(const __grid_constant__ ReduceParams params) {
  constexpr int kRows = Reader::kRows;
  ptx::pdl_launch_dependents();
  const Reader reader(params.layout, params.x);
  ptx::pdl_wait();

  float maximum[kRows], factor[kRows];
  if (params.centre == Centre::kGiven) {
    load_given(reader, params.centres, maximum);
    load_given(reader, static_cast<const float*>(params.totals), factor);
  } else {
    const ThreadMap& map = params.layout.map;
    const Pass pass = params.pass;
#pragma unroll
    for (float& each : maximum) each = -kInfinity;
    if (pass <= Pass::kMaxima) row_max<false>(reader, maximum);
    if (pass != Pass::kAll) share(map, pass == Pass::kMaxima, params.centres, Max{}, maximum);
    if (pass == Pass::kMaxima) return;
    int64_t sum[kRows] = {};
    if (pass != Pass::kResults) softmax_sum(reader, maximum, sum);
    if (pass != Pass::kAll) {
      share(map, pass == Pass::kTotals, static_cast<int64_t*>(params.totals), Add{}, sum);
    }
    if (pass == Pass::kTotals) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) factor[r] = __ll2float_rn(sum[r]) * 0x1p-39f;
  }
  const bool is_log = params.finish == Finish::kLogSoftmax;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (isinf(maximum[r])) factor[r] = __builtin_nanf("");
    factor[r] = is_log ? logf(factor[r]) : 1.0f / factor[r];
  }
  reader.for_each_leaf(false, 0.0f, [&](const auto& leaf) {
    const auto write = [&](auto* data, auto finish) {
      auto* to = data + reader.offsets.out + (leaf.inner - reader.begin) * params.out_stride;
#pragma unroll
      for (int k = 0; k < Reader::kLoads; ++k, to += params.layout.axes.span * params.out_stride) {
        if (Reader::kWidth > 1 && !reader.has_any(leaf, k)) break;
        float results[Reader::kWidth];
        int end = 0;
#pragma unroll
        for (int i = 0; i < Reader::kWidth; ++i) {
          results[i] = finish(leaf.value(k, i) - maximum[i % kRows], factor[i % kRows]);
          end += reader.has(leaf, k, i);
        }
        if constexpr (Reader::kIsAlong) {
          store(to, 1, results, k == 0 ? reader.begin - leaf.inner : 0,
                params.layout.axes.bounds[k] - leaf.keys[0]);
        } else {
          store(to, params.layout.row_step.out, results, 0, end);
        }
      }
    };
    params.out.as<typename Reader::Element>([&](auto* data) {
      if (is_log)
        return write(data, [](float shifted, float by) { return __fsub_rn(shifted, by); });
      write(data, [](float shifted, float by) { return __fmul_rn(expf(shifted), by); });
    });
  });
}

// The buffers are x, out, the centres and the totals. The scalar is a variance's correction or a
// norm's power.
template <typename Reader>
Step prepare_reduce(const Settings& settings) {
  const auto small = [&](const char* name) { return static_cast<int>(settings.integer(name)); };
  const ThreadMap map{small("log2_lanes"), small("log2_lane_stride"), small("leaves")};
  const int chunks = small("chunks");
  const RowAxes axes(settings, Reader::kRun * chunks * map.leaves << map.log2_lanes, Reader::kLoads,
                     sizeof(typename Reader::Element));
  const ReduceParams planned{
      {Rows(settings), map, axes, Offsets(settings.integers("row_step").data()),
       settings.integer("number_end"), small("log2_splits"), settings.integer("unsplit_size")},
      Output(settings),
      choose<Centre>(settings, "centre", {"none", "mean", "max", "given"}),
      choose<Term>(settings, "term",
                   {"value", "not_nan", "not_zero", "square", "abs", "power", "exp", "shifted",
                    "deviation", "max", "mean"}),
      choose<Finish>(settings, "finish", {"none", "sqrt", "root", "log", "softmax", "log_softmax"}),
      choose<Pass>(settings, "pass", {"all", "maxima", "totals", "results"}),
      settings.integer("out_stride"),
      static_cast<float>(settings.integer("length"))};
  const auto kernel = planned.finish >= Finish::kSoftmax ? softmax_rows<Reader>
                      : planned.term == Term::kMean      ? mean_rows<Reader>
                                                         : reduce_rows<Reader>;
  const int threads = small("threads");
  const int thread_bytes =
      kernel == reduce_rows<Reader> ? Reader::kWidth * sizeof(float) : Reader::kRows * 8;
  const Launcher launch(kernel, dim3(settings.integer("blocks"), chunks), threads,
                        threads * thread_bytes);
  const double divisor = settings.integer("divisor");
  return [=, subtracts_correction = small("subtracts_correction")](const Call& call) {
    ReduceParams params = planned;
    params.x = call.buffers[0];
    params.out.data = call.buffers[1];
    params.centres = static_cast<float*>(call.buffers[2]);
    params.totals = call.buffers[3];
    params.divisor = subtracts_correction ? std::max(divisor - call.scalars[0], 0.0) : divisor;
    params.power = call.scalars[0];
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::reduce
