#pragma once

// bfloat16 and float16, alone and with a remainder.
//
// Both go through an "extended" word: its high half is the 16-bit number, and its low half continues
// that number's mantissa. For bfloat16 that is a float32. A weight and its remainder are the two halves,
// with the high one rounded to nearest and the low one signed to make up for it.

#include <cmath>
#include <type_traits>

#include "formats/bits.hpp"

namespace thalweg::formats {

struct Bf16 {
  static constexpr std::uint32_t infinity = float_infinity;
  static constexpr std::uint32_t nan = 0x7fc00000U;
  static constexpr int mantissa_bits = 7;
  static constexpr double smallest_normal = 0x1p-126;

  template <class L>
  THALWEG_INLINE static typename L::Words extend(typename L::Floats x) {
    using Words = typename L::Words;
    // Rounding would carry some NaNs into the sign.
    return x == x ? same_bits<Words>(x) : Words{} + nan;  // NOLINT(misc-redundant-expression): tests for NaN
  }
  template <class L>
  THALWEG_INLINE static typename L::Floats value(typename L::Words extended) {
    return same_bits<typename L::Floats>(extended);
  }
};

/// Adding the smallest normal number, or doubling, puts subnormal and normal values on one integer scale.
struct Fp16 {
  static constexpr std::uint32_t infinity = 0x7c000000U;
  static constexpr std::uint32_t nan = 0x7e000000U;
  static constexpr int mantissa_bits = 10;
  static constexpr double smallest_normal = 0x1p-14;
  static constexpr std::uint32_t smallest_normal_bits = 0x38800000U;  ///< As a float32.

  /// Exact from 2⁻¹⁴ up to overflow; smaller values are kept to the nearest 2⁻³⁷.
  template <class L>
  THALWEG_INLINE static typename L::Words extend(typename L::Floats x) {
    using Words = typename L::Words;
    using Floats = typename L::Floats;
    const auto bits = same_bits<Words>(x);
    const Floats magnitude = L::lesser(same_bits<Floats>(bits & ~sign_bit), Floats{} + 65536.0F);
    const Floats shifted = magnitude + L::greater(magnitude, Floats{} + float{smallest_normal});
    const Words extended = (bits & sign_bit) | (same_bits<Words>(shifted) - smallest_normal_bits) << 3;
    return x == x ? extended : Words{} + nan;  // NOLINT(misc-redundant-expression): tests for NaN
  }
  template <class L>
  THALWEG_INLINE static typename L::Floats value(typename L::Words extended) {
    using Words = typename L::Words;
    using Floats = typename L::Floats;
    // With the highest exponents of a float32, infinity and NaN stay what they are.
    const auto large = same_bits<Floats>(extended >> 3 | 0x70000000U);
    const Floats magnitude = L::lesser(large * 0x1p-111F - float{smallest_normal}, large * 0x1p-112F);
    return same_bits<Floats>((extended & sign_bit) | same_bits<Words>(magnitude));
  }

  /// `value`, for the halves of normal numbers, in which only the exponent's bias and width differ.
  template <class L>
  THALWEG_INLINE static AllFloats<L> normal_values(typename L::Halves low, typename L::Halves high) {
    const auto value = [](typename L::Words extended) THALWEG_INLINE_LAMBDA {
      return typename L::Floats((typename L::Words(typename L::Ints(extended) >> 3) & 0x8fffffffU) +
                                0x38000000U);
    };
    return each_part(value, L::words(low, high));
  }
};

template <class Half, class L>
THALWEG_INLINE AllFloats<L> values_of(AllWords<L> extended) {
  return each_part([](auto part) THALWEG_INLINE_LAMBDA { return Half::template value<L>(part); }, extended);
}

template <class Half, class L>
THALWEG_INLINE AllWords<L> extended_of(AllFloats<L> values) {
  return each_part([](auto part) THALWEG_INLINE_LAMBDA { return Half::template extend<L>(part); }, values);
}

/// The high halves of some words, rounded stochastically.
template <class L>
THALWEG_INLINE typename L::Halves noisy_highs(AllWords<L> words, typename L::Halves noise) {
  const auto add = [](auto a, auto b) THALWEG_INLINE_LAMBDA { return a + b; };
  return L::highs(each_part(add, words, L::words(noise, L::halves(0))));
}

template <class L>
THALWEG_INLINE AllWords<L> words_of(AllFloats<L> values) {
  return each_part([](auto part) THALWEG_INLINE_LAMBDA { return same_bits<typename L::Words>(part); },
                   values);
}

template <class Half, class L>
THALWEG_INLINE AllFloats<L> widen(typename L::Halves bits) {
  if constexpr (std::is_same_v<Half, Fp16> && L::converts_fp16) {
    return L::from_fp16(bits);
  } else {
    return values_of<Half, L>(L::words(L::halves(0), bits));
  }
}

template <class Half>
THALWEG_INLINE float widen(std::uint16_t bits) {
  return widen<Half, OneLane>(bits)[0];
}

/// One rounding to nearest, ties to even, after noise of under half a step. Going through float32 would
/// round twice. With noise that is uniformly random, it is stochastic rounding.
template <class Half>
THALWEG_INLINE std::uint16_t nearest(double x, double noise = 0) {
  const double magnitude = smaller(0x1p128, ::fabs(x));
  const auto octave = same_bits<double>(same_bits<std::uint64_t>(magnitude) & 0x7ff0000000000000ULL);
  const double step = larger(octave, Half::smallest_normal) / (1 << Half::mantissa_bits);
  const double large = step * 0x1.8p52;  // Adding a number this much larger leaves only the bits that fit.
  const double rounded = ::copysign(((noise == 0 ? magnitude : magnitude + noise * step) + large) - large, x);
  return static_cast<std::uint16_t>(Half::template extend<OneLane>(static_cast<float>(rounded)) >> 16);
}

template <class L, class Half = Bf16>
THALWEG_INLINE typename L::Halves round_stochastically(AllFloats<L> values, typename L::Halves noise) {
  return noisy_highs<L>(extended_of<Half, L>(values), noise);
}

/// The low and high halves of `Fp16::extend`. A vector of normal numbers needs only shifts.
template <class L>
THALWEG_INLINE std::array<typename L::Halves, 2> extended_fp16_halves(AllFloats<L> values) {
  if constexpr (L::tests_all) {
    const auto [low, high] = L::lows_and_highs(words_of<L>(values));
    if (L::all_in(typename L::Shorts(high & 0x7fff), 0x3880, 0x4780)) [[likely]] {
      return {low << 3, (high & 0x8000) | (high - 0x3800) << 3 | low >> 13};
    }
  }
  return L::lows_and_highs(extended_of<Fp16, L>(values));
}

/// A 16-bit weight and its remainder. An 8-bit remainder is the high byte of its lane.
template <class L>
struct Split {
  typename L::Halves weight;
  typename L::Halves remainder;
};

/// The user may have overwritten the weight, so the remainder never moves it past its neighbours' midpoints,
/// through zero, or off infinity or NaN.
template <class Half, class L>
THALWEG_INLINE AllFloats<L> join(Split<L> halves) {
  using Halves = typename L::Halves;
  using Shorts = typename L::Shorts;
  const auto magnitude = Shorts(halves.weight & 0x7fff);
  auto low = Shorts(halves.remainder);
  if constexpr (std::is_same_v<Half, Fp16> && L::tests_all) {
    if (L::all_in(magnitude, 0x401, 0x7c00)) [[likely]] {
      return Fp16::normal_values<L>(Halves(low), Halves(halves.weight + Halves(low >> 15)));
    }
  }
  if constexpr (std::is_same_v<Half, Bf16>) {
    // Beside zero it could only make a subnormal float32. One comparison then serves, as infinity wraps
    // round.
    low = choose(Shorts(Halves(magnitude) + 0x80) > 0x80, low, L::shorts(0));
  } else {
    low = choose(magnitude > std::int16_t{(Half::infinity >> 16) - 1}, L::shorts(0), low);
    low = choose(magnitude == 0, larger(low, L::shorts(0)), low);
  }
  return values_of<Half, L>(L::words(Halves(low), Halves(halves.weight + Halves(low >> 15))));
}

/// The inverse of `join`: exact with an int16 remainder, and unbiased with an int8 one, whose lanes' low
/// bytes are to be dropped. Ties round away from zero, since a signed remainder holds −½ of a step and not
/// +½.
template <class Half, class Remainder, class L>
THALWEG_INLINE Split<L> split(AllFloats<L> values, typename L::Halves noise) {
  using Halves = typename L::Halves;
  using Shorts = typename L::Shorts;
  constexpr bool is_bf16 = std::is_same_v<Half, Bf16>;
  const auto both = is_bf16 ? L::lows_and_highs(words_of<L>(values)) : extended_fp16_halves<L>(values);
  const Halves low = both[0];
  Halves high = both[1];
  if constexpr (is_bf16) {
    // Rounding would carry some NaNs into the sign. This takes half the work of `Bf16::extend`.
    high = smaller(Halves(smaller(Shorts(high), L::shorts(0x7fc0))), L::halves(0xffc0));
  }
  if constexpr (sizeof(Remainder) == 1) {
    const auto byte = Halves(noise >> 8);
    return {Halves(high + (L::saturated_sum(low, byte) >> 15)), Halves(low + byte)};
  } else {
    return {Halves(high + (low >> 15)), low};
  }
}

}  // namespace thalweg::formats
