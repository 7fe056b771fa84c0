#pragma once

// bfloat16 and float16, alone and with a remainder.
//
// Both go through an "extended" word: its high half is the 16-bit number, and its low half continues
// that number's mantissa. For bfloat16 that is a float32. A weight and its remainder are the two halves,
// with the high one rounded to nearest and the low one signed to make up for it.

#include <cmath>

#include "formats/bits.hpp"

namespace thalweg::formats {

struct Bf16 {
  static constexpr std::uint32_t infinity = float_infinity;
  static constexpr std::uint32_t nan = 0x7fc00000U;
  static constexpr int mantissa_bits = 7;
  static constexpr double smallest_normal = 0x1p-126;

  THALWEG_INLINE static std::uint32_t extend(float x) {
    // Rounding would carry some NaNs into the sign.
    return x == x ? bits_of(x) : nan;  // NOLINT(misc-redundant-expression): false for NaN alone
  }
  THALWEG_INLINE static float value(std::uint32_t extended) { return float_of(extended); }
};

struct Fp16 {
  static constexpr std::uint32_t infinity = 0x7c000000U;
  static constexpr std::uint32_t nan = 0x7e000000U;
  static constexpr int mantissa_bits = 10;
  static constexpr double smallest_normal = 0x1p-14;

  /// Exact from 2⁻¹⁴ up to overflow; smaller values are kept to the nearest 2⁻³⁷.
  THALWEG_INLINE static std::uint32_t extend(float x) {
    const std::uint32_t place = place_of(smaller(::fabsf(x), 65536.0F), float{smallest_normal});
    const std::uint32_t extended = (bits_of(x) & sign_bit) | (place << 3);
    return x == x ? extended : nan;  // NOLINT(misc-redundant-expression): false for NaN alone
  }
  THALWEG_INLINE static float value(std::uint32_t extended) {
    const std::uint32_t magnitude = extended & ~sign_bit;
    const std::uint32_t bits = bits_of(value_at(magnitude >> 3, float{smallest_normal}));
    const bool finite = static_cast<std::int32_t>(magnitude) < static_cast<std::int32_t>(infinity);
    return float_of((extended & sign_bit) | bits | (finite ? 0U : float_infinity));
  }
};

template <class Half>
THALWEG_INLINE float widen(std::uint16_t bits) {
  return Half::value(static_cast<std::uint32_t>(bits) << 16);
}

/// One rounding to nearest, ties to even. Going through float32 would round twice.
template <class Half>
THALWEG_INLINE std::uint16_t nearest(double x) {
  const double magnitude = smaller(0x1p128, ::fabs(x));
  const auto octave = same_bits<double>(same_bits<std::uint64_t>(magnitude) & 0x7ff0000000000000ULL);
  // Adding a number this much larger leaves only the bits that fit.
  const double large =
      larger(octave, Half::smallest_normal) * static_cast<double>(1ULL << (52 - Half::mantissa_bits));
  const double rounded = ::copysign((magnitude + large) - large, x);
  return static_cast<std::uint16_t>(Half::extend(static_cast<float>(rounded)) >> 16);
}

/// Unbiased rounding to bfloat16, for state that 8 bits cannot carry.
THALWEG_INLINE std::uint16_t round_randomly(float x, std::uint32_t random) {
  return static_cast<std::uint16_t>((Bf16::extend(x) + (random >> 16)) >> 16);
}

/// The value of a weight and its remainder (int16 or int8). The user may have overwritten the weight, so
/// the remainder never moves it past its neighbours' midpoints, through zero, or off infinity or NaN.
template <class Half, class Remainder>
THALWEG_INLINE float join(std::uint16_t weight, Remainder remainder) {
  // In 16-bit terms, so that a vector holds twice as many.
  const auto magnitude = static_cast<std::int16_t>(weight & 0x7fff);
  const auto low = static_cast<std::int16_t>(remainder * (sizeof(Remainder) == 1 ? 256 : 1));
  const std::int16_t if_finite = magnitude < static_cast<std::int16_t>(Half::infinity >> 16) ? low : 0;
  const std::int16_t usable = larger<std::int16_t>(if_finite, magnitude == 0 ? 0 : INT16_MIN);
  return Half::value((static_cast<std::uint32_t>(weight) << 16) + static_cast<std::uint32_t>(usable));
}

/// The inverse of `join`: exact with an int16 remainder, unbiased with an int8 one. Ties round away from
/// zero, since a signed remainder holds −½ of a step and not +½.
template <class Half, class Remainder>
THALWEG_INLINE void split(float x, std::uint32_t random, std::uint16_t& weight, Remainder& remainder) {
  std::uint32_t extended = Half::extend(x);
  if constexpr (sizeof(Remainder) == 1) {
    extended += random >> 24;
    remainder = static_cast<Remainder>(extended >> 8);
  } else {
    remainder = static_cast<Remainder>(extended);
  }
  weight = static_cast<std::uint16_t>((extended + 0x8000U) >> 16);
}

}  // namespace thalweg::formats
