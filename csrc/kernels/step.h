// The contract between kernels and their caller: a kernel is prepared once from the settings that
// its Python planner chose, and each call then brings only its addresses.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "call.h"

namespace pmpp {

// The parts of `text` between separators, without the empty ones.
std::vector<std::string> split(const std::string& text, char separator);

// One line of a plan: `head name=value name=value,value`. A missing name throws.
// A line is read for every new size, so the fields are indexed in place and not copied.
class Settings {
 public:
  explicit Settings(const std::string& line);

  const std::string& head() const { return head_; }
  std::vector<std::string> words(std::string_view name) const;
  std::vector<int64_t> integers(std::string_view name) const;
  std::vector<double> reals(std::string_view name) const;
  // These throw unless the setting has exactly one value.
  std::string word(std::string_view name) const;
  int64_t integer(std::string_view name) const;

  // The settings whose values nothing has read. The tests refuse a plan that has any.
  std::vector<std::string> unread() const;

 private:
  // Positions in `line_`.
  struct Field {
    size_t start, equals, end;
    mutable bool is_read;
  };

  std::string_view values(std::string_view name) const;
  [[noreturn]] void refuse(const char* fault, std::string_view name) const;

  std::string line_, head_;
  std::vector<Field> fields_;
};

// Threads share a step, so it must not change anything that it captured.
using Step = std::function<void(const Call&)>;
using Prepare = Step (*)(const Settings&);

// A static instance makes a kernel available to plans under `name`. The build writes one for each
// row of csrc/variants.py.
struct Registration {
  Registration(const std::string& name, Prepare prepare);
};

// Prepares, on the current device, the kernel that `settings.head()` names.
Step prepare_step(const Settings& settings);

}  // namespace pmpp
