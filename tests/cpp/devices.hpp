#pragma once

// Lets one test run on the CPU and on CUDA. The tests are linked twice: with a mock driver, which
// runs the kernels' PTX on the CPU, and without. Where there is no NVRTC or no GPU, the CUDA half is skipped.

#include <gtest/gtest.h>

#include "arrays.hpp"

namespace thalweg::test {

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
