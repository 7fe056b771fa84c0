#pragma once

// Decodes or encodes one tensor of 8-bit state, for rules that are written in tensor code.

#include "cuda/device/share.hpp"
#include "kernels/stage.hpp"

namespace thalweg::cuda {

template <DType Plain, Format Coded>
inline constexpr Variant converting{core::Job::no_rule, Plain, Plain, Format::none, {Coded}, false, 4};

template <DType Plain, Format Coded, bool Encodes>
THALWEG_INLINE void convert(const ConvertArguments& arguments) {
  constexpr Variant variant = converting<Plain, Coded>;
  constexpr int lanes = Position<variant>::R::lanes;
  const core::Job& job = arguments.job;
  core::Constants constants;
  if constexpr (Encodes) {
    if (arguments.skip != nullptr && *arguments.skip != 0) {
      return;
    }
    core::draw_noise(job, *arguments.step, arguments.state, constants);
  }
  const unsigned first = blockIdx.x * chunk_blocks;
  const unsigned end = formats::smaller(first + chunk_blocks, arguments.layout.blocks);
  THALWEG_DO_NOT_UNROLL
  for (unsigned block = first; block < end; block += threads_per_block / lanes) {
    const auto at = Position<variant>::of(arguments.layout, nullptr, block + threadIdx.x / lanes);
    Elements<variant, Variant::weight_part, Plain> plain(at, job.weight);
    State<variant, 0> state(at, job);
    plain.arrange(at);
    state.arrange(at);
    if constexpr (Encodes) {
      const auto noise = at.draw(constants.fine_noise);
      THALWEG_UNROLL
      for (int j = 0; j < variant.width / 2; ++j) {
        const auto values = plain.values(j);
        const decltype(values) magnitudes{rules::magnitude(values[0]), rules::magnitude(values[1])};
        state.set(j, Coded == Format::positive8 ? magnitudes : values, noise[j]);
      }
      state.store(at, job, constants);
    } else {
      THALWEG_UNROLL
      for (int j = 0; j < variant.width / 2; ++j) {
        plain.set_values(j, state.get(j));
      }
      plain.store(at, job.weight);
    }
  }
}

}  // namespace thalweg::cuda
