#pragma once

// The SIMD vectors of one instruction set, as formats/bits.hpp describes them. Operators come from the
// compiler's vector extensions, and this is the only file with intrinsics.

#if defined(__x86_64__)
// GCC 12 warns of the undefined vectors in its own header.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <arm_neon.h>
#endif

#include <utility>

#include "formats/bits.hpp"
#include "thalweg/rules/parts.hpp"

#if defined(__AVX512BW__)
#define THALWEG_VECTOR_BYTES 64
#define THALWEG_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define THALWEG_VECTOR_BYTES 32
#define THALWEG_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define THALWEG_VECTOR_BYTES 16
#define THALWEG_X86(name) _mm_##name
#else
#define THALWEG_VECTOR_BYTES 16
#endif

namespace thalweg::cpu::THALWEG_ISA {

using formats::same_bits;

inline constexpr int vector_bytes = THALWEG_VECTOR_BYTES;

template <class T, int Bytes = vector_bytes>
struct VectorOf {
  using Type [[gnu::vector_size(Bytes)]] = T;
};
template <class T, int Bytes = vector_bytes>
using Vector = typename VectorOf<T, Bytes>::Type;

template <class V>
THALWEG_INLINE V load(const void* from) {
  V vector;
  ::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
THALWEG_INLINE void store(void* to, V vector) {
  ::memcpy(to, &vector, sizeof vector);
}

/// Lane i of the result is lane Source(i) of a followed by b.
template <auto Source, class V>
THALWEG_INLINE V shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) THALWEG_INLINE_LAMBDA {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Source(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Source(I)...});
#endif
  }
  (std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>());
}

/// Elements are spread over two 32-bit parts in the order that is quickest to widen and narrow: one to each
/// in turn with AVX-512, and otherwise four. No instruction is spent on undoing that, except where floats in
/// memory meet 16-bit lanes: see `interleaved` and `gathered`.
struct Lanes {
  static constexpr int width = vector_bytes / 2;
  static constexpr int parts = 2;
  using Halves = Vector<std::uint16_t>;
  using Shorts = Vector<std::int16_t>;
  using Words = Vector<std::uint32_t>;
  using Ints = Vector<std::int32_t>;
  using Floats = Vector<float>;
  using Doubles = Vector<double>;
  using AllWords = std::array<Words, parts>;
  using AllFloats = std::array<Floats, parts>;

  THALWEG_INLINE static Halves halves(int value) { return Halves{} + static_cast<std::uint16_t>(value); }
  THALWEG_INLINE static Shorts shorts(int value) { return Shorts(halves(value)); }

  /// 0, 1, 2 and so on.
  THALWEG_INLINE static Halves positions() {
    return []<std::uint16_t... I>(std::integer_sequence<std::uint16_t, I...>) { return Halves{I...}; }
    (std::make_integer_sequence<std::uint16_t, width>());
  }

  THALWEG_INLINE static AllWords words(Halves low, Halves high) {
#if THALWEG_VECTOR_BYTES == 64
    const auto swapped = Raw((positions() % 8 ^ 1) * 0x0202 + 0x0100);
    constexpr __mmask64 evens = 0x3333'3333'3333'3333;
    return {Words(_mm512_mask_shuffle_epi8(Raw(low), ~evens, Raw(high), swapped)),
            Words(_mm512_mask_shuffle_epi8(Raw(high), evens, Raw(low), swapped))};
#else
    return {Words(shuffle<interleaving<0>>(low, high)), Words(shuffle<interleaving<1>>(low, high))};
#endif
  }

  /// From the order of memory to that of the parts, and back.
  THALWEG_INLINE static AllFloats interleaved(AllFloats x) {
    return {shuffle<dealing<0>>(x[0], x[1]), shuffle<dealing<1>>(x[0], x[1])};
  }
  THALWEG_INLINE static AllFloats gathered(AllFloats x) {
    return {shuffle<gathering<0>>(x[0], x[1]), shuffle<gathering<1>>(x[0], x[1])};
  }

  THALWEG_INLINE static std::array<Halves, 2> lows_and_highs(AllWords words) {
#if THALWEG_VECTOR_BYTES == 32
    const auto sorted = [](Words part) THALWEG_INLINE_LAMBDA {
      return Raw(shuffle<sorting>(Halves(part), Halves(part)));
    };
    const std::array both{sorted(words[0]), sorted(words[1])};
    return {Halves(_mm256_unpacklo_epi64(both[0], both[1])), Halves(_mm256_unpackhi_epi64(both[0], both[1]))};
#else
    return {narrowed<0>(words), narrowed<1>(words)};
#endif
  }

  THALWEG_INLINE static Halves raised_unless_zero(Halves x, int amount) {
    const Halves sum = x + static_cast<std::uint16_t>(amount);
#if THALWEG_VECTOR_BYTES == 32
    return Halves(_mm256_sign_epi16(Raw(sum), Raw(x)));
#else
    return x == 0 ? Halves{} : sum;
#endif
  }

  static constexpr bool tests_all = vector_bytes == 32;
#if THALWEG_VECTOR_BYTES == 32
  /// Whether every lane is in [low, end).
  THALWEG_INLINE static bool all_in(Shorts x, int low, int end) {
    const Shorts moved = Shorts(Halves(x) + halves(0x8000 - low));  // `low` becomes the least there is.
    return _mm256_movemask_epi8(Raw(moved > shorts(0x8000 + end - low - 1))) == 0;
  }
#endif

  THALWEG_INLINE static Halves highs(AllWords words) { return narrowed<1>(words); }

  /// The least lane of each of eight vectors. Each round halves the vectors, and keeps their lanes apart.
  THALWEG_INLINE static std::array<std::uint16_t, 8> least_of_each(const std::array<Halves, 8>& x) {
    const Halves all = merged<4>(merged<2>(merged<1>(x[0], x[1]), merged<1>(x[2], x[3])),
                                 merged<2>(merged<1>(x[4], x[5]), merged<1>(x[6], x[7])));
    const auto pieces = same_bits<std::array<Vector<std::uint16_t, 16>, width / 8>>(all);
    auto least = pieces[0];
    for (const auto& piece : pieces) {
      least = formats::smaller(least, piece);
    }
    return same_bits<std::array<std::uint16_t, 8>>(least);
  }

  /// Bytes as the high halves of 16-bit lanes.
  THALWEG_INLINE static Halves load_high_bytes(const void* from) {
#if THALWEG_VECTOR_BYTES == 32
    const auto order = Raw(positions() << 8 | 0x80);  // 0x80 selects zero.
    return Halves(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), order));
#else
    return load_bytes(static_cast<const std::uint8_t*>(from)) << 8;
#endif
  }
  THALWEG_INLINE static void store_high_bytes(void* to, Halves x) { store_bytes(to, x >> 8); }

  /// AVX2 shuffles cheaply only within 16 bytes, so there a vector is two pieces. Elsewhere it is one.
  static constexpr int piece_bytes = vector_bytes == 32 ? 16 : vector_bytes;

  template <class V>
  THALWEG_INLINE static V load_pieces(const char* first, [[maybe_unused]] const char* second) {
#if THALWEG_VECTOR_BYTES == 32
    return V(_mm256_set_m128i(load<__m128i>(second), load<__m128i>(first)));
#else
    return load<V>(first);
#endif
  }
  template <class V>
  THALWEG_INLINE static void store_pieces(char* first, [[maybe_unused]] char* second, V vector) {
#if THALWEG_VECTOR_BYTES == 32
    store(first, _mm256_castsi256_si128(Raw(vector)));
    store(second, _mm256_extracti128_si256(Raw(vector), 1));
#else
    store(first, vector);
#endif
  }

#if defined(__x86_64__)
  THALWEG_INLINE static Halves shifted_left(Halves x, int bits) {
#if THALWEG_VECTOR_BYTES == 64
    return Halves(_mm512_sllv_epi16(Raw(x), Raw(halves(bits))));
#else
    return Halves(THALWEG_X86(sll_epi16)(Raw(x), _mm_cvtsi32_si128(bits)));
#endif
  }
  THALWEG_INLINE static Halves shifted_right(Halves x, int bits) {
#if THALWEG_VECTOR_BYTES == 64
    return Halves(_mm512_srlv_epi16(Raw(x), Raw(halves(bits))));
#else
    return Halves(THALWEG_X86(srl_epi16)(Raw(x), _mm_cvtsi32_si128(bits)));
#endif
  }
  THALWEG_INLINE static Halves excess(Halves a, Halves b) {
    return Halves(THALWEG_X86(subs_epu16)(Raw(a), Raw(b)));
  }
  THALWEG_INLINE static Halves saturated_sum(Halves a, Halves b) {
    return Halves(THALWEG_X86(adds_epu16)(Raw(a), Raw(b)));
  }
  THALWEG_INLINE static Floats lesser(Floats a, Floats b) { return THALWEG_X86(min_ps)(a, b); }
  THALWEG_INLINE static Floats greater(Floats a, Floats b) { return THALWEG_X86(max_ps)(a, b); }
  THALWEG_INLINE static Floats root(Floats x) { return THALWEG_X86(sqrt_ps)(x); }
  THALWEG_INLINE static Doubles root(Doubles x) { return THALWEG_X86(sqrt_pd)(x); }

  static constexpr bool converts_fp16 = vector_bytes > 16;
#if THALWEG_VECTOR_BYTES > 16
  THALWEG_INLINE static AllFloats from_fp16(Halves x) {
    using Half = Vector<long long, vector_bytes / 2>;
    const auto both = same_bits<std::array<Half, 2>>(grouped_shuffle<hand, evens_then_odds>(x, x));
    return {THALWEG_X86(cvtph_ps)(both[0]), THALWEG_X86(cvtph_ps)(both[1])};
  }
#endif

  /// Extends int8 by its sign, and uint8 by zeros.
  template <class Byte>
  THALWEG_INLINE static Halves load_bytes(const Byte* from) {
#if THALWEG_VECTOR_BYTES > 16
    const auto bytes = load<Vector<long long, vector_bytes / 2>>(from);
    return Halves(std::is_signed_v<Byte> ? THALWEG_X86(cvtepi8_epi16)(bytes)
                                         : THALWEG_X86(cvtepu8_epi16)(bytes));
#else
    const __m128i bytes = _mm_cvtsi64_si128(load<std::int64_t>(from));
    return std::is_signed_v<Byte> ? Halves(Shorts(_mm_unpacklo_epi8(bytes, bytes)) >> 8)
                                  : Halves(_mm_unpacklo_epi8(bytes, _mm_setzero_si128()));
#endif
  }

  /// Each lane must be below 256.
  THALWEG_INLINE static void store_bytes(void* to, Halves x) {
#if THALWEG_VECTOR_BYTES == 64
    store(to, __builtin_convertvector(x, Vector<std::uint8_t, 32>));
#elif THALWEG_VECTOR_BYTES == 32
    store(to, _mm_packus_epi16(_mm256_castsi256_si128(Raw(x)), _mm256_extracti128_si256(Raw(x), 1)));
#else
    store(to, _mm_cvtsi128_si64(_mm_packus_epi16(Raw(x), Raw(x))));
#endif
  }
#else
  THALWEG_INLINE static Halves shifted_left(Halves x, int bits) { return x << halves(bits); }
  THALWEG_INLINE static Halves shifted_right(Halves x, int bits) { return x >> halves(bits); }
  THALWEG_INLINE static Halves excess(Halves a, Halves b) { return vqsubq_u16(a, b); }
  THALWEG_INLINE static Halves saturated_sum(Halves a, Halves b) { return vqaddq_u16(a, b); }
  THALWEG_INLINE static Floats lesser(Floats a, Floats b) { return formats::smaller(a, b); }
  THALWEG_INLINE static Floats greater(Floats a, Floats b) { return formats::larger(a, b); }
  THALWEG_INLINE static Floats root(Floats x) { return vsqrtq_f32(x); }
  THALWEG_INLINE static Doubles root(Doubles x) { return vsqrtq_f64(x); }
  static constexpr bool converts_fp16 = true;
  THALWEG_INLINE static AllFloats from_fp16(Halves x) {
    return {vcvt_f32_f16(vget_low_f16(float16x8_t(x))), vcvt_high_f32_f16(float16x8_t(x))};
  }
  THALWEG_INLINE static Halves load_bytes(const std::int8_t* from) { return Halves(vmovl_s8(vld1_s8(from))); }
  THALWEG_INLINE static Halves load_bytes(const std::uint8_t* from) { return vmovl_u8(vld1_u8(from)); }
  THALWEG_INLINE static void store_bytes(void* to, Halves x) { store(to, vmovn_u16(x)); }
#endif

  // The rest serves the functions above. GCC checks access to a shuffle's pattern where it is expanded.
  using Raw = Vector<long long>;

  static constexpr int hand = vector_bytes == 64 ? 1 : 4;  ///< The elements that a part takes at a time.

  /// `Source` counts in groups of lanes. GCC finds the quick instructions only if their type says so.
  template <int Group, auto Source>
  THALWEG_INLINE static Halves grouped_shuffle(Halves a, Halves b) {
    using Groups = std::conditional_t<Group == 1, Halves, std::conditional_t<Group == 2, Words, Raw>>;
    return Halves(shuffle<Source>(Groups(a), Groups(b)));
  }

  /// Takes a group from each of two vectors in turn, out of one half of every 16 bytes.
  template <int Part, int Group = 1>
  static constexpr int interleaving(int i) {
    constexpr int groups = 8 / Group;
    return i % 2 * width / Group + i / groups * groups + (Part * groups + i % groups) / 2;
  }
  template <int Group>
  THALWEG_INLINE static Halves merged(Halves a, Halves b) {
    return formats::smaller(grouped_shuffle<Group, interleaving<0, Group>>(a, b),
                            grouped_shuffle<Group, interleaving<1, Group>>(a, b));
  }
  template <int Part>
  static constexpr int dealing(int i) {
    return (i / hand * 2 + Part) * hand + i % hand;
  }
  template <int Part>
  static constexpr int gathering(int i) {
    const int element = Part * width / 2 + i;
    return element / hand % 2 * width / 2 + element / (2 * hand) * hand + element % hand;
  }
  static constexpr int evens_then_odds(int i) { return i * 2 % (width / hand) + i * 2 / (width / hand); }
  static constexpr int sorting(int i) { return i / 8 * 8 + i % 4 * 2 + i % 8 / 4; }
  template <int Half>
  static constexpr int narrowing(int i) {
    return 2 * i + Half;
  }

  template <int Half>
  THALWEG_INLINE static Halves narrowed(AllWords words) {
#if THALWEG_VECTOR_BYTES == 64
    return Halves(Lanes::words(Halves(words[0]), Halves(words[1]))[Half]);  // It is its own inverse.
#elif defined(__x86_64__)
    const auto half = [](Words part)
                          THALWEG_INLINE_LAMBDA { return Raw(Ints(part << (Half == 0 ? 16 : 0)) >> 16); };
    return Halves(THALWEG_X86(packs_epi32)(half(words[0]), half(words[1])));
#else
    return shuffle<narrowing<Half>>(Halves(words[0]), Halves(words[1]));
#endif
  }
};

}  // namespace thalweg::cpu::THALWEG_ISA

template <class V>
struct thalweg::rules::VectorMath {
  THALWEG_INLINE static V root(V x) { return cpu::THALWEG_ISA::Lanes::root(x); }
  THALWEG_INLINE static V magnitude(V x) {
    using Bits = cpu::THALWEG_ISA::Lanes::Words;
    return V(Bits(x) & ~Bits(-V{}));
  }
};
