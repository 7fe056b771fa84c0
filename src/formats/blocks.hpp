#pragma once

// 8-bit blocks. Each grid has 8 steps an octave, cut from the bits of a float, so it needs no logarithm.
// A block's scale only slides a window over that fixed grid: a value that does not change is stored again
// as it was when the block's largest value moves. Rounding is random and unbiased.
//
// To encode a block: take the largest `rank` of its values, get the scale from that, then the codes.

#include <cmath>

#include "formats/bits.hpp"

namespace thalweg::formats {

inline constexpr int grid_shift = 20;  ///< The mantissa bits that a code drops.
inline constexpr std::int32_t grid_step = 1 << grid_shift;
inline constexpr std::int32_t octave = 1 << 23;

/// The rank of zero, and so where the search for the largest starts.
inline constexpr std::int32_t lowest_rank = 3 * octave;

/// Orders values by magnitude. NaN and magnitudes from 2¹²⁶ up wrap round to below `lowest_rank`, so that
/// one ruined element does not take its block's precision with it.
THALWEG_INLINE std::int32_t rank(float x) {
  return static_cast<std::int32_t>((bits_of(x) & ~sign_bit) + lowest_rank);
}

/// For means of squares: 32 octaves up from the scale. There is no code for zero, because a value rounded
/// down to zero would make the next step huge. Smaller values are raised to the scale.
struct PositiveBlocks {
  using Code = std::uint8_t;

  THALWEG_INLINE static float scale(std::int32_t largest_rank) {
    const std::int32_t top = (largest_rank - lowest_rank + grid_step - 1) & -grid_step;
    return float_of(static_cast<std::uint32_t>(larger(top - 255 * grid_step, 0)));
  }
  THALWEG_INLINE static Code encode(float x, float scale, std::uint32_t random) {
    const auto place = static_cast<std::int32_t>(bits_of(x) - bits_of(scale) + (random >> (32 - grid_shift)));
    return static_cast<Code>(smaller(larger(place >> grid_shift, 0), 255));
  }
  THALWEG_INLINE static float decode(Code code, float scale) {
    return float_of((static_cast<std::uint32_t>(code) << grid_shift) + bits_of(scale));
  }
};

/// For signed means: a sign bit, 15 octaves up from the scale, and 8 even steps from it down to zero.
struct SignedBlocks {
  using Code = std::int8_t;

  THALWEG_INLINE static float scale(std::int32_t largest_rank) {
    const std::int32_t top = (largest_rank - lowest_rank + grid_step - 1) & -octave;
    return float_of(static_cast<std::uint32_t>(larger(top - 14 * octave, 0)));
  }
  THALWEG_INLINE static Code encode(float x, float scale, std::uint32_t random) {
    const std::uint32_t place = place_of(::fabsf(x), scale) + (random >> (32 - grid_shift));
    return static_cast<Code>(smaller(place >> grid_shift, 127U) | ((bits_of(x) >> 24) & 0x80U));
  }
  THALWEG_INLINE static float decode(Code code, float scale) {
    const auto wide = static_cast<std::uint32_t>(static_cast<std::int32_t>(code));
    return float_of((wide & sign_bit) | bits_of(value_at((wide & 0x7fU) << grid_shift, scale)));
  }
};

}  // namespace thalweg::formats
