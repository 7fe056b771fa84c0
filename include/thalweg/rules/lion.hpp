#pragma once

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Lion (Chen et al. 2023), whose weight decay is decoupled:
///
///     θ −= η sign(β₁m + (1 − β₁)g);   m = β₂m + (1 − β₂)g
struct Lion {
  double lr = 1e-4;
  std::array<double, 2> betas{0.9, 0.99};
  double weight_decay = 0;
  bool maximize = false;

  static constexpr const char* name = "Lion";
  static constexpr bool decoupled_weight_decay = true;

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::non_negative);
    visit("betas", betas, rules::below_one);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("maximize", maximize);
  }

  [[nodiscard]] static constexpr std::array<rules::State, 1> state() {
    return {{{"exp_avg", rules::Narrowest::signed8}}};
  }

  template <class T>
  struct Update {
    T lr;
    rules::Mean<T> ahead, kept;

    THALWEG_INLINE void operator()(T& weight, T g, T& m) const {
      T direction = m;
      ahead.add(direction, g);
      kept.add(m, g);
      weight -= direction > 0 ? lr : direction < 0 ? -lr : direction;  // Zero and NaN are their own signs.
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& /*counters*/) const {
    return {T(lr), rules::Mean<T>::with_decay(betas[0]), rules::Mean<T>::with_decay(betas[1])};
  }
};

}  // namespace thalweg
