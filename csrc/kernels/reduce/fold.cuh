// Sums of a function of each element of a row, and all that is made of them: means, variances,
// norms and softmax. A first pass may find the row's centre, its mean or its maximum.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "tree.cuh"
#include "weights.cuh"

namespace pmpp::reduce {
namespace {

// Each in the order of its names in `prepare_fold`.
enum class Centre { kNone, kMean, kMax, kGiven };
enum class Term { kValue, kMax, kSquare, kAbs, kPower, kExp, kWeight };
enum class Finish { kNone, kSqrt, kRoot, kLog, kSoftmax, kLogSoftmax };

struct FoldParams {
  Rows rows;
  Output out;
  Team team;
  Centre centre;
  Term term;
  Finish finish;
  // A part takes every `1 << part_bits`th element of its row.
  int part_bits;
  int64_t length, x_step, out_step;
  // Whether a centre that is infinite counts as zero, as in logsumexp.
  bool tames_centre;
  float divisor = 1, power = 1;
  const void* x = nullptr;
  const float* centres = nullptr;
};

__device__ __noinline__ float raise(float value, float power) { return powf(fabsf(value), power); }

template <typename T, int kWidth>
__device__ __forceinline__ float fold_row(const Row<T, kWidth>& row, const Team& team, Term term,
                                          float centre, float power) {
  float sums[kWidth], pending[kMaxLeafBits][kWidth];
  const auto add = [&](auto function) { fold_own(row, team, function, Add{}, sums, pending); };
  const auto same = [](float value) { return value; };
  if (term == Term::kMax) {
    fold_own(row, team, same, Max{}, sums, pending);
    return fold_team(team, Max{}, sums);
  } else if (term == Term::kWeight) {
    return sum_weights(row, team, centre);
  } else if (term == Term::kValue) {
    add(same);
  } else if (term == Term::kSquare) {
    add([=](float value) { return __fmul_rn(value - centre, value - centre); });
  } else if (term == Term::kAbs) {
    add([](float value) { return fabsf(value); });
  } else if (term == Term::kPower) {
    add([=](float value) { return raise(value, power); });
  } else {
    add([=](float value) { return expf(value - centre); });
  }
  // A sum of negative zeros is positive, with or without padding.
  return __fadd_rn(fold_team(team, Add{}, sums), 0.0f);
}

template <typename Out, typename T, int kWidth>
__device__ __forceinline__ void write_softmax(const FoldParams& params, const Row<T, kWidth>& row,
                                              int64_t first, float centre, float total) {
  using Results = Vector<Out, kWidth>;
  const bool is_log = params.finish == Finish::kLogSoftmax;
  const float factor = is_log ? logf(total) : 1.0f / total;
  Out* const out = static_cast<Out*>(params.out.data) + first - row.begin * params.out_step;
  const bool is_aligned =
      params.out_step == 1 && reinterpret_cast<uintptr_t>(out) % alignof(Results) == 0;
  const int64_t gap = int64_t{kWidth} << params.team.lane_bits;
  int64_t at = params.team.lane() * kWidth;
  for (Vector<T, kWidth> next = row.load(at); at < row.end; at += gap) {
    const Vector<T, kWidth> raw = next;
    next = row.load(at + gap);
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
        if (row.has(at + i)) out[(at + i) * params.out_step] = results[i];
      }
    }
  }
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kMaxThreads) fold(const __grid_constant__ FoldParams params) {
  ptx::pdl_launch_dependents();
  // A thread with no row takes an empty one, since the others wait for it.
  const bool has_row = params.team.row() < params.rows.count;
  const Place place = params.rows[has_row ? params.team.row() : 0];
  const int64_t length = ((params.length - 1 - place.part) >> params.part_bits) + 1;
  const Row<T, kWidth> row(static_cast<const T*>(params.x) + place.x, has_row ? length : 0,
                           params.x_step);
  ptx::pdl_wait();

  float centre = params.centre == Centre::kGiven ? params.centres[place.centre] : 0.0f, total;
  bool is_centred = params.centre == Centre::kNone || params.centre == Centre::kGiven;
#pragma unroll 1
  for (;; is_centred = true) {
    if (params.tames_centre && isinf(centre)) centre = 0.0f;
    const Term first = params.centre == Centre::kMax ? Term::kMax : Term::kValue;
    total = fold_row(row, params.team, is_centred ? params.term : first, centre, params.power);
    if (is_centred) break;
    centre = params.centre == Centre::kMax ? total : total / static_cast<float>(length);
  }

  if (params.finish == Finish::kSoftmax || params.finish == Finish::kLogSoftmax) {
    if (sizeof(T) < 4 && params.out.dtype == Output::Dtype::kFloat32) {
      write_softmax<float>(params, row, place.out, centre, total);
    } else {
      write_softmax<T>(params, row, place.out, centre, total);
    }
  } else if (has_row && params.team.lane() == 0) {
    total /= params.divisor;
    if (params.finish == Finish::kSqrt) total = sqrtf(total);
    if (params.finish == Finish::kRoot) total = raise(total, 1.0f / params.power);
    if (params.finish == Finish::kLog) total = __fadd_rn(logf(total), centre);
    params.out.store(place.out, total);
  }
}

template <typename Choice>
Choice choose(const Settings& settings, const char* name, std::initializer_list<const char*> all) {
  const auto found = std::find(all.begin(), all.end(), settings.word(name));
  if (found == all.end()) throw std::logic_error(std::string("pmpp: a plan has a bad ") + name);
  return static_cast<Choice>(found - all.begin());
}

// The buffers are x, out and the centres. The scalar is a variance's correction or a norm's power.
template <typename T, int kWidth>
Step prepare_fold(const Settings& settings) {
  const auto small = [&](const char* name) { return static_cast<int>(settings.integer(name)); };
  const FoldParams planned{
      Rows(settings),
      Output(settings),
      {small("lane_bits"), small("across_bits"), small("leaf_bits")},
      choose<Centre>(settings, "centre", {"none", "mean", "max", "given"}),
      choose<Term>(settings, "term", {"value", "max", "square", "abs", "power", "exp", "weight"}),
      choose<Finish>(settings, "finish", {"none", "sqrt", "root", "log", "softmax", "log_softmax"}),
      small("part_bits"),
      settings.integer("length"),
      settings.integer("x_step"),
      settings.integer("out_step"),
      small("tames_centre") != 0};
  const int threads = small("threads");
  const Launcher launch(fold<T, kWidth>, settings.integer("blocks"), threads,
                        threads * std::max(kWidth * sizeof(float), sizeof(uint64_t)));
  const double divisor = settings.integer("divisor");
  return [=, corrects = small("corrects")](const Call& call) {
    FoldParams params = planned;
    params.x = call.buffers[0];
    params.out.data = call.buffers[1];
    params.centres = static_cast<const float*>(call.buffers[2]);
    params.divisor = corrects ? std::max(divisor - call.scalars[0], 0.0) : divisor;
    params.power = call.scalars[0];
    launch(&params, call);
  };
}

}  // namespace
}  // namespace pmpp::reduce
