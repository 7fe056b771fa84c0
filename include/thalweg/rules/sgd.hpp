#pragma once

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Gradient descent, momentum, and Nesterov's method with one gradient (Dozat 2016):
///
///     v = γv + (1 − dampening)·g;   θ −= ηv,  or with `nesterov`  θ −= η(γv + g)
///
/// As in PyTorch, a parameter's first step ignores dampening.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
  bool cautious_weight_decay = false;  ///< Only with no momentum, when coupled decay is decoupled too.

  static constexpr const char* name = "SGD";

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("momentum", momentum, rules::non_negative);
    visit("dampening", dampening, rules::up_to_one);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("nesterov", nesterov);
    visit("maximize", maximize);
  }

  /// What is wrong with the options taken together, or null.
  [[nodiscard]] constexpr const char* conflict() const {
    return nesterov && dampening != 0 ? "Nesterov momentum requires a momentum and zero dampening" : nullptr;
  }

  [[nodiscard]] constexpr std::array<rules::StateSpec, 1> state() const {
    using enum rules::MinPrecision;
    return {{{"momentum_buffer", momentum != 0 ? signed8 : unused}}};
  }

  [[nodiscard]] static constexpr auto forms() { return std::array{Sgd{}, Sgd{.momentum = 1}}; }

  template <class T>
  struct Update {
    T lr, momentum, take;
    bool has_momentum, nesterov;

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& v) const {
      v = has_momentum ? momentum * v + take * g : g;
      weight -= lr * (nesterov ? momentum * v + g : v);
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& counters) const {
    return {T(lr), T(momentum), T(counters.step == 1 ? 1 : 1 - dampening), T(momentum) != 0, nesterov};
  }
};

}  // namespace thalweg
