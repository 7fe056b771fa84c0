#pragma once

// Decodes, encodes or adds to one tensor of 8-bit blocks. The job's weight is the plain tensor.

#include "cpu/runner.hpp"

namespace thalweg::cpu::THALWEG_ISA {

template <class Weights, class Codec, core::Conversion Way>
void convert_run(const Run& run, const core::Constants& constants) {
  constexpr bool decodes = Way == core::Conversion::decode;
  Weights plain(run, constants);
  Held held;
  BlockedState<float, Codec, !decodes> blocks(run, constants, 0, held);
  NoiseLanes noises(decodes ? formats::Noise::none() : constants.fine_noise, run.first);
  const auto step = [&](std::int64_t at, int vector) THALWEG_INLINE_LAMBDA {
    if constexpr (decodes) {
      plain.store(at, from_floats<typename Weights::Value>(blocks.load(at)), noises.next());
    } else {
      Values<float> values = to_floats(plain.load(at));
      if constexpr (Way == core::Conversion::add) {
        const Values<float> old = blocks.load(at);
        values = {values[0] + old[0], values[1] + old[1]};
      }
      values = {Codec::template prepared<Lanes>(values[0]), Codec::template prepared<Lanes>(values[1])};
      blocks.store(at, vector, values, noises.next());
    }
  };
  for_each_in_blocks(run, step, noises, blocks);
}

template <class Weights>
void encode_bf16(const Run& run, const core::Constants& constants) {
  const Weights plain(run, constants);
  NoiseLanes noises(constants.fine_noise, run.first);
  for (std::int64_t at = 0; at < run.count; at += width) {
    store(static_cast<std::uint16_t*>(run.state[0]) + at,
          formats::round_stochastically<Lanes>(to_floats(plain.load(at)), noises.next()));
  }
}

template <DType Dense>
Pass conversion_for(Format format, core::Conversion way) {
  constexpr auto decode = core::Conversion::decode;
  constexpr auto encode = core::Conversion::encode;
  using Weights = WeightsOf<Dense, false, true>;
  if (format == Format::bfloat16) {
    return &encode_bf16<Weights>;
  }
  if (format == Format::positive8) {
    return way == decode ? &convert_run<Weights, formats::PositiveBlocks, decode>
                         : &convert_run<Weights, formats::PositiveBlocks, encode>;
  }
  return way == decode               ? &convert_run<Weights, formats::SignedBlocks, decode>
         : format == Format::signed8 ? &convert_run<Weights, formats::SignedBlocks, encode>
         : way == encode             ? &convert_run<Weights, formats::GradientBlocks, encode>
                                     : &convert_run<Weights, formats::GradientBlocks, core::Conversion::add>;
}

inline void convert(const core::Job& job, core::Conversion way, const core::Constants& constants,
                    Range blocks) {
  const DType dense = job.weight.dtype;
  const auto find = dense == DType::float32    ? &conversion_for<DType::float32>
                    : dense == DType::float64  ? &conversion_for<DType::float64>
                    : dense == DType::bfloat16 ? &conversion_for<DType::bfloat16>
                                               : &conversion_for<DType::float16>;
  Runner(job, nullptr, way == core::Conversion::decode).run(find(job.formats[0], way), constants, blocks);
}

}  // namespace thalweg::cpu::THALWEG_ISA
