#pragma once

// The 8-bit blocks of version 1, which stored files still hold. They are only ever decoded.

#include "formats/bits.hpp"

namespace thalweg::formats::version_1 {

/// Each block tells its own version, so state can never be migrated twice.
THALWEG_INLINE bool has(float scale) { return (bits_of(scale) & sign_bit) == 0; }

/// 256 steps up from a floor. The scale is that floor, with the count of extra mantissa bits in its last two.
THALWEG_INLINE float decode(std::uint8_t code, float scale) {
  const std::uint32_t finer = bits_of(scale) & 3;
  return float_of((static_cast<std::uint32_t>(code) << (20 - finer)) + bits_of(scale) - finer);
}

/// A sign bit, 15 octaves up from the scale, and 8 even steps from it down to zero.
THALWEG_INLINE float decode(std::int8_t code, float scale) {
  const float shifted = float_of(((static_cast<std::uint32_t>(code) & 0x7f) << 20) + bits_of(scale));
  const float magnitude = smaller(shifted - scale, 0.5F * shifted);
  return code < 0 ? -magnitude : magnitude;
}

}  // namespace thalweg::formats::version_1
