#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/tensors.hpp"
#include "plan/message.hpp"
#include "thalweg/minimize.hpp"

namespace thalweg {
namespace {

/// An element of a vector or a matrix, counted row by row.
template <class T>
T& element(const TensorRef& tensor, std::int64_t index) {
  const TensorRef now = tensor.current();
  const TensorView view = now.view();
  if (index >= view.size) {
    refuse("the objective has resized the gradient to ", view.size, " elements");
  }
  std::int64_t offset = view.strides.empty() ? index : 0;
  for (std::size_t d = view.strides.size(); d-- > 0; index /= view.shape[d]) {
    offset += index % view.shape[d] * view.strides[d];
  }
  return static_cast<T*>(view.data)[offset];
}

template <class T>
GradientCheck check(const detail::Problem& problem) {
  constexpr double epsilon = std::numeric_limits<T>::epsilon();
  // This step balances the rounding of the values against the error of a central difference.
  const double relative_step = std::cbrt(epsilon);
  const std::int64_t size = problem.x.view().size;
  const auto evaluate = [&] {
    for (std::int64_t i = 0; i < size; ++i) {
      element<T>(problem.gradient, i) = 0;
    }
    return problem.evaluate({});
  };
  evaluate();
  std::vector<double> analytic(size);
  for (std::int64_t i = 0; i < size; ++i) {
    analytic[i] = element<T>(problem.gradient, i);
  }

  GradientCheck worst;
  double worst_ratio = -1;
  for (std::int64_t i = 0; i < size; ++i) {
    T& x = element<T>(problem.x, i);
    const T original = x;
    const double step = relative_step * std::max<double>(std::abs(original), 1);
    double largest_value = 0;
    const auto slope = [&](double reach) {
      const T above = x = static_cast<T>(original + reach);
      const double value_above = evaluate();
      const T below = x = static_cast<T>(original - reach);
      const double value_below = evaluate();
      largest_value = std::max({largest_value, std::abs(value_above), std::abs(value_below)});
      return (value_above - value_below) / (double{above} - below);
    };
    std::array<double, 2> slopes{};
    core::use_then_restore([&] { slopes = {slope(step), slope(2 * step)}; }, [&] { x = original; });

    // Doubling the step quadruples its error, so the two slopes differ by three times the first one's.
    const double allowed = std::abs(slopes[1] - slopes[0]) + 8 * epsilon * largest_value / step +
                           relative_step * std::abs(slopes[0]);
    const double difference = std::abs(analytic[i] - slopes[0]);
    if (!std::isfinite(difference + allowed)) {
      return {false, i, analytic[i], slopes[0], allowed};
    }
    if (const double ratio = difference == 0 ? 0 : difference / allowed; ratio > worst_ratio) {
      worst_ratio = ratio;
      worst = {ratio <= 1, i, analytic[i], slopes[0], allowed};
    }
  }
  return worst;
}

}  // namespace

GradientCheck detail::check_gradient(const Problem& problem) {
  if (problem.takes_batch) {
    refuse(
        "check_gradient needs an objective of (x, gradient): wrap this one in a lambda that fixes the batch");
  }
  const TensorView x = problem.x.view();
  if (x.read_only || (x.dtype != DType::float64 && x.dtype != DType::float32)) {
    refuse("x is ", x.read_only ? "read-only " : "", x.dtype, "; it must be writable float32 or float64");
  }
  return x.dtype == DType::float64 ? check<double>(problem) : check<float>(problem);
}

}  // namespace thalweg
