#pragma once

#include "thalweg/rules/parts.hpp"

namespace thalweg {

/// Schedule-Free AdamW (Defazio et al. 2024). The weights hold y, where gradients are taken:
///
///     u = g / (√v̂ + ε) + λy;   y += c(z − y) + ηₜ(β₁(1 − c) − 1)u;   z −= ηₜu
///
/// where ηₜ = η·min(1, t/warmup_steps), and c is this step's share of the weights tʳ·(largest ηₜ)^power so
/// far. The point to evaluate and to keep is the average, x = y + (1 − 1/β₁)(z − y).
struct AdamWScheduleFree {
  double lr = 2.5e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double warmup_steps = 0;
  double r = 0;
  double weight_lr_power = 2;
  bool maximize = false;

  static constexpr const char* name = "AdamWScheduleFree";
  static constexpr bool decoupled_weight_decay = true;

  enum Scalar : std::uint8_t { k, weight_sum, lr_max, scheduled_lr };
  static constexpr std::array<const char*, 4> scalar_names{"k", "weight_sum", "lr_max", "scheduled_lr"};

  template <class Visit>
  void options(Visit& visit) {
    visit("lr", lr, rules::finite);
    visit("betas", betas, rules::below_one);
    visit("eps", eps, rules::non_negative);
    visit("weight_decay", weight_decay, rules::non_negative);
    visit("warmup_steps", warmup_steps, rules::non_negative);
    visit("r", r, rules::finite);
    visit("weight_lr_power", weight_lr_power, rules::non_negative);
    visit("maximize", maximize);
  }

  [[nodiscard]] constexpr const char* conflict() const {
    return betas[0] == 0 ? "betas[0] is 0, and then the average cannot be found from the weights" : nullptr;
  }

  [[nodiscard]] static constexpr std::array<rules::StateSpec, 2> state() {
    using enum rules::MinPrecision;
    return {{{"z", bits32}, {"exp_avg_sq", positive8}}};
  }

  [[nodiscard]] THALWEG_INLINE double weight_of_step(const double* scalars) const {
    return ::pow(scalars[k], r) * ::pow(scalars[lr_max], weight_lr_power);
  }

  THALWEG_INLINE void advance(double* scalars, const double* /*sums*/) const {
    scalars[k] += 1;
    scalars[scheduled_lr] = scalars[k] < warmup_steps ? lr * (scalars[k] / warmup_steps) : lr;
    const double rate = scalars[scheduled_lr] > 0 ? scalars[scheduled_lr] : 0;
    scalars[lr_max] = rate > scalars[lr_max] ? rate : scalars[lr_max];
    scalars[weight_sum] += weight_of_step(scalars);
  }

  /// The update applies the decay.
  [[nodiscard]] THALWEG_INLINE static double rate_of_decay(const rules::Counters& /*counters*/) { return 0; }

  template <class T>
  struct Update {
    T decay, share, rate_y, rate_z;
    rules::Mean<T> second;
    rules::Denominator<T> denominator;
    bool starts;

    template <class Visit>
    THALWEG_INLINE void flags(const Visit& visit) {
      visit(starts, false);
      visit(denominator.usual, true);
    }

    template <class V>
    THALWEG_INLINE void operator()(V& y, V g, V& z, V& v) const {
      if (starts) [[unlikely]] {
        z = y;
      }
      second.add_square(v, g);
      const V u = denominator.divide(g, v) + decay * y;
      y += share * (z - y) + rate_y * u;
      z -= rate_z * u;
    }
  };

  template <class T>
  THALWEG_INLINE Update<T> at(rules::Counters& counters) const {
    const double* scalars = counters.given;
    const double share = scalars[weight_sum] > 0 ? weight_of_step(scalars) / scalars[weight_sum] : 0;
    const double rate = scalars[scheduled_lr];
    return {T(weight_decay),
            T(share),
            T(rate * (betas[0] * (1 - share) - 1)),
            T(rate),
            rules::Mean<T>::with_decay(betas[1]),
            rules::Denominator<T>::with(eps, false, 1 - ::pow(betas[1], scalars[k])),
            counters.step == 1};
  }
};

}  // namespace thalweg
