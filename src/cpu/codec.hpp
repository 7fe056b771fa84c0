#pragma once

// Moves tiles between their storage format and plain numbers of type T. Each `load` returns the tensor's
// own memory when that already is such a run, and `buffer` otherwise. Part of kernels.cpp.

#include <type_traits>

#include "core/stage.hpp"
#include "cpu/avx2.hpp"
#include "cpu/tile.hpp"
#include "formats/blocks.hpp"
#include "formats/half.hpp"

namespace thalweg::cpu::THALWEG_ISA {

using by_hand::For;
using core::Operand;
using formats::Noise;

template <class Format, class Stored, class T, class Convert>
THALWEG_INLINE T* load_as(const Operand& operand, const Tile& tile, T* __restrict buffer,
                          const Convert& convert) {
  Buffer<Stored> staging;
  const Stored* stored = gather(operand, tile, staging.data());
  const int count = tile.count;
  for (int i = by_hand::decode(For<Format>{}, count, stored, buffer); i < count; ++i) {
    buffer[i] = static_cast<T>(convert(stored[i]));
  }
  return buffer;
}

template <class Stored, class Convert>
THALWEG_INLINE void store_as(const Operand& operand, const Tile& tile, const Convert& element) {
  Buffer<Stored> staging;
  Stored* stored = place(operand, tile, staging.data());
  const int count = tile.count;
  THALWEG_INDEPENDENT_ITERATIONS
  for (int i = 0; i < count; ++i) {
    stored[i] = element(i);
  }
  scatter(operand, tile, stored);
}

/// Loads any floating dtype.
template <class T>
T* load(const Operand& operand, const Tile& tile, T* buffer) {
  using Other = std::conditional_t<std::is_same_v<T, float>, double, float>;
  switch (operand.dtype) {
    case dtype_of<T>():
      return gather(operand, tile, buffer);
    case dtype_of<Other>():
      return load_as<Other, Other>(operand, tile, buffer, [](Other x) { return x; });
    case DType::bfloat16:
      return load_as<formats::Bf16, std::uint16_t>(
          operand, tile, buffer, [](std::uint16_t x) { return formats::widen<formats::Bf16>(x); });
    default:
      return load_as<formats::Fp16, std::uint16_t>(
          operand, tile, buffer, [](std::uint16_t x) { return formats::widen<formats::Fp16>(x); });
  }
}

/// Stores to any floating dtype, rounding to nearest.
template <class T>
void store(const Operand& operand, const Tile& tile, const T* values) {
  switch (operand.dtype) {
    case DType::float64:
      return store_as<double>(operand, tile, [=](int i) { return static_cast<double>(values[i]); });
    case DType::float32:
      return store_as<float>(operand, tile, [=](int i) { return static_cast<float>(values[i]); });
    case DType::bfloat16:
      return store_as<std::uint16_t>(operand, tile,
                                     [=](int i) { return formats::nearest<formats::Bf16>(values[i]); });
    default:
      return store_as<std::uint16_t>(operand, tile,
                                     [=](int i) { return formats::nearest<formats::Fp16>(values[i]); });
  }
}

template <class Half, class Remainder>
struct SplitWeights {
  static void load(const core::Job& job, const Tile& tile, float* __restrict values) {
    Buffer<std::uint16_t> weight_staging;
    Buffer<Remainder> remainder_staging;
    const std::uint16_t* weights = gather(job.weight, tile, weight_staging.data());
    const Remainder* remainders = gather(job.remainder, tile, remainder_staging.data());
    const int count = tile.count;
    for (int i = by_hand::decode(For<Half>{}, count, weights, remainders, values); i < count; ++i) {
      values[i] = formats::join<Half>(weights[i], remainders[i]);
    }
  }

  static void store(const core::Job& job, const Tile& tile, const float* values, Noise noise) {
    Buffer<std::uint16_t> weight_staging;
    Buffer<Remainder> remainder_staging;
    std::uint16_t* weights = place(job.weight, tile, weight_staging.data());
    Remainder* remainders = place(job.remainder, tile, remainder_staging.data());
    const int count = tile.count;
    const int done = by_hand::encode(For<Half>{}, count, values, noise.from(tile.first), weights, remainders);
    std::uint32_t random = noise.at(tile.first + done);
    THALWEG_INDEPENDENT_ITERATIONS
    for (int i = done; i < count; ++i, random += noise.slope) {
      formats::split<Half>(values[i], random, weights[i], remainders[i]);
    }
    scatter(job.weight, tile, weights);
    scatter(job.remainder, tile, remainders);
  }
};

template <class T>
THALWEG_INLINE T* load_weights(const core::Job& job, const Tile& tile, T* buffer) {
  if constexpr (std::is_same_v<T, float>) {
    if (job.remainder.data != nullptr) {
      core::with_split(job, [&]<class Half, class Remainder>() {
        SplitWeights<Half, Remainder>::load(job, tile, buffer);
      });
      return buffer;
    }
  }
  return load(job.weight, tile, buffer);
}

template <class T>
THALWEG_INLINE void store_weights(const core::Job& job, const Tile& tile, T* values, Noise noise) {
  if constexpr (std::is_same_v<T, float>) {
    if (job.remainder.data != nullptr) {
      return core::with_split(job, [&]<class Half, class Remainder>() {
        SplitWeights<Half, Remainder>::store(job, tile, values, noise);
      });
    }
  }
  scatter(job.weight, tile, values);
}

template <class Grid, class T>
T* load_blocks(const Operand& operand, const float* scales, const BlockTile& tile, T* buffer) {
  Buffer<typename Grid::Code> staging;
  const auto* codes = gather(operand, tile, staging.data());
  for_each_block(tile, [=](std::int64_t block, int at, int length) THALWEG_INLINE_LAMBDA {
    const float scale = scales[block];
    const int done = by_hand::decode(For<Grid>{}, length, codes + at, scale, buffer + at);
    THALWEG_INDEPENDENT_ITERATIONS
    for (int i = done; i < length; ++i) {
      buffer[at + i] = Grid::decode(codes[at + i], scale);
    }
  });
  return buffer;
}

template <class Grid, class T>
void store_blocks(const Operand& operand, float* scales, const BlockTile& tile, const T* values,
                  Noise noise) {
  // All the scales come first, so that the wait for one overlaps the search for the next.
  for_each_block(tile, [=](std::int64_t block, int at, int length) THALWEG_INLINE_LAMBDA {
    formats::Extremes extremes;
    for (int i = 0; i < length; ++i) {
      extremes.add(static_cast<float>(values[at + i]));
    }
    scales[block] = Grid::scale(extremes);
  });
  Buffer<typename Grid::Code> staging;
  auto* const codes = place(operand, tile, staging.data());
  for_each_block(tile, [=, noise = noise.from(tile.first)](std::int64_t block, int at,
                                                           int length) THALWEG_INLINE_LAMBDA {
    const float scale = scales[block];
    const int done = by_hand::encode(For<Grid>{}, length, values + at, scale, noise.from(at), codes + at);
    std::uint32_t random = noise.at(at + done);
    THALWEG_INDEPENDENT_ITERATIONS
    for (int i = done; i < length; ++i, random += noise.slope) {
      codes[at + i] = Grid::encode(static_cast<float>(values[at + i]), scale, random);
    }
  });
  scatter(operand, tile, codes);
}

template <class T>
THALWEG_INLINE T* load_state(const core::Job& job, int slot, const BlockTile& tile, T* buffer) {
  const Operand& operand = job.state[slot];
  switch (operand.dtype) {
    case DType::int8:
      return load_blocks<formats::SignedBlocks>(operand, job.scales[slot], tile, buffer);
    case DType::uint8:
      return load_blocks<formats::PositiveBlocks>(operand, job.scales[slot], tile, buffer);
    default:
      return load(operand, tile, buffer);
  }
}

/// Stores state in one of the formats that round at random.
template <class T>
void store_narrow_state(const core::Job& job, int slot, const BlockTile& tile, const T* values, Noise noise) {
  const Operand& operand = job.state[slot];
  switch (operand.dtype) {
    case DType::int8:
      return store_blocks<formats::SignedBlocks>(operand, job.scales[slot], tile, values, noise);
    case DType::uint8:
      return store_blocks<formats::PositiveBlocks>(operand, job.scales[slot], tile, values, noise);
    default:
      return store_as<std::uint16_t>(operand, tile, [=](int i) {
        return formats::round_randomly(static_cast<float>(values[i]), noise.at(tile.first + i));
      });
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
