#pragma once

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Adam (Kingma and Ba 2015):
///
///     m = β₁m + (1 − β₁)g;   v = β₂v + (1 − β₂)g²;   θ −= η m̂ / (√v̂ + ε)
///
/// where m̂ = m/(1 − β₁ᵗ) and v̂ = v/(1 − β₂ᵗ). `amsgrad` (Reddi et al. 2018) divides by the largest v so far.
struct Adam {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
  bool decoupled_weight_decay = false;
  bool bias_correction = true;   ///< False: use m and v as they are.
  bool eps_inside_root = false;  ///< Divide by √(v̂ + ε).
  bool cautious_weight_decay = false;

  static constexpr const char* name = "Adam";

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("betas", betas, rules::below_one);
    visit("eps", eps, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("amsgrad", amsgrad);
    visit("maximize", maximize);
    visit("decoupled_weight_decay", decoupled_weight_decay);
    visit("bias_correction", bias_correction);
    visit("eps_inside_root", eps_inside_root);
  }

  [[nodiscard]] constexpr std::array<rules::StateSpec, 3> state() const {
    using enum rules::MinPrecision;
    return {{{"exp_avg", signed8},
             {"exp_avg_sq", amsgrad ? bits16 : positive8},  // A maximum would keep the peaks of v's noise.
             {"max_exp_avg_sq", amsgrad ? bits16 : unused}}};
  }

  [[nodiscard]] static constexpr auto forms() { return std::array{Adam{}, Adam{.amsgrad = true}}; }

  template <class T>
  struct Update {
    T rate;
    rules::Mean<T> first, second;
    rules::Denominator<T> denominator;
    bool amsgrad;

    template <class Visit>
    THALWEG_INLINE void flags(const Visit& visit) {
      visit(amsgrad, false);
      visit(denominator.usual, true);
    }

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& m, V& v, V& largest) const {
      first.add(m, g);
      second.add_square(v, g);
      if (amsgrad) [[unlikely]] {
        largest = rules::maximum(largest, v);
      } else {
        largest = v;
      }
      weight -= rate * denominator.divide(m, largest);
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& counters) const {
    const double correction1 = bias_correction ? 1 - ::pow(betas[0], counters.step) : 1;
    const double correction2 = bias_correction ? 1 - ::pow(betas[1], counters.step) : 1;
    return {T(lr / correction1), rules::Mean<T>::with_decay(betas[0]), rules::Mean<T>::with_decay(betas[1]),
            rules::Denominator<T>::with(eps, eps_inside_root, correction2), amsgrad};
  }
};

/// Adam with decoupled weight decay (Loshchilov and Hutter 2019): θ *= 1 − ηλ before the update.
struct AdamW {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
  bool bias_correction = true;
  bool eps_inside_root = false;
  bool cautious_weight_decay = false;

  constexpr operator Adam() const {
    return {lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize,
            true,
            bias_correction,
            eps_inside_root,
            cautious_weight_decay};
  }
};

}  // namespace thalweg
