#pragma once

// 8-bit blocks. A code is a place on a grid that is cut from the bits of a bfloat16, so it needs no
// logarithm. Each block takes the finest grid that holds all its nonzero magnitudes, so one outlier costs its
// neighbours some precision and never their size. Coarser grids are subsets of finer ones: a value that does
// not change is stored again as it was when the block's largest value moves. Rounding is stochastic and
// unbiased.
//
// To encode a block: `round_for_block` its values, find their `Extremes`, `fit` a grid to those, and then
// `encode`.

#include "formats/half.hpp"
#include "thalweg/format.hpp"

namespace thalweg::formats {

/// Code c, from 1, is the bfloat16 whose bits are base + c·2^shift. Code 0 is zero.
struct Grid {
  static constexpr int coarsest = 5;  ///< Four steps an octave.

  int base;
  int shift;

  /// A scale is the base as a float32, with the shift in its last bits. It is negated, unlike version 1's.
  THALWEG_INLINE static Grid of(float scale) {
    return {static_cast<int>(bits_of(scale) >> 16 & 0x7fff), static_cast<int>(bits_of(scale) & 7)};
  }
  [[nodiscard]] THALWEG_INLINE float scale() const {
    return float_of(sign_bit | static_cast<std::uint32_t>(base) << 16 | static_cast<std::uint32_t>(shift));
  }
};

inline constexpr int bf16_largest = 0x7f7f;
inline constexpr int bf16_infinity = 0x7f80;

/// A block's largest finite magnitude and its smallest nonzero one. Each is kept as an unsigned minimum in
/// which the others wrap round and lose, so a ruined or unused element does not take the block's precision
/// with it.
template <class L, class Codec>
struct Extremes {
  using Halves = typename L::Halves;

  Halves under_largest = L::halves(Codec::ceiling);   ///< The codec's ceiling less the largest.
  Halves under_smallest = L::halves(Codec::ceiling);  ///< The smallest less 1.

  THALWEG_INLINE void add(Halves magnitude) {
    under_largest = smaller(under_largest, Halves(L::halves(Codec::ceiling) - magnitude));
    under_smallest = smaller(under_smallest, Halves(magnitude - 1));
  }
};

/// The finest grid whose codes, from 1, hold a block's extremes, or else the coarsest, which ends at the
/// largest. A loop over blocks vectorises.
template <class Codec>
THALWEG_INLINE Grid fit(Extremes<OneLane, Codec> extremes) {
  const int largest = Codec::ceiling - extremes.under_largest;
  const int smallest = smaller(extremes.under_smallest + 1, largest);
  const auto top = [&](int shift) THALWEG_INLINE_LAMBDA { return (largest + (1 << shift) - 1) >> shift; };
  // The reach's length in bits, which is a float's exponent, gives a shift that is right or too small by one.
  constexpr int code_bits = Codec::top < 128 ? 7 : 8;
  int shift =
      static_cast<int>(bits_of(static_cast<float>((largest - smallest) >> code_bits | 1)) >> 23) - 126;
  shift += static_cast<int>(top(shift) - (smallest >> shift) >= Codec::top);
  shift = smaller(shift, int{Grid::coarsest});
  return {larger(top(shift) - Codec::top, 0) << shift, shift};
}

/// The first rounding of a value that is bound for a block. Unlike `round_stochastically`, it does not keep
/// NaN.
template <class L>
THALWEG_INLINE typename L::Halves round_for_block(AllFloats<L> values, typename L::Halves noise) {
  return noisy_highs<L>(words_of<L>(values), noise);
}

/// The code of a magnitude, before it is limited to the codes that there are.
template <class L>
THALWEG_INLINE typename L::Shorts place_on(Grid grid, typename L::Halves magnitude,
                                           typename L::Halves noise) {
  const auto place = L::excess(magnitude, L::halves(grid.base)) + L::shifted_right(noise, 16 - grid.shift);
  return typename L::Shorts(L::shifted_right(typename L::Halves(place), grid.shift));
}

template <class L>
THALWEG_INLINE typename L::Halves magnitude_on(Grid grid, typename L::Halves code) {
  return L::raised_unless_zero(L::shifted_left(code, grid.shift), grid.base);
}

/// For means of squares, which are divided by. The coarsest grid spans 63 octaves. A smaller value is raised
/// to the grid's floor, and one that has overflowed stays infinite: either mistake would make a step huge.
struct PositiveBlocks {
  using Code = std::uint8_t;
  static constexpr int top = 254;
  static constexpr int ceiling = bf16_largest;  ///< No grid is fitted to a magnitude above this.
  static constexpr int infinite = 255;

  /// Only NaN has a sign here, and it counts as infinite.
  template <class Halves>
  THALWEG_INLINE static Halves magnitude(Halves rounded) {
    return rounded;
  }

  /// For values that no built-in rule has made. The sign of −0 would be taken for a NaN's.
  template <class L>
  THALWEG_INLINE static typename L::Floats prepared(typename L::Floats x) {
    return same_bits<typename L::Floats>(same_bits<typename L::Words>(x) & ~sign_bit);
  }

  template <class L>
  THALWEG_INLINE static typename L::Halves encode(typename L::Halves rounded, Grid grid,
                                                  typename L::Halves noise) {
    using Halves = typename L::Halves;
    using Shorts = typename L::Shorts;
    const Shorts code = smaller(place_on<L>(grid, rounded, noise), L::shorts(infinite));
    return Halves(larger(code, smaller(Shorts(rounded), L::shorts(1))));
  }
  template <class L>
  THALWEG_INLINE static AllFloats<L> decode(typename L::Halves code, Grid grid) {
    const typename L::Halves finite = magnitude_on<L>(grid, code);
    return widen<Bf16, L>(choose(code == infinite, L::halves(bf16_infinity), finite));
  }
};

/// For signed means: a sign bit and a magnitude. The coarsest grid spans 31 octaves. A smaller value is
/// lowered to zero, since rounding it up would make a step too long.
struct SignedBlocks {
  using Code = std::int8_t;
  static constexpr int top = 127;
  static constexpr int ceiling = bf16_largest;

  template <class Halves>
  THALWEG_INLINE static Halves magnitude(Halves rounded) {
    return Halves(rounded & 0x7fff);
  }

  template <class L>
  THALWEG_INLINE static typename L::Halves encode(typename L::Halves rounded, Grid grid,
                                                  typename L::Halves noise) {
    using Halves = typename L::Halves;
    const auto code = smaller(place_on<L>(grid, magnitude(rounded), noise), L::shorts(top));
    return Halves(Halves(code) | (rounded >> 8 & 0x80));
  }
  template <class L>
  THALWEG_INLINE static typename L::Floats prepared(typename L::Floats x) {
    return x;
  }

  /// The lanes hold the codes sign-extended.
  template <class L>
  THALWEG_INLINE static typename L::Halves as_bf16(typename L::Halves code, Grid grid) {
    using Halves = typename L::Halves;
    return Halves(magnitude_on<L>(grid, Halves(code & 0x7f)) | (code & 0x8000));
  }
  template <class L>
  THALWEG_INLINE static AllFloats<L> decode(typename L::Halves code, Grid grid) {
    return widen<Bf16, L>(as_bf16<L>(code, grid));
  }
};

/// For gradients, where an infinity or a NaN must survive, to skip the step or for the user to find. The grid
/// then reaches up to it, and the rest of its block is lost.
struct GradientBlocks : SignedBlocks {
  static constexpr int ceiling = bf16_infinity + (1 << Grid::coarsest);  ///< A NaN that is on every grid.

  template <class L>
  THALWEG_INLINE static typename L::Floats prepared(typename L::Floats x) {
    using Words = typename L::Words;
    // NOLINTNEXTLINE(misc-redundant-expression): tests for NaN
    return same_bits<typename L::Floats>(x == x ? same_bits<Words>(x)
                                                : Words{} + (std::uint32_t{ceiling} << 16));
  }
};

template <Format F>
using BlocksOf = std::conditional_t<F == Format::positive8, PositiveBlocks,
                                    std::conditional_t<F == Format::signed8, SignedBlocks, GradientBlocks>>;

}  // namespace thalweg::formats
