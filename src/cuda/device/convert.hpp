#pragma once

// Decodes, encodes or adds to one tensor of 8-bit blocks. The job's weight is the plain tensor.

#include "cuda/device/share.hpp"
#include "kernels/stage.hpp"

namespace thalweg::cuda {

template <DType Plain, Format Coded, std::uint8_t Packet>
inline constexpr Variant converting{core::Job::no_rule,
                                    Plain,
                                    Plain,
                                    Format::none,
                                    {Coded},
                                    false,
                                    Packet == 1 || Plain == DType::float64 ? 4 : 16,
                                    Packet};

template <DType Plain, Format Coded, core::Conversion Way, int Packet,
          Variant V = converting<Plain, Coded, Packet>>
THALWEG_INLINE void convert(const ConvertArguments& arguments) {
  const core::Job& job = arguments.job;
  core::Constants constants;
  if constexpr (Way != core::Conversion::decode) {
    if (arguments.skip != nullptr && *arguments.skip != 0) {
      return;
    }
    core::draw_noise(job, core::count_of(arguments.step, arguments.write), arguments.state, constants);
  }
  for_each_position<V>(arguments.layout, nullptr, blockIdx.x, [&](const Position<V>& at) {
    Weights<V> plain(at, job);
    StateCodec<V, 0> blocks(at, job);
    plain.arrange(at);
    blocks.arrange(at);
    if constexpr (Way == core::Conversion::decode) {
      THALWEG_UNROLL
      for (int j = 0; j < V.width / 2; ++j) {
        plain.set(j, blocks.get(j), formats::Noise::none().offset);
      }
      plain.store(at, job);
    } else {
      const auto noise = at.draw(constants.fine_noise);
      THALWEG_UNROLL
      for (int j = 0; j < V.width / 2; ++j) {
        const auto value = [&](int i) {
          const auto own = static_cast<float>(plain.get(j)[i]);
          return formats::BlocksOf<Coded>::template prepared<TwoLanes>(
              Way == core::Conversion::add ? own + static_cast<float>(blocks.get(j)[i]) : own);
        };
        blocks.set(j, {value(0), value(1)}, noise[j]);
      }
      blocks.store(at, job, constants);
    }
  });
}

}  // namespace thalweg::cuda
