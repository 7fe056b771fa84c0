#pragma once

#include <dlfcn.h>

#include <compare>
#include <stdexcept>
#include <string>

namespace thalweg::cuda {

/// A function of a shared library that has been opened, with whatever type it is assigned to.
class Symbol {
 public:
  /// Throws std::runtime_error if the library lacks it.
  Symbol(void* library, const char* name) : address_(dlsym(library, name)) {
    if (address_ == nullptr) {
      throw std::runtime_error(std::string("it lacks ") + name);
    }
  }

  template <class Result, class... Arguments>
  using Pointer = Result (*)(Arguments...);

  template <class Result, class... Arguments>
  operator Pointer<Result, Arguments...>() const {
    return reinterpret_cast<Pointer<Result, Arguments...>>(address_);
  }

 private:
  void* address_;
};

/// A CUDA release, such as 12.4.
struct Release {
  int major = 0;
  int minor = 0;

  auto operator<=>(const Release&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
  [[nodiscard]] std::string text() const { return std::to_string(major) + "." + std::to_string(minor); }
};

}  // namespace thalweg::cuda
