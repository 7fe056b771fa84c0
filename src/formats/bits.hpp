#pragma once

// Bit-level pieces that the storage formats share. Like the formats, they have no branches that a
// vectoriser cannot turn into selects.

#include <cstdint>
#include <cstring>

#include "thalweg/inline.hpp"

namespace thalweg::formats {

inline constexpr std::uint32_t sign_bit = 0x80000000U;
inline constexpr std::uint32_t float_infinity = 0x7f800000U;

template <class To, class From>
THALWEG_INLINE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  ::memcpy(&to, &from, sizeof to);
  return to;
}

THALWEG_INLINE std::uint32_t bits_of(float x) { return same_bits<std::uint32_t>(x); }
THALWEG_INLINE float float_of(std::uint32_t bits) { return same_bits<float>(bits); }

template <class T>
THALWEG_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
THALWEG_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

/// Where x ≥ 0 lies on a float-like grid that is linear from 0 up to `floor`, a power of two, and has
/// 2²³ places in each octave above it. Dropping low bits of the place gives a coarser grid of that kind.
THALWEG_INLINE std::uint32_t place_of(float x, float floor) {
  return bits_of(x + larger(x, floor)) - bits_of(floor);
}

THALWEG_INLINE float value_at(std::uint32_t place, float floor) {
  const float shifted = float_of(place + bits_of(floor));
  return smaller(shifted - floor, 0.5F * shifted);
}

}  // namespace thalweg::formats
