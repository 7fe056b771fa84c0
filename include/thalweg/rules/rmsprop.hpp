#pragma once

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// RMSprop (Hinton 2012), with the momentum and centring of Graves (2013):
///
///     E = αE + (1 − α)g²;   v = γv + g / (√E + ε);   θ −= ηv
///
/// `centered` takes the root of E − ḡ², where ḡ is the like mean of g.
struct Rmsprop {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;
  bool eps_inside_root = false;  ///< Divide by √(E + ε).

  static constexpr const char* name = "RMSprop";

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("alpha", alpha, rules::up_to_one);
    visit("eps", eps, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("momentum", momentum, rules::non_negative);
    visit("centered", centered);
    visit("maximize", maximize);
    visit("eps_inside_root", eps_inside_root);
  }

  [[nodiscard]] constexpr std::array<rules::StateSpec, 3> state() const {
    using enum rules::MinPrecision;
    return {{{"square_avg", centered ? bits32 : positive8},
             {"momentum_buffer", momentum != 0 ? signed8 : unused},
             {"grad_avg", centered ? bits32 : unused}}};
  }

  [[nodiscard]] static constexpr auto forms() {
    return std::array{Rmsprop{}, Rmsprop{.momentum = 1}, Rmsprop{.centered = true},
                      Rmsprop{.momentum = 1, .centered = true}};
  }

  template <class T>
  struct Update {
    T lr, momentum;
    rules::Mean<T> mean;
    rules::Denominator<T> denominator;
    bool has_momentum, centered;

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& square, V& v, V& centre) const {
      mean.add_square(square, g);
      mean.add(centre, g);
      const V spread = square - centre * centre;  // Rounding makes it negative under a steady gradient.
      const V variance = centered ? rules::maximum(spread, V{}) : square;
      const V direction = denominator.divide(g, variance);
      v = has_momentum ? momentum * v + direction : direction;
      weight -= lr * v;
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& /*counters*/) const {
    return {T(lr),
            T(momentum),
            rules::Mean<T>::with_decay(alpha),
            rules::Denominator<T>::with(eps, eps_inside_root),
            T(momentum) != 0,
            centered};
  }
};

}  // namespace thalweg
