#pragma once

// What the storage formats are written with. Each conversion is a template on a type of lanes, L, so that one
// text serves one element (`OneLane`), a GPU thread (cuda/device/lanes.hpp) and every vector width
// (cpu/lanes.hpp).
//
// L has `width` elements. They fill one `Halves` or `Shorts` of 16-bit lanes, and `parts` of `Words`, `Ints`
// or `Floats` of 32-bit lanes. Conversions stay in 16-bit lanes where they can, since an instruction then
// does twice the work. Results are cast back to their type, because C++ widens one lane's arithmetic to int.

#include <array>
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

/// `?:`, which a class cannot overload.
template <class Condition, class T>
THALWEG_INLINE T choose(Condition condition, T yes, T no) {
  return condition ? yes : no;
}

struct OneLane {
  static constexpr int width = 1;
  static constexpr int parts = 1;
  using Halves = std::uint16_t;
  using Shorts = std::int16_t;
  using Words = std::uint32_t;
  using Ints = std::int32_t;
  using Floats = float;
  static constexpr bool converts_fp16 = false;  ///< If so, it has `from_fp16`.
  static constexpr bool tests_all = false;      ///< If so, it has `all_in`.

  /// Each element's word from its two halves, and each half from the words.
  THALWEG_INLINE static std::array<Words, parts> words(Halves low, Halves high) {
    return {static_cast<Words>(high) << 16 | low};
  }
  THALWEG_INLINE static std::array<Halves, 2> lows_and_highs(std::array<Words, parts> words) {
    return {static_cast<Halves>(words[0]), highs(words)};
  }
  THALWEG_INLINE static Halves highs(std::array<Words, parts> words) {
    return static_cast<Halves>(words[0] >> 16);
  }

  THALWEG_INLINE static Halves halves(int value) { return static_cast<Halves>(value); }
  THALWEG_INLINE static Shorts shorts(int value) { return static_cast<Shorts>(value); }
  /// No set bit may be shifted out.
  THALWEG_INLINE static Halves shifted_left(Halves x, int bits) { return static_cast<Halves>(x << bits); }
  THALWEG_INLINE static Halves shifted_right(Halves x, int bits) { return static_cast<Halves>(x >> bits); }
  /// x + amount, or 0 where x is 0. Both are below 2¹⁵.
  THALWEG_INLINE static Halves raised_unless_zero(Halves x, int amount) {
    return halves(x == 0 ? 0 : x + amount);
  }
  THALWEG_INLINE static Halves saturated_sum(Halves a, Halves b) {
    return static_cast<Halves>(smaller(a + b, 0xffff));
  }
  /// a − b, or 0 if that is negative.
  THALWEG_INLINE static Halves excess(Halves a, Halves b) { return static_cast<Halves>(a > b ? a - b : 0); }
  THALWEG_INLINE static Floats lesser(Floats a, Floats b) { return smaller(a, b); }
  THALWEG_INLINE static Floats greater(Floats a, Floats b) { return larger(a, b); }
};

template <class L>
using AllWords = std::array<typename L::Words, L::parts>;
template <class L>
using AllFloats = std::array<typename L::Floats, L::parts>;

/// Applies `function` to each of the one or two parts of some arrays.
template <class Function, class First, std::size_t Parts, class... Rest>
THALWEG_INLINE auto each_part(const Function& function, const std::array<First, Parts>& first,
                              const Rest&... rest) {
  if constexpr (Parts == 1) {
    return std::array{function(first[0], rest[0]...)};
  } else {
    return std::array{function(first[0], rest[0]...), function(first[1], rest[1]...)};
  }
}

}  // namespace thalweg::formats
