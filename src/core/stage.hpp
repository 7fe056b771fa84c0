#pragma once

// The arithmetic of a step, from the loaded values to the ones to store. Every back end runs these lines.

#include <cstring>
#include <tuple>
#include <utility>
#include <variant>

#include "core/job.hpp"
#include "formats/half.hpp"

namespace thalweg::core {

template <class R>
inline constexpr std::size_t state_count = std::tuple_size_v<decltype(std::declval<R>().state())>;

/// unscale, clip → decay → rule, on one element.
template <class R, class T>
struct Stage {
  T grad_shrink, grad_factor;  ///< Two factors, since one that clips 10³⁸ would be subnormal in float32.
  T coupled_decay, decoupled_keep;
  typename R::template Update<T> update;

  THALWEG_INLINE void operator()(T& weight, T g, T& first, T& second, T& third) const {
    g = g * grad_shrink * grad_factor;
    g = coupled_decay == 0 ? g : g + coupled_decay * weight;  // An infinite weight times 0 is NaN.
    weight *= decoupled_keep;
    if constexpr (state_count<R> == 1) {
      update(weight, g, first);
    } else if constexpr (state_count<R> == 2) {
      update(weight, g, first, second);
    } else {
      update(weight, g, first, second, third);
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
template <class T>
THALWEG_INLINE T averaged(T average, T weight, T share) {
  const T moved = average + share * (weight - average);
  return ((share == 1) | (weight == average)) ? weight : moved;
}

/// Calls visit(accumulator, share) for each of a job's averages that takes a sample on this step.
template <class Visit>
THALWEG_INLINE void for_each_sample(const Job& job, const Tables& tables, const Visit& visit) {
  for (std::int32_t a = 0; a < job.accumulators; ++a) {
    const Accumulator& accumulator = tables.accumulators[job.first_accumulator + a];
    if (const double share = tables.verdict->sample_weight[accumulator.average]; share != 0) {
      visit(accumulator.operand, share);
    }
  }
}

template <class R, class T>
THALWEG_INLINE void write_stage(const R& rule, rules::Counters& counters, double grad_factor,
                                Constants& out) {
  bool decoupled = false;
  if constexpr (requires { rule.decoupled_weight_decay; }) {
    decoupled = rule.decoupled_weight_decay;
  }
  const double shrink = grad_factor < 0x1p-64 ? 0x1p-64 : 1;
  const Stage<R, T> stage{T(rule.maximize ? -shrink : shrink), T(grad_factor / shrink),
                          T(decoupled ? 0 : rule.weight_decay),
                          T(decoupled ? 1 - rule.lr * rule.weight_decay : 1), rule.template at<T>(counters)};
  static_assert(sizeof stage <= sizeof out.stage);
  ::memcpy(&out.stage, &stage, sizeof stage);
}

/// Advances a job's counters and works out its constants.
template <class R>
THALWEG_INLINE void prologue(const R& rule, const Job& job, double grad_factor, Constants& out) {
  rules::Counters counters{*job.step + 1, job.product != nullptr ? *job.product : 1};
  if (job.weight.dtype == DType::float64) {
    write_stage<R, double>(rule, counters, grad_factor, out);
  } else {
    write_stage<R, float>(rule, counters, grad_factor, out);
  }
  if (job.rounds_randomly) {
    const auto step = static_cast<std::uint64_t>(formats::larger(counters.step, 0.0));
    for (int s = 0; s < static_cast<int>(max_states); ++s) {
      out.state_noise[s] = formats::Noise::draw(step, job.id, s).from(job.first_element);
    }
    out.remainder_noise = formats::Noise::draw(step, job.id, max_states).from(job.first_element);
  }
  *job.step = counters.step;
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

/// Calls `visit.template operator()<Half, Remainder>()` for the formats of a job that has a remainder.
template <class Visit>
THALWEG_INLINE void with_split(const Job& job, const Visit& visit) {
  const bool narrow = job.remainder.dtype == DType::int8;
  if (job.weight.dtype == DType::bfloat16) {
    narrow ? visit.template operator()<formats::Bf16, std::int8_t>()
           : visit.template operator()<formats::Bf16, std::int16_t>();
  } else {
    narrow ? visit.template operator()<formats::Fp16, std::int8_t>()
           : visit.template operator()<formats::Fp16, std::int16_t>();
  }
}

}  // namespace thalweg::core
