#pragma once

// The arithmetic of a step, from the loaded values to the ones to store. Every back end runs these lines.

#include <cstring>
#include <tuple>
#include <utility>
#include <variant>

#include "formats/half.hpp"
#include "kernels/job.hpp"

namespace thalweg::core {

template <class R>
inline constexpr std::size_t state_count = std::tuple_size_v<decltype(std::declval<R>().state())>;

/// unscale, clip → decay → rule, on one element or one vector of them.
template <class R, class T>
struct Stage {
  static constexpr T shrink = T(0x1p-64);

  T grad_factor, coupled_decay, decoupled_keep;
  bool shrinks;  ///< The factor is in two parts, since one that clips 10³⁸ would be subnormal in float32.
  bool couples;  ///< An infinite weight times a decay of 0 would be NaN.
  bool cautious;
  typename R::template Update<T> update;

  /// Calls visit(flag, its usual value) for each flag. A loop can be compiled for those values.
  template <class Visit>
  THALWEG_INLINE void flags(const Visit& visit) {
    visit(shrinks, false);
    visit(couples, false);
    visit(cautious, false);
    if constexpr (requires(decltype(update) rule) { rule.flags(visit); }) {
      update.flags(visit);
    }
  }

  template <class V>
  THALWEG_INLINE void operator()(V& weight, V g, V& first, V& second, V& third) const {
    if (shrinks) [[unlikely]] {
      g *= shrink;
    }
    g *= grad_factor;
    if (couples) [[unlikely]] {
      g += coupled_decay * weight;
    }
    const V old = weight;
    weight *= decoupled_keep;
    if (rules::MayBeCautious<R> && cautious) [[unlikely]] {
      weight = V{};  // The rule then leaves its change alone, however small that is.
    }
    if constexpr (state_count<R> == 1) {
      update(weight, g, first);
    } else if constexpr (state_count<R> == 2) {
      update(weight, g, first, second);
    } else {
      update(weight, g, first, second, third);
    }
    if (rules::MayBeCautious<R> && cautious) [[unlikely]] {
      weight += (old < 0 ? -weight : weight) <= 0 ? old * decoupled_keep : old;
    }
  }
};

template <class R, class T>
THALWEG_INLINE Stage<R, T> stage_of(const Constants& constants) {
  Stage<R, T> stage;
  ::memcpy(&stage, &constants.stage, sizeof stage);
  return stage;
}

/// Adds a sample to an average. A share of 1 copies it, and a weight that has not moved stays exact.
template <class V, class T>
THALWEG_INLINE V averaged(V average, V weight, T share) {
  const V moved = average + share * (weight - average);
  return share == 1 ? weight : weight == average ? weight : moved;
}

/// Calls visit(accumulator, share) for each of a job's averages that takes a sample on this step.
template <class Visit>
THALWEG_INLINE void for_each_sample(const Job& job, const Tables& tables, const Visit& visit) {
  for (std::int32_t a = 0; a < job.accumulators; ++a) {
    const Accumulator& accumulator = tables.accumulators[job.first_accumulator + a];
    if (const double share = tables.decision->sample_weight[accumulator.average]; share != 0) {
      visit(accumulator.operand, share);
    }
  }
}

template <class R, class T>
THALWEG_INLINE void write_stage(const R& rule, rules::Counters& counters, double grad_factor,
                                Constants& out) {
  const bool decoupled = rules::is_decoupled(rule);
  double rate = rule.lr;
  if constexpr (requires { rule.rate_of_decay(counters); }) {
    rate = rule.rate_of_decay(counters);
  }
  const bool shrinks = grad_factor < Stage<R, T>::shrink;
  const double factor = shrinks ? grad_factor / Stage<R, T>::shrink : grad_factor;
  const T coupled_decay = T(decoupled ? 0 : rule.weight_decay);
  const Stage<R, T> stage{T(rule.maximize ? -factor : factor),
                          coupled_decay,
                          T(decoupled ? 1 - rate * rule.weight_decay : 1),
                          shrinks,
                          coupled_decay != 0,
                          rules::is_cautious(rule),
                          rule.template at<T>(counters)};
  static_assert(sizeof stage <= sizeof out.stage);
  ::memcpy(&out.stage, &stage, sizeof stage);
}

/// A job's counters as its rule gets them on the coming step.
THALWEG_INLINE rules::Counters next_counters(const Job& job) {
  return {job.step != nullptr ? *job.step + 1 : 1, job.product != nullptr ? *job.product : 1, job.given};
}

/// Works out a job's coefficients, which may advance `counters.product`.
template <class R>
THALWEG_INLINE void write_stage(R rule, const Job& job, rules::Counters& counters, double grad_factor,
                                Constants& out) {
  if constexpr (std::is_same_v<R, Sgd>) {
    if (job.update_scale != 0) {
      rule.lr *= job.update_scale;
      rule.weight_decay /= job.update_scale;
      grad_factor = 1;
    }
  }
  if (job.weight.dtype == DType::float64) {
    write_stage<R, double>(rule, counters, grad_factor, out);
  } else {
    write_stage<R, float>(rule, counters, grad_factor, out);
  }
}

/// Draws a job's noise for a step. Its state i takes the stream `first_stream` + i.
THALWEG_INLINE void draw_noise(const Job& job, double count, int first_stream, Constants& out) {
  const auto step = static_cast<std::uint64_t>(formats::larger(count, 0.0));
  static_assert(max_states <= formats::fine_stream);
  out.fine_noise =
      formats::Noise::draw(step, job.id + job.seed, formats::fine_stream).from(job.first_element);
  for (int s = 0; s < static_cast<int>(max_states); ++s) {
    out.code_noise[s] =
        formats::Noise::draw(step, job.id + job.seed, first_stream + s).from(job.first_element);
  }
}

/// The count that fixes a `Rounding`'s noise.
THALWEG_INLINE double count_of(const double* step, std::uint32_t write) {
  return (step != nullptr ? *step : 0) + write * 0x1p32;
}

/// Stores a job's counters, and draws the step's noise.
THALWEG_INLINE void advance(const Job& job, rules::Counters counters, Constants& out) {
  if (job.stochastic) {
    draw_noise(job, counters.step, 0, out);
  }
  if (job.step != nullptr) {
    *job.step = counters.step;
  }
  if (job.product != nullptr) {
    *job.product = counters.product;
  }
}

/// Calls `visit.template operator()<R>()` for the rule at this index of `Rule`.
template <std::size_t I = 0, class Visit>
THALWEG_INLINE void with_rule(std::int32_t index, const Visit& visit) {
  if constexpr (I < std::variant_size_v<Rule>) {
    if (index == static_cast<std::int32_t>(I)) {
      visit.template operator()<std::variant_alternative_t<I, Rule>>();
    } else {
      with_rule<I + 1>(index, visit);
    }
  }
}

}  // namespace thalweg::core
