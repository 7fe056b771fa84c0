#pragma once

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Nesterov's accelerated gradient in the two forms that `Sgd` lacks:
///
///     look-ahead   v = γv + g(θ − ηγv);         θ −= ηv
///     difference   v = γv + g + γ(g − g_prev);  θ −= ηv
///
/// The look-ahead form needs the gradient at a shifted point, so its step takes a closure.
struct Nag {
  enum class Form : std::uint8_t { look_ahead, difference };

  double lr = 1e-3;
  double momentum = 0.9;
  double weight_decay = 0;
  Form form = Form::look_ahead;
  bool maximize = false;

  static constexpr const char* name = "NAG";

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("momentum", momentum, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("form", form, std::array{"look-ahead", "difference"});
    visit("maximize", maximize);
  }

  [[nodiscard]] constexpr std::array<rules::StateSpec, 2> state() const {
    using enum rules::MinPrecision;
    const bool difference = form == Form::difference;  // The shift reads v as plain numbers.
    return {
        {{"momentum_buffer", difference ? signed8 : bits32}, {"prev_grad", difference ? signed8 : unused}}};
  }

  [[nodiscard]] static constexpr auto forms() { return std::array{Nag{}, Nag{.form = Form::difference}}; }

  template <class T>
  struct Update {
    T lr, momentum;
    bool difference;

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& v, V& previous) const {
      v = momentum * v + (difference ? g + momentum * (g - previous) : g);
      previous = g;
      weight -= lr * v;
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& /*counters*/) const {
    // Weight decay has added λθ to g. The look-ahead form wants λ(θ − ηγv), so v gives up the rest.
    const bool difference = form == Form::difference;
    return {T(lr), T(difference ? momentum : momentum * (1 - lr * weight_decay)), difference};
  }
};

}  // namespace thalweg
