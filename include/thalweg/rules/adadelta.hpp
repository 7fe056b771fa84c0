#pragma once

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Adadelta (Zeiler 2012). E includes the current gradient:
///
///     E = ρE + (1 − ρ)g²;   d = g √(D + ε) / √(E + ε);   D = ρD + (1 − ρ)d²;   θ −= ηd
struct Adadelta {
  double lr = 1;
  double rho = 0.9;
  double eps = 1e-6;
  double weight_decay = 0;
  bool maximize = false;

  static constexpr const char* name = "Adadelta";

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("rho", rho, rules::up_to_one);
    visit("eps", eps, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("maximize", maximize);
  }

  [[nodiscard]] static constexpr std::array<rules::StateSpec, 2> state() {
    using enum rules::MinPrecision;
    // Under a steady gradient D is a sum in which E's noise compounds: 8 bits left the path 16% off.
    return {{{"square_avg", bits16}, {"acc_delta", bits16}}};
  }

  template <class T>
  struct Update {
    T lr, eps;
    rules::Mean<T> mean;

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& square, V& square_delta) const {
      mean.add_square(square, g);
      const V delta = g * rules::quotient(rules::root(square_delta + eps), rules::root(square + eps));
      mean.add_square(square_delta, delta);
      weight -= lr * delta;
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& /*counters*/) const {
    return {T(lr), T(eps), rules::Mean<T>::with_decay(rho)};
  }
};

}  // namespace thalweg
