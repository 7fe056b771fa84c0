#pragma once

#include <optional>

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Prodigy (Mishchenko and Defazio 2024): Adam with a step size d that it estimates. With δ = dη, first over
/// all tensors,
///
///     N = β₃N + (d/d₀)δ Σ⟨g, θ₀ − θ⟩;   s = β₃s + (d/d₀)δg;   D = Σ‖s‖₁
///
/// and d grows towards d_coef·N/D. Then m = β₁m + (1 − β₁)dg and v = β₂v + (1 − β₂)d²g² with the old d, and
/// θ −= δm / (√v + dε) with the new. While D is 0 nothing moves, and steps are not counted.
struct Prodigy {
  double lr = 1;
  std::array<double, 2> betas{0.9, 0.999};
  std::optional<double> beta3{};  ///< By default √β₂.
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = true;
  bool use_bias_correction = false;
  bool safeguard_warmup = false;  ///< Put d for δ in s.
  bool maximize = false;
  double d0 = 1e-6;
  double d_coef = 1;
  double growth_rate = rules::up_to_infinity.high;
  double slice_p = 1;  ///< N and D take every `slice_p`-th element, and s and θ₀ hold only those.
  bool cautious_weight_decay = false;

  static constexpr const char* name = "Prodigy";

  /// All of an optimizer's groups share these. A d of 0 stands for d₀.
  enum Scalar : std::uint8_t { k, d, d_max, d_numerator, d_denom, d_hat, d_before };
  static constexpr std::array<const char*, 6> scalar_names{"k",           "d",       "d_max",
                                                           "d_numerator", "d_denom", "d_hat"};
  static constexpr std::array<const char*, 2> sample_names{"s", "p0"};

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("betas", betas, rules::below_one);
    visit("beta3", beta3, rules::up_to_one);
    visit("eps", eps, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("decouple", decoupled_weight_decay);
    visit("use_bias_correction", use_bias_correction);
    visit("safeguard_warmup", safeguard_warmup);
    visit("maximize", maximize);
    visit("d0", d0, rules::non_negative);
    visit("d_coef", d_coef, rules::non_negative);
    visit("growth_rate", growth_rate, rules::up_to_infinity);
    visit("slice_p", slice_p, rules::Range{1, 1e9, true});
  }

  [[nodiscard]] constexpr const char* conflict() const {
    const bool whole = slice_p == static_cast<double>(static_cast<std::int64_t>(slice_p));
    return d0 == 0 ? "d0 is 0; it must be more" : whole ? nullptr : "slice_p must be a whole number";
  }

  [[nodiscard]] static constexpr std::array<rules::StateSpec, 2> state() {
    using enum rules::MinPrecision;
    return {{{"exp_avg", signed8}, {"exp_avg_sq", positive8}}};
  }

  [[nodiscard]] THALWEG_INLINE double rate(double estimate, double step) const {
    const double correction = ::sqrt(1 - ::pow(betas[1], step)) / (1 - ::pow(betas[0], step));
    return lr > 0 ? estimate * lr * (use_bias_correction ? correction : 1) : 0;
  }

  /// s = keep·s + take·g, and N gains `gain`·⟨g, θ₀ − θ⟩.
  struct Measure {
    double keep, take, gain;
  };

  /// From the scalars as they are before the step.
  [[nodiscard]] THALWEG_INLINE Measure measure(const double* scalars) const {
    const double estimate = scalars[d] != 0 ? scalars[d] : d0;
    const double gain = estimate / d0 * rate(estimate, scalars[k] + 1);
    return {beta3.value_or(::sqrt(betas[1])), safeguard_warmup ? estimate / d0 * estimate : gain, gain};
  }

  /// The sums are N's gain and D.
  THALWEG_INLINE void advance(double* scalars, const double* sums) const {
    const auto larger = [](double a, double b) { return b > a ? b : a; };
    const double before = scalars[d] = scalars[d_before] = scalars[d] != 0 ? scalars[d] : d0;
    scalars[d_denom] = sums[1];
    if (sums[1] == 0) {
      return;
    }
    scalars[d_numerator] = measure(scalars).keep * scalars[d_numerator] + sums[0];
    scalars[d_hat] = d_coef * scalars[d_numerator] / sums[1];
    scalars[d_max] = larger(scalars[d_max] != 0 ? scalars[d_max] : d0, scalars[d_hat]);
    const double grown = (before == d0 ? larger(before, scalars[d_hat]) : before) * growth_rate;
    scalars[d] = grown < scalars[d_max] ? grown : scalars[d_max];
    scalars[k] += 1;
  }

  [[nodiscard]] THALWEG_INLINE double rate_of_decay(const rules::Counters& counters) const {
    return counters.given[d_denom] != 0 ? rate(counters.given[d_before], counters.given[k]) : 0;
  }

  template <class T>
  struct Update {
    T rate;
    rules::Mean<T> first, second;
    rules::Denominator<T> denominator;

    template <class Visit>
    THALWEG_INLINE void flags(const Visit& visit) {
      visit(denominator.usual, true);
    }

    template <class V>
    THALWEG_INLINE void operator()(V& weight, V g, V& m, V& v) const {
      first.add(m, g);
      second.add_square(v, g);
      weight -= rate * denominator.divide(m, v);
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& counters) const {
    const double* scalars = counters.given;
    const auto denominator = rules::Denominator<T>::with(scalars[d] * eps, false);
    counters.step -= scalars[d_denom] == 0 ? 1 : 0;
    if (scalars[d_denom] == 0 || !(lr > 0)) {
      return {0, {1, 0}, {1, 0}, denominator};
    }
    const double before = scalars[d_before];
    return {T(rate(before, scalars[k])),
            {T(betas[0]), T(betas[0] > 0 ? (1 - betas[0]) * before : scalars[d])},
            {T(betas[1]), T((1 - betas[1]) * before * before)},
            denominator};
  }
};

}  // namespace thalweg
