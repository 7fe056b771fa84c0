#pragma once

#include <array>
#include <cstdint>

#include "thalweg/scalar.hpp"

namespace thalweg {

/// How the numbers of one tensor of state are stored. docs/storage.md gives the bits.
enum class Format : std::uint8_t {
  none,
  float64,
  float32,
  bfloat16,
  signed8,
  positive8,
  scales,       ///< One for each block of a `blocked` format.
  remainder16,  ///< The low bits of a 16-bit weight's float32 master weight.
  remainder8,
  gradient8,  ///< As `signed8`, but it keeps an infinity or a NaN.
};

struct FormatTraits {
  const char* name;
  DType dtype;
  const char* suffix;  ///< Added to a state's key, so that PyTorch cannot take codes for plain numbers.
  bool stochastic;     ///< It is rounded stochastically, with noise that depends on an element's position.
  bool blocked;        ///< Its codes need scales.
};

/// In the order of `Format`.
inline constexpr std::array<FormatTraits, 10> format_table{{
    {"none", DType::float32, "", false, false},
    {"float64", DType::float64, "", false, false},
    {"float32", DType::float32, "", false, false},
    {"bfloat16", DType::bfloat16, "_codes", true, false},
    {"signed8", DType::int8, "_codes", true, true},
    {"positive8", DType::uint8, "_codes", true, true},
    {"scales", DType::float32, "_scales", false, false},
    {"remainder16", DType::int16, "", false, false},
    {"remainder8", DType::int8, "", true, false},
    {"gradient8", DType::int8, "", true, true},
}};

[[nodiscard]] constexpr const FormatTraits& traits_of(Format format) {
  return format_table[static_cast<std::size_t>(format)];
}

/// 8-bit state is cut into blocks of at most this many elements, each with one scale. A block never crosses
/// from one row (a slice along dimension 0) into the next; a vector is one row.
inline constexpr int block_size = 128;

struct Blocks {
  std::int64_t rows = 0;
  std::int64_t row_length = 0;
  std::int64_t per_row = 0;
};

}  // namespace thalweg
