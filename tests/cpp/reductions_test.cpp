// Adafactor's and Prodigy's sums, on the shapes and layouts that each of a GPU's kernels is for.

#include <gmock/gmock.h>

#include "devices.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

struct Reduced {
  Dims shape;
  DType dtype = DType::float32;
  Dims grad_strides{};
  std::int64_t offset = 0;
};

/// The master weights after three steps, and then the rule's own state.
std::vector<std::vector<double>> after_sums(const Rule& rule, const Reduced& tensor, Device device) {
  const std::int64_t size = TensorView().with_shape(tensor.shape).size;
  const Tensor weight(normal<double>(size, 0, 0.01), tensor.dtype, device, tensor.offset);
  Tensor grad(std::vector<double>(size), tensor.dtype, device, tensor.offset);
  Optimizer optimizer(rule);
  optimizer.add("w", weight.view().with_shape(tensor.shape),
                grad.view().with_shape(tensor.shape, tensor.grad_strides));
  Average& average = optimizer.follow(Ema{.decay = 0});
  for (unsigned step = 1; step <= 3; ++step) {
    auto values = normal<double>(size, 1 + step / 3);
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] *= 1 + static_cast<double>(i % 7) + static_cast<double>(i) / 999;  // So that lines differ.
    }
    grad.set(values);
    optimizer.step();
  }
  const Tensor master(weight.get(), DType::float64, device);
  average.copy_to("w", master.view().with_shape(tensor.shape));
  std::vector<std::vector<double>> all{master.get()};
  for (const Slot& slot : slots_of(rule, {.is_vector = tensor.shape.size() < 2})) {
    all.push_back(optimizer.state("w", slot.name));
  }
  if (std::holds_alternative<Prodigy>(rule)) {
    all.push_back(optimizer.state("w", "d_numerator"));
    all.push_back(optimizer.state("w", "d_denom"));
  }
  return all;
}

void expect_as_on_the_cpu(const Rule& rule, const std::vector<Reduced>& tensors, Device device) {
  for (const Reduced& tensor : tensors) {
    SCOPED_TRACE(testing::PrintToString(tensor.shape) + name_of(tensor.dtype));
    const auto actual = after_sums(rule, tensor, device);
    const auto expected = after_sums(rule, tensor, {});
    for (std::size_t k = 0; k < expected.size(); ++k) {
      double largest = 0;
      for (const double value : expected[k]) {
        largest = std::max(largest, std::abs(value));
      }
      EXPECT_THAT(actual[k], testing::Pointwise(testing::DoubleNear(3e-6 * largest), expected[k])) << k;
    }
  }
}

using Reductions = OnDevice;
INSTANTIATE_TEST_SUITE_P(, Reductions, testing::Values(Device::cuda()), [](const auto&) { return "cuda"; });

TEST_P(Reductions, OfAdafactorAreTheCpus) {
  expect_as_on_the_cpu(Adafactor{},
                       {{{259, 516}},  // Two bands and two strips, each with a short end.
                        {{3, 1032}, DType::bfloat16},
                        {{5, 68}, DType::bfloat16},  // Its rows are aligned to only 8 bytes.
                        {{9, 513}, DType::float32, {}, 1},
                        {{2, 3, 520}},
                        {{17, 64}, DType::float32, {1, 17}},
                        {{260, 63}},
                        {{9, 70}, DType::float64},
                        {{8200}}},
                       device());
  expect_as_on_the_cpu(Adafactor{.scale_parameter = false}, {{{20, 520}, DType::bfloat16}}, device());
}

TEST_P(Reductions, OfProdigyAreTheCpus) {
  const Reduced filters{{6, 20, 3, 3}, DType::float32, {180, 1, 60, 20}};
  expect_as_on_the_cpu(Prodigy{.weight_decay = 0.1, .decoupled_weight_decay = false, .d0 = 1e-3},
                       {{{8200}}, {{3, 2736}, DType::bfloat16}, {{131}, DType::float32, {}, 1}, filters},
                       device());
  for (const double slice : {2, 11, 9000}) {
    expect_as_on_the_cpu(Prodigy{.d0 = 1e-3, .slice_p = slice}, {{{9004}}, filters}, device());
  }
}

}  // namespace
}  // namespace thalweg::test
