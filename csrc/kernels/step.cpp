#include "step.h"

#include <cstdlib>
#include <sstream>
#include <stdexcept>

namespace pmpp {
namespace {

std::map<std::string, Prepare>& registry() {
  static std::map<std::string, Prepare> kernels;
  return kernels;
}

}  // namespace

Settings::Settings(const std::string& line) {
  std::istringstream fields(line);
  fields >> head_;
  for (std::string field; fields >> field;) {
    const size_t equals = field.find('=');
    auto& values = values_[field.substr(0, equals)];
    std::istringstream list(field.substr(equals + 1));
    for (std::string value; std::getline(list, value, ',');) values.push_back(value);
  }
}

const std::vector<std::string>& Settings::words(const std::string& name) const {
  const auto found = values_.find(name);
  if (found == values_.end()) {
    throw std::logic_error("pmpp: the plan for " + head_ + " has no setting " + name);
  }
  return found->second;
}

std::vector<int64_t> Settings::integers(const std::string& name) const {
  std::vector<int64_t> values;
  for (const auto& word : words(name)) values.push_back(std::stoll(word));
  return values;
}

std::vector<double> Settings::reals(const std::string& name) const {
  std::vector<double> values;
  // Not std::stod, which throws on a subnormal.
  for (const auto& word : words(name)) values.push_back(std::strtod(word.c_str(), nullptr));
  return values;
}

Registration::Registration(const std::string& name, Prepare prepare) { registry()[name] = prepare; }

Step prepare_step(const Settings& settings) {
  const auto found = registry().find(settings.head());
  if (found == registry().end()) {
    throw std::logic_error("pmpp: this build has no kernel named " + settings.head());
  }
  return found->second(settings);
}

}  // namespace pmpp
