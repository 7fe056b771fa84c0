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
  bool cautious_weight_decay = false;

  static constexpr const char* name = "Lion";
  static constexpr bool decoupled_weight_decay = true;

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("betas", betas, rules::below_one);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("maximize", maximize);
  }

  [[nodiscard]] static constexpr std::array<rules::StateSpec, 1> state() {
    return {{{"exp_avg", rules::MinPrecision::signed8}}};
  }

  template <class T>
  struct Update {
    T lr;
    rules::Mean<T> ahead, kept;

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& m) const {
      V direction = m;
      ahead.add(direction, g);
      kept.add(m, g);
      const V rate = rules::all<V>(lr);
      weight -= direction > 0   ? rate
                : direction < 0 ? -rate
                                : direction;  // Zero and NaN are their own signs.
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& /*counters*/) const {
    return {T(lr), rules::Mean<T>::with_decay(betas[0]), rules::Mean<T>::with_decay(betas[1])};
  }
};

}  // namespace thalweg
