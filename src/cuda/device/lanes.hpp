#pragma once

// A GPU thread's lanes for the storage formats: two 16-bit numbers in one register. From sm_90 on, one
// instruction adds both or takes both minima. Integer instructions issue at half rate, so they set the pace.

#include "formats/bits.hpp"

namespace thalweg::cuda {

/// Each hex digit of `Choice` takes one of the eight bytes of a and b, or with 8 added, copies of its sign
/// bit.
template <unsigned Choice>
THALWEG_INLINE std::uint32_t permuted(std::uint32_t a, std::uint32_t b = 0) {
  std::uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "n"(Choice));
  return result;
}

/// 0xffff in each lane whose top bit is set.
THALWEG_INLINE std::uint32_t signs_of(std::uint32_t lanes) { return permuted<0xbb99>(lanes); }

template <bool Signed>
struct Pair {
  /// What a comparison gives: all ones or all zeros in each lane.
  struct Mask {
    std::uint32_t bits;
  };

  std::uint32_t bits = 0;

  Pair() = default;
  THALWEG_INLINE Pair(int both) : bits((static_cast<std::uint32_t>(both) & 0xffff) * 0x10001) {}
  THALWEG_INLINE explicit Pair(Pair<!Signed> other) : bits(other.bits) {}
  THALWEG_INLINE static Pair of(std::uint32_t bits) {
    Pair pair;
    pair.bits = bits;
    return pair;
  }

  THALWEG_INLINE friend Pair operator&(Pair a, Pair b) { return of(a.bits & b.bits); }
  THALWEG_INLINE friend Pair operator|(Pair a, Pair b) { return of(a.bits | b.bits); }
  THALWEG_INLINE friend Pair operator+(Pair a, Pair b) { return of(__vadd2(a.bits, b.bits)); }
  THALWEG_INLINE friend Pair operator-(Pair a, int b) { return a + -b; }
  /// For a constant a, which is below 0xffff.
  THALWEG_INLINE friend Pair operator-(Pair a, Pair b) { return of(a.bits + 0x10001) + of(~b.bits); }
  THALWEG_INLINE friend Pair operator>>(Pair a, int count) {
    const std::uint32_t kept = Pair(0xffff >> count).bits;
    if constexpr (Signed) {
      return of(count == 15 ? signs_of(a.bits) : (a.bits >> count & kept) | (signs_of(a.bits) & ~kept));
    } else {
      return of(a.bits >> count & kept);
    }
  }
  THALWEG_INLINE friend Pair smaller(Pair a, Pair b) {
    return of(Signed ? __vmins2(a.bits, b.bits) : __vminu2(a.bits, b.bits));
  }
  THALWEG_INLINE friend Pair larger(Pair a, Pair b) {
    return of(Signed ? __vmaxs2(a.bits, b.bits) : __vmaxu2(a.bits, b.bits));
  }

  // The formats compare for equality only below 2¹⁵, and for order only with a constant that is in [0, 2¹⁵).
  THALWEG_INLINE friend Mask operator==(Pair a, Pair b) {
    return {~signs_of((a.bits ^ b.bits) + 0x7fff7fff)};
  }
  THALWEG_INLINE friend Mask operator>(Pair a, int b) {
    static_assert(Signed);
    return {signs_of(larger(a, b).bits + Pair(0x7fff - b).bits)};
  }
  THALWEG_INLINE friend Pair choose(Mask mask, Pair yes, Pair no) {
    return of((yes.bits & mask.bits) | (no.bits & ~mask.bits));
  }
};

/// See formats/bits.hpp.
struct TwoLanes {
  static constexpr int width = 2;
  static constexpr int parts = 2;
  using Halves = Pair<false>;
  using Shorts = Pair<true>;
  using Words = std::uint32_t;
  using Floats = float;
  static constexpr bool converts_fp16 = true;
  static constexpr bool tests_all = false;

  THALWEG_INLINE static std::array<Words, parts> words(Halves low, Halves high) {
    return {__byte_perm(low.bits, high.bits, 0x5410), __byte_perm(low.bits, high.bits, 0x7632)};
  }
  THALWEG_INLINE static std::array<Halves, 2> lows_and_highs(std::array<Words, parts> words) {
    return {Halves::of(permuted<0x5410>(words[0], words[1])), highs(words)};
  }
  THALWEG_INLINE static Halves highs(std::array<Words, parts> words) {
    return Halves::of(permuted<0x7632>(words[0], words[1]));
  }
  THALWEG_INLINE static std::array<Floats, parts> from_fp16(Halves x) {
    std::array<Floats, parts> values{};
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(values[0]), "=f"(values[1])
        : "r"(x.bits));
    return values;
  }

  THALWEG_INLINE static Halves halves(int value) { return value; }
  THALWEG_INLINE static Shorts shorts(int value) { return value; }
  THALWEG_INLINE static Halves shifted_left(Halves x, int bits) { return Halves::of(x.bits << bits); }
  THALWEG_INLINE static Halves shifted_right(Halves x, int bits) { return x >> bits; }
  THALWEG_INLINE static Halves raised_unless_zero(Halves x, int amount) {
    return Halves::of(x.bits + smaller(x, 1).bits * amount);
  }
  THALWEG_INLINE static Halves saturated_sum(Halves a, Halves b) {
    return Halves::of(a.bits + __vminu2(b.bits, ~a.bits));
  }
  THALWEG_INLINE static Halves excess(Halves a, Halves b) { return Halves::of(larger(a, b).bits - b.bits); }
  THALWEG_INLINE static Floats lesser(Floats a, Floats b) { return formats::smaller(a, b); }
  THALWEG_INLINE static Floats greater(Floats a, Floats b) { return formats::larger(a, b); }
};

}  // namespace thalweg::cuda
