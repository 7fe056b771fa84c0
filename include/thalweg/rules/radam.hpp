#pragma once

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Rectified Adam (Liu et al. 2020), as PyTorch has it. With Adam's m̂ and v, ρ∞ = 2/(1 − β₂) − 1 and
/// ρ = ρ∞ − 2tβ₂ᵗ/(1 − β₂ᵗ):
///
///     θ −= η r m̂ √(1 − β₂ᵗ) / (√v + ε),   r² = (ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ)
///
/// While ρ ≤ 5, v is too uncertain to divide by, and θ −= η m̂.
struct Radam {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;
  bool maximize = false;
  bool cautious_weight_decay = false;

  static constexpr const char* name = "RAdam";

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("betas", betas, rules::below_one);
    visit("eps", eps, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("decoupled_weight_decay", decoupled_weight_decay);
    visit("maximize", maximize);
  }

  [[nodiscard]] static constexpr std::array<rules::StateSpec, 2> state() {
    using enum rules::MinPrecision;
    return {{{"exp_avg", signed8}, {"exp_avg_sq", positive8}}};
  }

  template <class T>
  struct Update {
    T rate, eps;
    rules::Mean<T> first, second;
    bool adaptive;

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& m, V& v) const {
      first.add(m, g);
      second.add_square(v, g);
      weight -= rate * (adaptive ? rules::quotient(m, rules::root(v) + eps) : m);
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& counters) const {
    const double power = ::pow(betas[1], counters.step);
    const double limit = 2 / (1 - betas[1]) - 1;
    const double rho = limit - 2 * counters.step * power / (1 - power);
    double rate = lr / (1 - ::pow(betas[0], counters.step));
    if (rho > 5) {
      rate *= ::sqrt((1 - power) * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho));
    }
    return {T(rate), T(eps), rules::Mean<T>::with_decay(betas[0]), rules::Mean<T>::with_decay(betas[1]),
            rho > 5};
  }
};

}  // namespace thalweg
