// Host code that vadd's kernels share: it reads the operands from a plan, fills in a call's
// addresses and scalars, and picks the template instance.
#pragma once

#include <map>
#include <stdexcept>

#include "../driver.h"
#include "../step.h"
#include "fragment.cuh"

namespace pmpp::vadd {

inline Dtype dtype_named(const std::string& name) {
  if (name == "bool") return {Kind::kBool, 1};
  static const std::map<std::string, Kind> kinds = {{"float", Kind::kFloat},
                                                    {"bfloat", Kind::kBFloat},
                                                    {"int", Kind::kSigned},
                                                    {"uint", Kind::kUnsigned}};
  const size_t digits = name.find_first_of("0123456789");
  return {kinds.at(name.substr(0, digits)), uint32_t(std::stoi(name.substr(digits)) / 8)};
}

class Arguments {
 public:
  explicit Arguments(const Settings& settings) {
    const auto alpha = settings.integers("alpha_bits");
    float_alpha_ = alpha.empty();
    planned_.op = {float_alpha_ ? 0 : uint64_t(alpha[0]), 0, dtype_named(settings.word("dtype")),
                   settings.integer("rounds_once") != 0};
    for (int arg = 0; arg < kNumArgs; ++arg) {
      planned_.each[arg] = {nullptr, int(settings.integers("spans").at(arg)),
                            dtype_named(settings.words("dtypes").at(arg)),
                            settings.integers("negated").at(arg) != 0,
                            settings.integers("on_host").at(arg) != 0};
    }
  }

  Operands bind(const Call& call) const {
    Operands operands = planned_;
    if (float_alpha_) {
      const double alpha = call.scalars[0];
      operands.op.alpha =
          operands.op.dtype.bytes == 8 ? to_word<uint64_t>(alpha) : to_word<uint64_t>(float(alpha));
    }
    for (int arg = 0; arg < kNumArgs; ++arg) {
      Operand& operand = operands.each[arg];
      operand.data = call.buffers[arg];
      if (!operand.on_host) continue;
      Vector<uint64_t, 1> value{};
      memcpy(&value, operand.data, operand.dtype.bytes);
      if (operand.negated) negate(value, operand.dtype);
      cast(value, operand.dtype, math_dtype(), false);
      operands.op.host_value = value[0];
      operand = {nullptr, 0, operands.op.dtype, false, true};
    }
    return operands;
  }

 private:
  Dtype math_dtype() const {
    const Dtype dtype = planned_.op.dtype;
    return dtype.is_floating() && dtype.bytes == 2 ? Dtype{Kind::kFloat, 4} : dtype;
  }

  Operands planned_;
  bool float_alpha_;
};

// A step that launches `kernel` with `params`, whose `operands` it fills in from each call.
template <typename Params>
Step make_step(const Settings& settings, void (*kernel)(Params), const Params& params,
               int shared_bytes = 0) {
  const Launcher launch(kernel, settings.integer("blocks"), settings.integer("threads"),
                        shared_bytes);
  return [=, arguments = Arguments(settings)](const Call& call) {
    Params bound = params;
    bound.operands = arguments.bind(call);
    launch(&bound, call);
  };
}

// Calls `function` with an unsigned integer of `word_bytes`.
template <typename Function>
auto with_word(const Settings& settings, Function function) {
  const int bytes = settings.integer("word_bytes");
  if (bytes == 1) return function(uint8_t{});
  if (bytes == 2) return function(uint16_t{});
  return bytes == 4 ? function(uint32_t{}) : function(uint64_t{});
}

// Calls `function` with the `Fragment` type that the settings `word_bytes` and `mixed` name.
template <Access kAccess, typename Function>
auto with_fragment(const Settings& settings, Function function) {
  const bool mixed = settings.integer("mixed");
  return with_word(settings, [&](auto word) {
    // Unaligned fragments of two elements are slower than scalar accesses, so they are not built.
    constexpr bool kIsBuilt = kAccess != Access::kUnaligned || sizeof(word) < 8;
    if (!kIsBuilt) throw std::logic_error("pmpp: " + settings.head() + " takes no 8-byte words");
    using Word = std::conditional_t<kIsBuilt, decltype(word), uint32_t>;
    if constexpr (sizeof(Word) >= 4) {
      if (mixed) return function(Fragment<Word, true, kAccess>{});
    }
    if (mixed) throw std::logic_error("pmpp: " + settings.head() + " casts no such words");
    return function(Fragment<Word, false, kAccess>{});
  });
}

// The planner sized the grid for `fragments` per thread, which must match the compiled number.
inline void require_fragments(const Settings& settings, int compiled) {
  if (settings.integer("fragments") != compiled) {
    throw std::logic_error("pmpp: " + settings.head() + " is not built for that many fragments");
  }
}

}  // namespace pmpp::vadd
