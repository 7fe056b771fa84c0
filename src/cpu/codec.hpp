#pragma once

// Moves tiles between their storage format and plain numbers of type T. Each `load` returns the tensor's
// own memory when that already is such a run, and `buffer` otherwise. Part of kernels.cpp.

#include <type_traits>

#include "core/stage.hpp"
#include "cpu/tile.hpp"
#include "formats/blocks.hpp"
#include "formats/half.hpp"

namespace thalweg::cpu::THALWEG_ISA {

using core::Operand;

template <class Stored, class T, class Convert>
THALWEG_INLINE T* load_as(const Operand& operand, const Tile& tile, T* __restrict buffer, const Convert& convert) {
  Buffer<Stored> staging;
  const Stored* stored = gather(operand, tile, staging.data());
  const int count = tile.count;
  for (int i = 0; i < count; ++i) {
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
      return load_as<Other>(operand, tile, buffer, [](Other x) { return x; });
    case DType::bfloat16:
      return load_as<std::uint16_t>(operand, tile, buffer,
                                    [](std::uint16_t x) { return formats::widen<formats::Bf16>(x); });
    default:
      return load_as<std::uint16_t>(operand, tile, buffer,
                                    [](std::uint16_t x) { return formats::widen<formats::Fp16>(x); });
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
      return store_as<std::uint16_t>(operand, tile, [=](int i) { return formats::nearest<formats::Bf16>(values[i]); });
    default:
      return store_as<std::uint16_t>(operand, tile, [=](int i) { return formats::nearest<formats::Fp16>(values[i]); });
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
    for (int i = 0; i < count; ++i) {
      values[i] = formats::join<Half>(weights[i], remainders[i]);
    }
  }

  static void store(const core::Job& job, const Tile& tile, const float* values, const std::uint32_t* noise) {
    Buffer<std::uint16_t> weight_staging;
    Buffer<Remainder> remainder_staging;
    std::uint16_t* weights = place(job.weight, tile, weight_staging.data());
    Remainder* remainders = place(job.remainder, tile, remainder_staging.data());
    const int count = tile.count;
  THALWEG_INDEPENDENT_ITERATIONS
    for (int i = 0; i < count; ++i) {
      formats::split<Half>(values[i], sizeof(Remainder) == 1 ? noise[i] : 0, weights[i], remainders[i]);
    }
    scatter(job.weight, tile, weights);
    scatter(job.remainder, tile, remainders);
  }
};

template <class T>
THALWEG_INLINE T* load_weights(const core::Job& job, const Tile& tile, T* buffer) {
  if constexpr (std::is_same_v<T, float>) {
    if (job.remainder.data != nullptr) {
      core::with_split(job, [&]<class Half, class Remainder>() { SplitWeights<Half, Remainder>::load(job, tile, buffer); });
      return buffer;
    }
  }
  return load(job.weight, tile, buffer);
}

template <class T>
THALWEG_INLINE void store_weights(const core::Job& job, const Tile& tile, T* values,
                                  const std::uint32_t* noise) {
  if constexpr (std::is_same_v<T, float>) {
    if (job.remainder.data != nullptr) {
      return core::with_split(job, [&]<class Half, class Remainder>() { SplitWeights<Half, Remainder>::store(job, tile, values, noise); });
    }
  }
  scatter(job.weight, tile, values);
}

/// Calls visit(length), with a length that is known when compiling if the block is whole.
template <class Visit>
THALWEG_INLINE void with_length(int length, const Visit& visit) {
  length == block_size ? visit(std::integral_constant<int, block_size>{}) : visit(length);
}

template <class Grid, class T>
T* load_blocks(const Operand& operand, const float* scales, const BlockTile& tile, T* buffer) {
  Buffer<typename Grid::Code> staging;
  const auto* codes = gather(operand, tile, staging.data());
  T* values = buffer;
  for (int b = 0; b < tile.blocks; codes += tile.lengths[b], values += tile.lengths[b], ++b) {
    const float scale = scales[tile.first_block + b];
    with_length(tile.lengths[b], [=](auto known) {
      const int length = known;
  THALWEG_INDEPENDENT_ITERATIONS
      for (int i = 0; i < length; ++i) {
        values[i] = Grid::decode(codes[i], scale);
      }
    });
  }
  return buffer;
}

template <class Grid, class T>
void store_blocks(const Operand& operand, float* scales, const BlockTile& tile, const T* values,
                  const std::uint32_t* noise, std::uint32_t stream) {
  Buffer<typename Grid::Code> staging;
  auto* const start = place(operand, tile, staging.data());
  for (int b = 0, at = 0; b < tile.blocks; at += tile.lengths[b], ++b) {
    with_length(tile.lengths[b], [&, codes = start + at, x = values + at, random = noise + at](auto known) {
      const int length = known;
      std::int32_t largest = formats::lowest_rank;
      for (int i = 0; i < length; ++i) {
        largest = formats::larger(largest, formats::rank(static_cast<float>(x[i])));
      }
      const float scale = Grid::scale(largest);
      scales[tile.first_block + b] = scale;
  THALWEG_INDEPENDENT_ITERATIONS
      for (int i = 0; i < length; ++i) {
        codes[i] = Grid::encode(static_cast<float>(x[i]), scale, random[i], stream);
      }
    });
  }
  scatter(operand, tile, start);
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
void store_narrow_state(const core::Job& job, int slot, const BlockTile& tile, const T* values,
                        const std::uint32_t* noise) {
  const Operand& operand = job.state[slot];
  const std::uint32_t stream = formats::noise_stream(slot);
  switch (operand.dtype) {
    case DType::int8:
      return store_blocks<formats::SignedBlocks>(operand, job.scales[slot], tile, values, noise, stream);
    case DType::uint8:
      return store_blocks<formats::PositiveBlocks>(operand, job.scales[slot], tile, values, noise, stream);
    default:
      return store_as<std::uint16_t>(operand, tile, [=](int i) {
        return formats::round_randomly(static_cast<float>(values[i]), noise[i], stream);
      });
  }
}

inline void fill_noise(const core::Job& job, std::uint32_t key, const Tile& tile, std::uint32_t* noise) {
  const std::uint32_t first = job.first_element + static_cast<std::uint32_t>(tile.first);
  const int count = tile.count;
  for (int i = 0; i < count; ++i) {
    noise[i] = formats::noise_at(key, first + static_cast<std::uint32_t>(i));
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
