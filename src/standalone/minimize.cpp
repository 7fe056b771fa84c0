#include "thalweg/minimize.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "engine/tensors.hpp"
#include "plan/message.hpp"

namespace thalweg {
namespace {

using detail::Problem;

void check(const MinimizeOptions& options, bool takes_batch) {
  if (options.max_steps < 0) {
    refuse("max_steps is ", options.max_steps, "; it must be 0 or more");
  }
  if (!rules::non_negative.contains(options.grad_tolerance)) {
    refuse("grad_tolerance is ", options.grad_tolerance, "; it must be in [0, inf)");
  }
  if (takes_batch != options.batches.has_value()) {
    refuse(takes_batch ? "the objective takes a batch, so `batches` must be set"
                       : "`batches` is set, so the objective must take a batch as its third argument");
  }
  if (takes_batch && (options.batches->samples == 0 || options.batches->size == 0)) {
    refuse("batches.", options.batches->samples == 0 ? "samples" : "size", " is 0; it must be 1 or more");
  }
}

/// One call of `minimize`.
class Descent {
 public:
  Descent(const Problem& problem, const Rule& rule, const MinimizeOptions& options)
      : problem_(problem),
        options_(options),
        execution_(options.optimizer.execution),
        optimizer_(rule, options.optimizer),
        sign_(std::visit([](const auto& chosen) { return chosen.maximize ? -1 : 1; }, rule)),
        x_(problem.x),
        gradient_(problem.gradient, x_) {
    optimizer_.add("x", problem.x, problem.gradient);
    zeros_ = like_x();
    kept_ = like_x();
    best_ = like_x();
    assign(best_.view(), x_.view());
  }

  Summary run_full_batch() {
    Progress now{};
    Progress best{};
    const auto observe = [&]() -> std::optional<Stop> {
      now = evaluate({});
      const bool finite = is_finite(now);
      if (now.steps == 0 || (finite && sign_ * now.value < sign_ * best.value)) {
        best = now;
        assign(best_.view(), x_.view());
      }
      if (!finite) {
        return Stop::diverged;
      }
      return now.grad_norm <= options_.grad_tolerance ? std::optional(Stop::converged) : std::nullopt;
    };
    std::optional<Stop> stop;
    while (!stop) {
      stop = steps_ < options_.max_steps ? step([&] { return or_callback(observe(), now); })
                                         : observe().value_or(Stop::max_steps);
    }
    if (stop == Stop::diverged) {
      assign(x_.view(), best_.view());
      now = best;
    }
    return summary(*stop, now);
  }

  Summary run_by_minibatch() {
    order_.resize(options_.batches->samples);
    std::iota(order_.begin(), order_.end(), std::size_t{0});
    mean_gradient_ = core::Owned(x_.view(), DType::float64, execution_);
    const core::Owned epoch_start = like_x();
    std::mt19937_64 random(options_.batches->seed);
    double best_value = std::numeric_limits<double>::infinity();
    for (;;) {
      // Not std::shuffle, whose order differs between standard libraries.
      for (std::size_t i = order_.size(); options_.batches->shuffle && i > 1; --i) {
        std::swap(order_[i - 1], order_[random() % i]);
      }
      assign(epoch_start.view(), x_.view());
      std::optional<Stop> stop;
      const Progress epoch = mean_over_batches([&](Batch batch, Progress& now) {
        stop = steps_ == options_.max_steps ? Stop::max_steps : step([&] {
          now = evaluate(batch);
          return or_callback(is_finite(now) ? std::nullopt : std::optional(Stop::diverged), now);
        });
        return !stop;
      });
      if (stop) {
        return finish_by_minibatch(*stop);
      }
      if (sign_ * epoch.value < best_value) {
        best_value = sign_ * epoch.value;
        assign(best_.view(), epoch_start.view());
      }
      // An epoch's gradients come from different points and can cancel in a cycle, so they are only a hint.
      if (epoch.grad_norm <= options_.grad_tolerance) {
        if (const Progress whole = evaluate_all(); whole.grad_norm <= options_.grad_tolerance) {
          return summary(Stop::converged, whole);
        }
      }
    }
  }

 private:
  [[nodiscard]] core::Owned like_x() const { return {x_.view(), x_.view().dtype, execution_}; }

  void assign(const TensorView& to, const TensorView& from) { core::assign(engine_, to, from, execution_); }

  double norm_of(const TensorView& tensor) {
    std::array<double, gram_columns> products{};
    engine_.gram(zeros_.view(), {&tensor, 1}, std::span(products), execution_);
    return std::sqrt(products[0]);
  }

  bool is_finite(const Progress& progress) {
    return std::isfinite(progress.value) && std::isfinite(progress.grad_norm) &&
           std::isfinite(norm_of(x_.view()));
  }

  Progress evaluate(Batch batch) {
    assign(gradient_.view(), zeros_.view());
    ++evaluations_;
    const double value = problem_.evaluate(batch);
    return {steps_, value, norm_of(core::naming("x", [&] { return gradient_.view(); }))};
  }

  [[nodiscard]] std::optional<Stop> or_callback(std::optional<Stop> stop, const Progress& now) const {
    return !stop && options_.callback && options_.callback(now) ? Stop::callback : stop;
  }

  /// Takes a step, unless `observe` gives a reason to stop. Then `x` is left at the point that it saw, which
  /// for look-ahead NAG is the shifted one.
  template <class Observe>
  std::optional<Stop> step(const Observe& observe) {
    std::optional<Stop> stop;
    const auto closure = [&] {
      stop = observe();
      if (stop) {
        assign(kept_.view(), x_.view());
      }
    };
    optimizer_.step(std::cref(closure));
    if (stop) {
      assign(x_.view(), kept_.view());
    } else {
      ++steps_;
    }
    return stop;
  }

  /// Calls visit(batch, its result) until that returns false, and weighs the results by their batches' sizes.
  template <class Visit>
  Progress mean_over_batches(const Visit& visit) {
    const TensorView mean = mean_gradient_.view();
    assign(mean, zeros_.view());
    double value = 0;
    Progress now{};
    for (Batch rest = order_; !rest.empty();) {
      const Batch batch = rest.first(std::min(rest.size(), options_.batches->size));
      rest = rest.subspan(batch.size());
      if (!visit(batch, now)) {
        break;
      }
      const double share = static_cast<double>(batch.size()) / static_cast<double>(order_.size());
      value += share * now.value;
      engine_.combine(std::array{mean, gradient_.view()}, std::array{1.0, share}, mean, execution_);
    }
    return {steps_, value, norm_of(mean)};
  }

  Progress evaluate_all() {
    return mean_over_batches([&](Batch batch, Progress& now) {
      now = evaluate(batch);
      return true;
    });
  }

  Summary finish_by_minibatch(Stop stop) {
    if (stop != Stop::diverged) {
      if (const Progress whole = evaluate_all(); is_finite(whole)) {
        const bool converged = stop == Stop::max_steps && whole.grad_norm <= options_.grad_tolerance;
        return summary(converged ? Stop::converged : stop, whole);
      }
    }
    assign(x_.view(), best_.view());
    return summary(Stop::diverged, evaluate_all());
  }

  [[nodiscard]] Summary summary(Stop stop, const Progress& at) const {
    return {stop, steps_, evaluations_, at.value, at.grad_norm};
  }

  const Problem& problem_;
  const MinimizeOptions& options_;
  const Execution& execution_;
  Optimizer optimizer_;
  Engine engine_;
  double sign_;
  core::Borrowed x_;
  core::Borrowed gradient_;
  core::Owned zeros_;
  core::Owned kept_;
  core::Owned best_;
  core::Owned mean_gradient_;
  std::vector<std::size_t> order_;
  std::int64_t steps_ = 0;
  std::int64_t evaluations_ = 0;
};

}  // namespace

const char* name_of(Stop stop) {
  constexpr std::array names{"converged", "max_steps", "callback", "diverged"};
  return names.at(static_cast<std::size_t>(stop));
}

Summary detail::minimize(const Problem& problem, const Rule& rule, const MinimizeOptions& options) {
  check(options, problem.takes_batch);
  Descent descent(problem, rule, options);
  return problem.takes_batch ? descent.run_by_minibatch() : descent.run_full_batch();
}

}  // namespace thalweg
