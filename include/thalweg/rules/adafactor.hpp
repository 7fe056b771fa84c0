#pragma once

#include <optional>

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Adafactor (Shazeer and Stern 2018). R and C are running means of g² along the rows and the columns of a
/// tensor's last two dimensions, in which step t has the share t^beta2_decay:
///
///     U = g / √(RC / mean(R));   θ −= αU / max(1, RMS(U)/d)
///
/// A vector is one row, with no R. With `scale_parameter`, this is PyTorch's: α = max(ε₂, RMS(θ))·min(η,
/// 1/√t), and mean(R) and the root are at least ε₁. Without, it is transformers' absolute form: α = η, and ε₁
/// is added to g².
struct Adafactor {
  double lr = 1e-2;
  double beta2_decay = -0.8;
  std::optional<double>
      eps1{};  ///< By default the epsilon of float32 or float64, or in the absolute form 10⁻³⁰.
  double eps2 = 1e-3;
  double d = 1;
  double weight_decay = 0;
  std::optional<double> beta1{};  ///< Step by a running mean of the updates.
  bool scale_parameter = true;
  bool maximize = false;
  bool cautious_weight_decay = false;

  static constexpr const char* name = "Adafactor";
  static constexpr bool decoupled_weight_decay = true;

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("beta2_decay", beta2_decay, rules::non_positive);
    visit("eps", eps1, eps2, rules::non_negative);
    visit("d", d, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("beta1", beta1, rules::below_one);
    visit("scale_parameter", scale_parameter);
    visit("maximize", maximize);
  }

  [[nodiscard]] constexpr const char* conflict() const {
    return d == 0 || (scale_parameter && d < 1) ? "d must be 1 or more, or above 0 without scale_parameter"
                                                : nullptr;
  }

  [[nodiscard]] constexpr std::array<rules::StateSpec, 3> state() const {
    using enum rules::MinPrecision;
    return {{{"row_var", factor}, {"col_var", factor}, {"exp_avg", beta1 ? signed8 : unused}}};
  }

  static constexpr const char* vector_name = "variance";

  [[nodiscard]] static constexpr auto forms() { return std::array{Adafactor{}, Adafactor{.beta1 = 0.9}}; }

  /// How a step's mean of g² enters R or C: it becomes (1 − share)·itself + share·(mean + floor).
  struct Blend {
    double share, floor;
  };

  [[nodiscard]] THALWEG_INLINE Blend blend(double step) const {
    return {::pow(step, beta2_decay), scale_parameter ? 0 : eps1.value_or(1e-30)};
  }

  /// The least that mean(R) and the root are taken to be.
  template <class T>
  [[nodiscard]] THALWEG_INLINE double least() const {
    return scale_parameter ? eps1.value_or(sizeof(T) == 4 ? 0x1p-23 : 0x1p-52) : 0;
  }

  /// U from the factors √(mean(R)/R) and 1/√C. They are kept apart, since RC could underflow.
  template <class T>
  struct Scale {
    T most;

    template <class V>
    [[nodiscard]] THALWEG_INLINE V operator()(V g, V row, V column) const {
      const V both = row * column;
      return g * (both < most ? both : rules::all<V>(most));
    }
  };

  template <class T>
  [[nodiscard]] THALWEG_INLINE Scale<T> scale() const {
    const double smallest = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
    return {T(1 / (least<T>() > smallest ? least<T>() : smallest))};
  }

  template <class T>
  struct Update {
    T rate;
    Scale<T> scale;
    rules::Mean<T> first;
    bool has_momentum;

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& row, V& column, V& m) const {
      V u = rate * scale(g, row, column);
      if (has_momentum) {
        first.add(m, u);
        u = m;
      }
      weight -= u;
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& counters) const {
    const auto larger = [](double a, double b) { return b > a ? b : a; };
    const double relative = -larger(-lr, -1 / ::sqrt(counters.step));
    const double rate = scale_parameter ? larger(eps2, ::sqrt(counters.given[0])) * relative : lr;
    return {T(rate / larger(1, ::sqrt(counters.given[1]) / d)), scale<T>(),
            rules::Mean<T>::with_decay(beta1.value_or(0)), static_cast<bool>(beta1)};
  }
};

}  // namespace thalweg
