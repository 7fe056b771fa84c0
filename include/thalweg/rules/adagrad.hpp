#pragma once

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Adagrad (Duchi, Hazan and Singer 2011):
///
///     G += g²;   θ −= η g / (√G + ε),  with η = lr / (1 + (t − 1)·lr_decay)
struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;
  bool eps_inside_root = false;  ///< Divide by √(G + ε).

  static constexpr const char* name = "Adagrad";

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("lr_decay", lr_decay, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("initial_accumulator_value", initial_accumulator_value, rules::non_negative);
    visit("eps", eps, rules::non_negative);
    visit("maximize", maximize);
    visit("eps_inside_root", eps_inside_root);
  }

  [[nodiscard]] constexpr std::array<rules::StateSpec, 1> state() const {
    return {{{"sum", rules::MinPrecision::bits16, initial_accumulator_value}}};
  }

  template <class T>
  struct Update {
    T lr;
    rules::Denominator<T> denominator;

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& sum) const {
      sum += g * g;
      weight -= lr * denominator.divide(g, sum);
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& counters) const {
    return {T(lr / (1 + (counters.step - 1) * lr_decay)), rules::Denominator<T>::with(eps, eps_inside_root)};
  }
};

}  // namespace thalweg
