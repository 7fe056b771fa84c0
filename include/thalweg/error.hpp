#pragma once

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>

namespace thalweg {

// Bad options and tensors throw std::invalid_argument before anything is written. A failed CUDA call
// throws std::runtime_error.

/// A fault in one parameter's tensors. Front ends turn `index` into the parameter's name.
class ParameterError : public std::invalid_argument {
 public:
  ParameterError(std::size_t index, const std::string& what) : std::invalid_argument(what), index_(index) {}
  [[nodiscard]] std::size_t index() const { return index_; }

 private:
  std::size_t index_;
};

/// So many steps in a row were skipped that training has stopped. The step itself is complete.
class StalledError : public std::runtime_error {
 public:
  static constexpr int limit = 100;

  explicit StalledError(std::optional<std::size_t> index);
  /// The first parameter whose gradient is not finite, unless that is in another process.
  [[nodiscard]] std::optional<std::size_t> index() const { return index_; }

 private:
  std::optional<std::size_t> index_;
};

}  // namespace thalweg
