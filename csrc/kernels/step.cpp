#include "step.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>

namespace pmpp {
namespace {

// One op's library can be loaded, and register its kernels, while another thread plans a call.
std::mutex registry_mutex;

std::map<std::string, Prepare>& registry() {
  static std::map<std::string, Prepare> kernels;
  return kernels;
}

}  // namespace

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (size_t start = 0, end; start < text.size(); start = end + 1) {
    end = std::min(text.find(separator, start), text.size());
    if (end > start) parts.push_back(text.substr(start, end - start));
  }
  return parts;
}

Settings::Settings(const std::string& line) : line_(line), head_(line.substr(0, line.find(' '))) {
  fields_.reserve(line.size() / 8);
  for (size_t start = head_.size() + 1, end; start < line.size(); start = end + 1) {
    end = std::min(line.find(' ', start), line.size());
    fields_.push_back({start, std::min(line.find('=', start), end - 1), end, false});
  }
}

void Settings::refuse(const char* fault, std::string_view name) const {
  throw std::logic_error("pmpp: the plan for " + head_ + fault + std::string(name));
}

std::string_view Settings::values(std::string_view name) const {
  const std::string_view line = line_;
  for (const Field& field : fields_) {
    if (line.substr(field.start, field.equals - field.start) != name) continue;
    field.is_read = true;
    return line.substr(field.equals + 1, field.end - field.equals - 1);
  }
  refuse(" has no setting ", name);
}

std::vector<std::string> Settings::words(std::string_view name) const {
  return split(std::string(values(name)), ',');
}

std::string Settings::word(std::string_view name) const {
  const std::string_view text = values(name);
  if (text.empty() || text.find(',') != text.npos) refuse(" needs one value for ", name);
  return std::string(text);
}

std::vector<std::string> Settings::unread() const {
  std::vector<std::string> names;
  for (const auto& [start, equals, end, is_read] : fields_) {
    if (!is_read && equals + 1 < end) names.push_back(line_.substr(start, equals - start));
  }
  return names;
}

std::vector<int64_t> Settings::integers(std::string_view name) const {
  const std::string_view text = values(name);
  std::vector<int64_t> numbers(text.empty() ? 0 : 1 + std::count(text.begin(), text.end(), ','));
  const char *next = text.data(), *const end = next + text.size();
  for (int64_t& number : numbers) {
    const auto [stop, error] = std::from_chars(next, end, number);
    if (error != std::errc() || (stop != end && *stop != ',')) refuse(" needs integers for ", name);
    next = stop + 1;
  }
  return numbers;
}

int64_t Settings::integer(std::string_view name) const {
  const std::vector<int64_t> numbers = integers(name);
  if (numbers.size() != 1) refuse(" needs one value for ", name);
  return numbers[0];
}

std::vector<double> Settings::reals(std::string_view name) const {
  std::vector<double> numbers;
  // Not std::stod, which throws on a subnormal.
  for (const auto& word : words(name)) numbers.push_back(std::strtod(word.c_str(), nullptr));
  return numbers;
}

Registration::Registration(const std::string& name, Prepare prepare) {
  const std::lock_guard lock(registry_mutex);
  registry()[name] = prepare;
}

Step prepare_step(const Settings& settings) {
  std::unique_lock lock(registry_mutex);
  const auto found = registry().find(settings.head());
  if (found == registry().end()) {
    throw std::logic_error("pmpp: this build has no kernel named " + settings.head());
  }
  const Prepare prepare = found->second;
  lock.unlock();
  return prepare(settings);
}

}  // namespace pmpp
