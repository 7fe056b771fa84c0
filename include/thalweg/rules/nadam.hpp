#pragma once

#include <optional>

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Nadam (Dozat 2016). With Adam's m and v̂, μₜ = β₁(1 − 0.5·0.96^(t·momentum_decay)) and Π = μ₁…μₜ:
///
///     θ −= η (μₜ₊₁ m / (1 − Πμₜ₊₁) + (1 − μₜ) g / (1 − Π)) / (√v̂ + ε)
///
/// With no `momentum_decay` the momentum is constant:
///
///     θ −= η (β₁ m + (1 − β₁) g) / ((1 − β₁ᵗ)(√v̂ + ε))
struct Nadam {
  double lr = 2e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  std::optional<double> momentum_decay = 4e-3;
  bool decoupled_weight_decay = false;
  bool maximize = false;
  bool cautious_weight_decay = false;

  static constexpr const char* name = "NAdam";
  static constexpr const char* product_name = "mu_product";

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("betas", betas, rules::below_one);
    visit("eps", eps, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("momentum_decay", momentum_decay, rules::non_negative);
    visit("decoupled_weight_decay", decoupled_weight_decay);
    visit("maximize", maximize);
  }

  [[nodiscard]] static constexpr std::array<rules::StateSpec, 2> state() {
    using enum rules::MinPrecision;
    return {{{"exp_avg", signed8}, {"exp_avg_sq", positive8}}};
  }

  template <class T>
  struct Update {
    T rate_m, rate_g;
    rules::Mean<T> first, second;
    rules::Denominator<T> denominator;

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& m, V& v) const {
      first.add(m, g);
      second.add_square(v, g);
      weight -= denominator.divide(rate_m * m + rate_g * g, v);
    }
  };

  [[nodiscard]] THALWEG_INLINE double momentum(double step) const {
    return momentum_decay ? betas[0] * (1 - 0.5 * ::pow(0.96, step * *momentum_decay)) : betas[0];
  }

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& counters) const {
    const double now = momentum(counters.step);
    const double next = momentum(counters.step + 1);
    counters.product *= now;
    const double product_m = momentum_decay ? counters.product * next : counters.product;
    return {T(lr * next / (1 - product_m)), T(lr * (1 - now) / (1 - counters.product)),
            rules::Mean<T>::with_decay(betas[0]), rules::Mean<T>::with_decay(betas[1]),
            rules::Denominator<T>::with(eps, false, 1 - ::pow(betas[1], counters.step))};
  }
};

}  // namespace thalweg
