// A step's copy of kernel parameters that hold tensor maps.
#pragma once

#include <cstring>
#include <new>
#include <type_traits>

namespace pmpp {

// Stores a value as plain bytes. A tensor map is over-aligned, and such allocations would fragment
// the heap as plans are made and evicted.
template <typename T>
class Unaligned {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  explicit Unaligned(const T& value) { std::memcpy(bytes_, &value, sizeof(T)); }

  T get() const {
    alignas(T) char aligned[sizeof(T)];
    std::memcpy(aligned, bytes_, sizeof(T));
    return *std::launder(reinterpret_cast<T*>(aligned));
  }

 private:
  char bytes_[sizeof(T)];
};

}  // namespace pmpp
