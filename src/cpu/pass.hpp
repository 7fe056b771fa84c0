#pragma once

// The step over one run: decode → rule → average → encode, all in registers. There is one loop for each form
// of each rule in each storage.

#include "cpu/codec.hpp"
#include "kernels/forms.hpp"
#include "kernels/stage.hpp"

namespace thalweg::cpu::THALWEG_ISA {

template <class T, bool Interleaved>
THALWEG_INLINE void add_samples(const Run& run, int count, std::int64_t at, const Values<T>& weights) {
  for (int s = 0; s < count; ++s) {
    auto* const average = static_cast<T*>(run.samples[s].average);
    if (run.samples[s].share == 1) {  // Reading new memory first would fault each page in twice.
      Plain<T, Interleaved>::store(average + at, weights);
      continue;
    }
    prefetch(average, at);
    Values<T> values = Plain<T, Interleaved>::load(average + at);
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = core::averaged(values[i], weights[i], static_cast<T>(run.samples[s].share));
    }
    Plain<T, Interleaved>::store(average + at, values);
  }
}

/// AVX2 has too few registers to keep a test for each option beside the conversions of 16-bit weights. So
/// there, rules that list their flags get a second loop, for the usual values.
template <class R, class Weights>
inline constexpr bool has_usual_loop = Weights::lags&& requires(typename R::template Update<float> update) {
  update.flags([](bool, bool) {});
};

template <class R, class Weights, Format First, Format Second, Format Third, bool Usual = false>
void pass(const Run& run, const core::Constants& constants) {
  using T = typename Weights::Value;
  core::Stage<R, T> stage = core::stage_of<R, T>(constants);
  if constexpr (Usual) {
    stage.flags([](bool& flag, bool value) THALWEG_INLINE_LAMBDA { flag = value; });
  } else if constexpr (has_usual_loop<R, Weights>) {
    bool usual = run.sample_count == 0 && !run.wide_grad;
    stage.flags([&](bool flag, bool value) THALWEG_INLINE_LAMBDA { usual &= flag == value; });
    if (usual) {
      return pass<R, Weights, First, Second, Third, true>(run, constants);
    }
  }
  const int samples = Usual ? 0 : run.sample_count;
  const bool wide_grad = !Usual && run.wide_grad;
  Weights weights(run, constants);
  std::array<Held, max_states> held;
  StateCodec<First, T, Weights::interleaved> first(run, constants, 0, held[0]);
  StateCodec<Second, T, Weights::interleaved> second(run, constants, 1, held[1]);
  StateCodec<Third, T, Weights::interleaved> third(run, constants, 2, held[2]);

  NoiseLanes noises(constants.fine_noise, run.first);
  Values<T> last{};
  Halves last_noise{};

  const auto step = [&](std::int64_t at, int vector) THALWEG_INLINE_LAMBDA {
    Values<T> w = weights.load(at);
    Values<T> a = first.load(at);
    Values<T> b = second.load(at);
    Values<T> c = third.load(at);
    const Values<T> g = weights.gradient(at, wide_grad);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < g.size(); ++i) {
      stage(w[i], g[i], a[i], b[i], c[i]);
    }
    const Halves noise = noises.next();
    if constexpr (!rules::Factored<R>) {
      first.store(at, vector, a, noise);
      second.store(at, vector, b, noise);
    }
    third.store(at, vector, c, noise);
    if constexpr (Weights::lags) {
      if (at > 0) [[likely]] {
        weights.store(at - width, last, last_noise);
      }
      last = w;
      last_noise = noise;
    } else {
      weights.store(at, w, noise);
    }
    if (samples > 0) [[unlikely]] {
      add_samples<T, Weights::interleaved>(run, samples, at, w);
    }
  };

  if constexpr (traits_of(First).blocked || traits_of(Second).blocked || traits_of(Third).blocked) {
    for_each_in_blocks(run, step, noises, first, second, third);
  } else {
    for (std::int64_t at = 0, count = run.count; at < count; at += width) {
      step(at, 0);
    }
  }
  if constexpr (Weights::lags) {
    weights.store(run.count - width, last, last_noise);
  }
}

template <class Weights>
void only_average(const Run& run, const core::Constants& constants) {
  const Weights weights(run, constants);
  for (std::int64_t at = 0; at < run.count; at += width) {
    add_samples<typename Weights::Value, Weights::interleaved>(run, run.sample_count, at, weights.load(at));
  }
}

template <std::size_t Form, DType Weight, bool Quantized>
constexpr Pass pass_of() {
  constexpr core::Form form = core::forms[Form];
  constexpr Storage storage{Weight, Quantized};
  constexpr std::array states{state_format(form.states[0], storage), state_format(form.states[1], storage),
                              state_format(form.states[2], storage)};
  constexpr bool narrow = std::ranges::any_of(states, [](Format f) { return traits_of(f).stochastic; });
  return &pass<std::variant_alternative_t<form.rule, Rule>, WeightsOf<Weight, Quantized, narrow>, states[0],
               states[1], states[2]>;
}

template <DType Weight>
Pass pass_for(const core::Job& job) {
  static constexpr auto table = []<std::size_t... I>(std::index_sequence<I...>) {
    return std::array{pass_of<I / 2, Weight, I % 2 == 1>()...};
  }
  (std::make_index_sequence<2 * core::form_count>());
  if (job.rule != core::Job::no_rule) {
    return table[2 * job.form + static_cast<int>(job.quantized)];
  }
  return job.remainder_format == Format::remainder8 ? &only_average<WeightsOf<Weight, true, false>>
                                                    : &only_average<WeightsOf<Weight, false, false>>;
}

}  // namespace thalweg::cpu::THALWEG_ISA
