#pragma once

// Numbers on any device. This needs no test framework.

#include <cstring>
#include <random>
#include <vector>

#include "engine/tensors.hpp"
#include "thalweg/thalweg.hpp"

namespace thalweg::test {

using Dims = std::vector<std::int64_t>;

/// Elements on a device.
template <class T>
class Array {
 public:
  Array(const std::vector<T>& values, Device device)
      : memory_(core::vector_of(static_cast<std::int64_t>(values.size()), device), dtype_of<T>(), {}) {
    set(values);
  }

  void set(const std::vector<T>& values) { memory_.write(values.data(), {}); }

  [[nodiscard]] std::vector<T> get() const {
    std::vector<T> values(view().size);
    memory_.read(values.data(), {});
    return values;
  }

  [[nodiscard]] TensorView view() const { return memory_.view(); }
  [[nodiscard]] TensorView view(std::size_t first, std::size_t count) const {
    return {std::span(data() + first, count), view().device};
  }
  [[nodiscard]] T* data() const { return static_cast<T*>(view().data); }

 private:
  core::Owned memory_;
};

template <class T = float>
std::vector<T> normal(std::size_t count, unsigned seed, double deviation = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<double> draw(0, deviation);
  std::vector<T> values(count);
  for (T& value : values) {
    value = static_cast<T>(draw(random));
  }
  return values;
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

}  // namespace thalweg::test
