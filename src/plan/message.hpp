#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

#include "thalweg/tensor.hpp"

namespace thalweg {

inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

inline std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cuda() ? out << "cuda:" << device.index : out << "cpu";
}

/// Joins its arguments into the text of an error.
template <class... Parts>
[[nodiscard]] std::string message(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out.precision(15);
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void refuse(const Parts&... parts) {
  throw std::invalid_argument(message(parts...));
}

}  // namespace thalweg
