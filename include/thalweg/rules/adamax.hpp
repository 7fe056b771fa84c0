#pragma once

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Adamax (Kingma and Ba 2015, section 7.1, where ε = 0):
///
///     m = β₁m + (1 − β₁)g;   u = max(β₂u, |g| + ε);   θ −= η m / ((1 − β₁ᵗ) u)
struct Adamax {
  double lr = 2e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool maximize = false;

  static constexpr const char* name = "Adamax";

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("betas", betas, rules::below_one);
    visit("eps", eps, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("maximize", maximize);
  }

  [[nodiscard]] static constexpr std::array<rules::StateSpec, 2> state() {
    using enum rules::MinPrecision;
    return {{{"exp_avg", signed8}, {"exp_inf", bits16}}};
  }

  template <class T>
  struct Update {
    T rate, beta2, eps;
    rules::Mean<T> first;

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& m, V& u) const {
      first.add(m, g);
      u = rules::maximum(beta2 * u, rules::magnitude(g) + eps);
      weight -= rate * rules::quotient(m, u);
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& counters) const {
    return {T(lr / (1 - ::pow(betas[0], counters.step))), T(betas[1]), T(eps),
            rules::Mean<T>::with_decay(betas[0])};
  }
};

}  // namespace thalweg
