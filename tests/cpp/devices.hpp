#pragma once

// Lets one test run on the CPU and on CUDA. The tests are linked twice: with a stand-in for the driver, which
// runs the kernels' PTX on the CPU, and without. Where there is no NVRTC or no GPU, the CUDA half is skipped.

#include <gtest/gtest.h>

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

class OnDevice : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (device().index >= cuda_device_count()) {
      GTEST_SKIP() << "no GPU, or no NVRTC";
    }
  }

  [[nodiscard]] static Device device() { return GetParam(); }

  template <class T>
  [[nodiscard]] static Array<T> array(const std::vector<T>& values) {
    return {values, device()};
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type's name
#define THALWEG_ON_DEVICES(Suite)                                                                         \
  using Suite = thalweg::test::OnDevice;                                                                  \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(thalweg::Device{}, thalweg::Device::cuda()), /*name*/ \
                           [](const auto& info) { return info.param.is_cuda() ? "cuda" : "cpu"; })
// NOLINTEND(bugprone-macro-parentheses)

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

/// The message of the exception that `action` throws.
template <class Error = std::invalid_argument, class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace thalweg::test
