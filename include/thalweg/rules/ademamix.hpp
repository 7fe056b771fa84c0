#pragma once

#include <optional>

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// AdEMAMix (Pagliardini et al. 2024): AdamW with a second, much slower mean of the gradient.
///
///     s = β₃s + (1 − β₃)g;   θ −= η (m̂ + αs) / (√v̂ + ε)
///
/// where m̂ and v̂ are Adam's.
struct AdEMAMix {
  double lr = 1e-3;
  std::array<double, 3> betas{0.9, 0.999, 0.9999};
  double alpha = 5;
  std::optional<double> t_alpha{};  ///< The steps over which α rises from 0.
  std::optional<double> t_beta3{};  ///< Those over which the half-life of s rises from that of m.
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool maximize = false;
  bool cautious_weight_decay = false;

  static constexpr const char* name = "AdEMAMix";
  static constexpr bool decoupled_weight_decay = true;

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("betas", betas, rules::below_one);
    visit("alpha", alpha, rules::non_negative);
    visit("t_alpha", t_alpha, rules::non_negative);
    visit("t_beta3", t_beta3, rules::non_negative);
    visit("eps", eps, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("maximize", maximize);
  }

  [[nodiscard]] constexpr const char* conflict() const {
    return t_beta3.value_or(0) > 0 && betas[0] * betas[2] == 0 ? "t_beta3 needs betas[0] and betas[2] above 0"
                                                               : nullptr;
  }

  [[nodiscard]] static constexpr std::array<rules::StateSpec, 3> state() {
    using enum rules::MinPrecision;
    return {{{"exp_avg", signed8}, {"exp_avg_sq", positive8}, {"exp_avg_slow", bits16}}};
  }

  template <class T>
  struct Update {
    T rate_fast, rate_slow;
    rules::Mean<T> fast, second, slow;
    rules::Denominator<T> denominator;

    template <class Visit>
    THALWEG_INLINE void flags(const Visit& visit) {
      visit(denominator.usual, true);
    }

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& m, V& v, V& s) const {
      fast.add(m, g);
      second.add_square(v, g);
      slow.add(s, g);
      weight -= denominator.divide(rate_fast * m + rate_slow * s, v);
    }
  };

  [[nodiscard]] THALWEG_INLINE double slow_decay(double step) const {
    if (step >= t_beta3.value_or(0) || betas[2] <= betas[0]) {
      return betas[2];
    }
    const double share = step / *t_beta3;
    return ::exp(1 / ((1 - share) / ::log(betas[0]) + share / ::log(betas[2])));
  }

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& counters) const {
    const double step = counters.step;
    return {T(lr / (1 - ::pow(betas[0], step))),
            T(lr * alpha * (step < t_alpha.value_or(0) ? step / *t_alpha : 1)),
            rules::Mean<T>::with_decay(betas[0]),
            rules::Mean<T>::with_decay(betas[1]),
            rules::Mean<T>::with_decay(slow_decay(step)),
            rules::Denominator<T>::with(eps, false, 1 - ::pow(betas[1], step))};
  }
};

}  // namespace thalweg
