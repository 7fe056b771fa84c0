#pragma once

// 8-bit blocks. Their grids are cut from the bits of a float, so they need no logarithm. A block's scale only
// slides a window over such a fixed grid: a value that does not change is stored again as it was when the
// block's largest value moves. Rounding is random and unbiased.
//
// To encode a block: find its `Extremes`, get the scale from those, and then the codes.

#include <cmath>

#include "formats/bits.hpp"

namespace thalweg::formats {

inline constexpr int grid_shift = 20;  ///< The mantissa bits that a code drops, for 8 steps an octave.
inline constexpr std::int32_t octave = 1 << 23;

/// A block's largest and smallest magnitudes, as the bits of floats.
struct Extremes {
  /// Added to the largest, so that NaN and magnitudes from 2¹²⁶ up wrap round and lose. One ruined element
  /// then does not take its block's precision with it.
  static constexpr std::int32_t bias = 3 * octave;

  std::int32_t biased_largest = bias;
  std::int32_t smallest = INT32_MAX;

  THALWEG_INLINE void add(float x) {
    const std::uint32_t bits = bits_of(x) & ~sign_bit;
    biased_largest = larger(biased_largest, static_cast<std::int32_t>(bits + bias));
    smallest = smaller(smallest, static_cast<std::int32_t>(bits));
  }
  [[nodiscard]] THALWEG_INLINE std::int32_t largest() const { return biased_largest - bias; }
};

/// For means of squares: 256 steps up from a floor, over 32, 16, 8 or 4 octaves, the fewest that hold the
/// block. A slow mean gathers the noise of a thousand roundings, so the finer grids matter. There is no code
/// for zero, which would make the next step huge: smaller values are raised to the floor.
///
/// The scale is the floor, with the count of extra mantissa bits in its own last two.
struct PositiveBlocks {
  using Code = std::uint8_t;
  static constexpr bool needs_smallest = true;

  THALWEG_INLINE static float scale(Extremes block) {
    const std::int32_t reach = block.largest() - block.smallest;
    const int finer = static_cast<int>(reach <= 254 << (grid_shift - 1)) +
                      static_cast<int>(reach <= 254 << (grid_shift - 2)) +
                      static_cast<int>(reach <= 254 << (grid_shift - 3));
    const std::int32_t step = 1 << (grid_shift - finer);
    const std::int32_t top = (block.largest() + step - 1) & -step;
    return float_of(static_cast<std::uint32_t>(larger(top - 255 * step, 0) | finer));
  }
  THALWEG_INLINE static int shift(float scale) { return grid_shift - static_cast<int>(bits_of(scale) & 3); }
  THALWEG_INLINE static std::uint32_t floor(float scale) { return bits_of(scale) & ~3U; }

  THALWEG_INLINE static Code encode(float x, float scale, std::uint32_t random) {
    const auto place = static_cast<std::int32_t>(bits_of(x) - floor(scale) + (random >> (32 - shift(scale))));
    return static_cast<Code>(smaller(larger(place >> shift(scale), 0), 255));
  }
  THALWEG_INLINE static float decode(Code code, float scale) {
    return float_of((static_cast<std::uint32_t>(code) << shift(scale)) + floor(scale));
  }
};

/// For signed means: a sign bit, 15 octaves up from the scale, and 8 even steps from it down to zero.
struct SignedBlocks {
  using Code = std::int8_t;
  static constexpr bool needs_smallest = false;

  THALWEG_INLINE static float scale(Extremes block) {
    const std::int32_t top = (block.largest() + (1 << grid_shift) - 1) & -octave;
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
