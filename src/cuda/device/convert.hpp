#pragma once

// Decodes or encodes one tensor of 8-bit state, for rules that are written in tensor code.

#include "cuda/device/share.hpp"
#include "kernels/stage.hpp"

namespace thalweg::cuda {

template <DType Plain, Format Coded>
inline constexpr Variant converting{core::Job::no_rule, Plain, Plain, Format::none, {Coded}, false, 4};

template <DType Plain, Format Coded, bool Encodes, Variant V = converting<Plain, Coded>>
THALWEG_INLINE void convert(const ConvertArguments& arguments) {
  const core::Job& job = arguments.job;
  core::Constants constants;
  if constexpr (Encodes) {
    if (arguments.skip != nullptr && *arguments.skip != 0) {
      return;
    }
    core::draw_noise(job, *arguments.step, arguments.state, constants);
  }
  for_each_position<V>(arguments.layout, nullptr, blockIdx.x, [&](const Position<V>& at) {
    Elements<V, Variant::weight_part, Plain> plain(at, job.weight);
    StateCodec<V, 0> state(at, job);
    plain.arrange(at);
    state.arrange(at);
    if constexpr (Encodes) {
      const auto noise = at.draw(constants.fine_noise);
      THALWEG_UNROLL
      for (int j = 0; j < V.width / 2; ++j) {
        const auto values = plain.values(j);
        const decltype(values) magnitudes{rules::magnitude(values[0]), rules::magnitude(values[1])};
        state.set(j, Coded == Format::positive8 ? magnitudes : values, noise[j]);
      }
      state.store(at, job, constants);
    } else {
      THALWEG_UNROLL
      for (int j = 0; j < V.width / 2; ++j) {
        plain.set_values(j, state.get(j));
      }
      plain.store(at, job.weight);
    }
  });
}

}  // namespace thalweg::cuda
