#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "thalweg/optimizer.hpp"

namespace thalweg {

/// The numbers of the samples in one minibatch.
using Batch = std::span<const std::size_t>;

/// Each epoch visits every sample once. Its last batch may be smaller.
struct Batches {
  std::size_t samples = 0;
  std::size_t size = 32;
  bool shuffle = true;
  std::uint64_t seed = 0;  ///< The order is the same on every platform.
};

/// What the objective has just returned. By minibatch, that is for one batch.
struct Progress {
  std::int64_t steps;  ///< Taken so far.
  double value;
  double grad_norm;
};

struct MinimizeOptions {
  std::int64_t max_steps = 10'000;
  /// Stop once the norm of the objective's whole gradient is no larger. Weight decay is no part of it.
  double grad_tolerance = 1e-6;
  std::optional<Batches> batches{};  ///< For an objective that takes a `Batch`, and only for that.
  /// Called before each step, while `x` holds the point just evaluated. Return true to stop there.
  std::function<bool(const Progress&)> callback{};
  OptimizerOptions optimizer{};
};

enum class Stop : std::uint8_t {
  converged,
  max_steps,
  callback,
  /// The value, the gradient or `x` was not finite. `x` is put back at the best point seen, which by
  /// minibatch is the start of the epoch with the best mean value.
  diverged,
};

[[nodiscard]] const char* name_of(Stop stop);

struct Summary {
  Stop stop = Stop::max_steps;
  std::int64_t steps = 0;
  std::int64_t evaluations = 0;  ///< Calls of the objective.
  double value = 0;              ///< Over all samples, at the point that `x` is left at.
  double grad_norm = 0;          ///< Likewise.
};

/// The element at which a gradient agrees least with finite differences.
struct GradientCheck {
  bool ok = true;
  std::int64_t index = 0;  ///< Counted row by row.
  double analytic = 0;
  double numeric = 0;
  double allowed = 0;  ///< The difference that rounding and the finite step can account for.
};

namespace detail {

/// An objective that is bound to its point and its gradient.
struct Problem {
  TensorRef x;
  TensorRef gradient;
  bool takes_batch;
  std::function<double(Batch)> evaluate;
};

Summary minimize(const Problem& problem, const Rule& rule, const MinimizeOptions& options);
GradientCheck check_gradient(const Problem& problem);

template <class Objective, class X, class Gradient>
Problem problem_of(Objective& objective, const TensorRef& written, const X& x, Gradient& gradient) {
  if constexpr (std::is_invocable_r_v<double, Objective&, const X&, Gradient&, Batch>) {
    return {written, gradient, true, [&](Batch batch) { return objective(x, gradient, batch); }};
  } else {
    static_assert(std::is_invocable_r_v<double, Objective&, const X&, Gradient&>,
                  "the objective must take (x, gradient) or (x, gradient, batch), and return the value");
    return {written, gradient, false, [&](Batch /*batch*/) { return objective(x, gradient); }};
  }
}

template <class Objective, std::floating_point T, std::size_t Extent, class Use>
auto with_problem(Objective& objective, std::span<T, Extent> x, const Use& use) {
  static_assert(!std::is_const_v<T>, "x must be writable");
  std::vector<T> memory(x.size());
  const std::span<T, Extent> gradient(memory);
  return use(problem_of(objective, x, std::span<const T, Extent>(x), gradient));
}

template <class Objective, Matrix M, class Use>
auto with_problem(Objective& objective, M& x, const Use& use) {
  typename M::PlainObject gradient = x;
  return use(problem_of(objective, x, x, gradient));
}

}  // namespace detail

/// Steps `x`, which is a span of float or double or an Eigen object, until one of `Stop`'s reasons holds.
///
/// `objective(x, gradient)` returns the value and fills the gradient, which arrives as zeros. It is given
/// spans, or the Eigen object and a plain one of its size. `objective(x, gradient, batch)` does the same for
/// the mean over a minibatch. If it throws, `x` holds the last iterate.
template <class Objective, class X>
Summary minimize(Objective&& objective, X&& x, const Rule& rule, const MinimizeOptions& options = {}) {
  return detail::with_problem(
      objective, x, [&](const detail::Problem& problem) { return detail::minimize(problem, rule, options); });
}

/// Compares the gradient of `objective(x, gradient)` with central differences, in four calls an element.
/// `x` is changed meanwhile, and then restored bit for bit.
template <class Objective, class X>
[[nodiscard]] GradientCheck check_gradient(Objective&& objective, X&& x) {
  return detail::with_problem(objective, x, detail::check_gradient);
}

}  // namespace thalweg
