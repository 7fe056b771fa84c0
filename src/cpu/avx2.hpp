#pragma once

// The conversions that compilers vectorise badly, because they mix 8-, 16- and 32-bit lanes: by hand they
// take 40% fewer instructions. Each function does a leading part of its elements, to the same bits as
// src/formats, and returns how many. Without AVX2 that is none. Part of kernels.cpp.

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include <type_traits>

#include "formats/blocks.hpp"
#include "formats/half.hpp"
#include "formats/noise.hpp"

namespace thalweg::cpu::THALWEG_ISA::by_hand {

template <class Format>
struct For {};

// Other formats and types are left to the compiler.
template <class Format, class... Rest>
THALWEG_INLINE int decode(For<Format> /*format*/, Rest... /*rest*/) {
  return 0;
}
template <class Format, class... Rest>
THALWEG_INLINE int encode(For<Format> /*format*/, Rest... /*rest*/) {
  return 0;
}

#if defined(__AVX2__)

using Words = __m256i;

THALWEG_INLINE Words all(std::uint32_t word) { return _mm256_set1_epi32(static_cast<int>(word)); }
THALWEG_INLINE Words words(__m256 x) { return _mm256_castps_si256(x); }
THALWEG_INLINE __m256 floats(Words x) { return _mm256_castsi256_ps(x); }
THALWEG_INLINE Words load(const void* at) { return _mm256_loadu_si256(static_cast<const Words*>(at)); }
THALWEG_INLINE __m128i load_half(const void* at) { return _mm_loadu_si128(static_cast<const __m128i*>(at)); }
THALWEG_INLINE __m128i load_quarter(const void* at) {
  return _mm_loadl_epi64(static_cast<const __m128i*>(at));
}
THALWEG_INLINE void store(void* at, Words x) { _mm256_storeu_si256(static_cast<Words*>(at), x); }

/// Packing and unpacking work within each half of a vector. This makes up for that.
THALWEG_INLINE Words swap_middle(Words x) { return _mm256_permute4x64_epi64(x, 0xd8); }
THALWEG_INLINE Words bytes_in_order(Words packed) {
  return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/// Gives the noise of eight elements after eight.
class NoiseLanes {
 public:
  THALWEG_INLINE explicit NoiseLanes(formats::Noise noise)
      : words_(_mm256_add_epi32(
            all(noise.offset),
            _mm256_mullo_epi32(all(noise.slope), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)))),
        advance_(all(8 * noise.slope)) {}

  THALWEG_INLINE Words next(int bits) {
    const Words top = _mm256_srlv_epi32(words_, all(32 - bits));
    words_ = _mm256_add_epi32(words_, advance_);
    return top;
  }

 private:
  Words words_;
  Words advance_;
};

THALWEG_INLINE Words place_of(__m256 x, float floor) {
  const __m256 magnitude = _mm256_and_ps(x, floats(all(~formats::sign_bit)));
  const __m256 shifted = _mm256_add_ps(magnitude, _mm256_max_ps(magnitude, _mm256_set1_ps(floor)));
  return _mm256_sub_epi32(words(shifted), all(formats::bits_of(floor)));
}

/// With the sign of `signed_as`.
THALWEG_INLINE Words value_at(Words place, float floor, Words signed_as) {
  const __m256 shifted = floats(_mm256_add_epi32(place, all(formats::bits_of(floor))));
  const __m256 magnitude = _mm256_min_ps(_mm256_sub_ps(shifted, _mm256_set1_ps(floor)),
                                         _mm256_mul_ps(shifted, _mm256_set1_ps(0.5F)));
  return _mm256_or_si256(words(magnitude), _mm256_and_si256(signed_as, all(formats::sign_bit)));
}

template <class Half>
concept HalfFormat = std::is_same_v<Half, formats::Bf16> || std::is_same_v<Half, formats::Fp16>;

template <class Half>
THALWEG_INLINE Words extend(__m256 x) {
  Words extended = words(x);
  if constexpr (std::is_same_v<Half, formats::Fp16>) {
    const __m256 bounded =
        _mm256_min_ps(_mm256_and_ps(x, floats(all(~formats::sign_bit))), _mm256_set1_ps(65536));
    extended = _mm256_or_si256(_mm256_and_si256(extended, all(formats::sign_bit)),
                               _mm256_slli_epi32(place_of(bounded, float{Half::smallest_normal}), 3));
  }
  return words(_mm256_blendv_ps(floats(extended), floats(all(Half::nan)), _mm256_cmp_ps(x, x, _CMP_UNORD_Q)));
}

/// Stores the values of 16 extended words, whose halves have been through `swap_middle`.
template <class Half>
THALWEG_INLINE void store_values(float* values, Words low, Words high) {
  const auto value = [](Words extended) {
    if constexpr (std::is_same_v<Half, formats::Fp16>) {
      const Words magnitude = _mm256_and_si256(extended, all(~formats::sign_bit));
      const Words not_finite = _mm256_cmpgt_epi32(magnitude, all(Half::infinity - 1));
      return _mm256_or_si256(
          value_at(_mm256_srli_epi32(magnitude, 3), float{Half::smallest_normal}, extended),
          _mm256_and_si256(not_finite, all(formats::float_infinity)));
    } else {
      return extended;
    }
  };
  store(values, value(_mm256_unpacklo_epi16(low, high)));
  store(values + 8, value(_mm256_unpackhi_epi16(low, high)));
}

/// formats::widen
template <HalfFormat Half>
THALWEG_INLINE int decode(For<Half> /*format*/, int count, const std::uint16_t* bits, float* values) {
  int i = 0;
  for (; i + 16 <= count; i += 16) {
    store_values<Half>(values + i, all(0), swap_middle(load(bits + i)));
  }
  return i;
}

/// formats::join
template <HalfFormat Half, class Remainder>
THALWEG_INLINE int decode(For<Half> /*format*/, int count, const std::uint16_t* weights,
                          const Remainder* remainders, float* values) {
  int i = 0;
  for (; i + 16 <= count; i += 16) {
    const Words weight = swap_middle(load(weights + i));
    Words low = swap_middle(sizeof(Remainder) == 2
                                ? load(remainders + i)
                                : _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_half(remainders + i)), 8));
    const Words magnitude = _mm256_and_si256(weight, all(0x7fff7fff));
    low = _mm256_and_si256(low, _mm256_cmpgt_epi16(all(Half::infinity | Half::infinity >> 16), magnitude));
    low = _mm256_max_epi16(low, _mm256_sign_epi16(all(0x80008000), magnitude));
    store_values<Half>(values + i, low, _mm256_add_epi16(weight, _mm256_srai_epi16(low, 15)));
  }
  return i;
}

/// formats::split
template <HalfFormat Half, class Remainder>
THALWEG_INLINE int encode(For<Half> /*format*/, int count, const float* values, formats::Noise noise,
                          std::uint16_t* weights, Remainder* remainders) {
  NoiseLanes random(noise);
  const Words lows_then_highs =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const auto halves = [&](int at) {
    Words extended = extend<Half>(_mm256_loadu_ps(values + at));
    if constexpr (sizeof(Remainder) == 1) {
      extended = _mm256_add_epi32(extended, random.next(8));
    }
    return _mm256_shuffle_epi8(extended, lows_then_highs);
  };
  const auto store_weights = [&](int at) {
    const Words first = halves(at);
    const Words second = halves(at + 8);
    const Words low = _mm256_unpacklo_epi64(first, second);
    store(weights + at,
          swap_middle(_mm256_add_epi16(_mm256_unpackhi_epi64(first, second), _mm256_srli_epi16(low, 15))));
    return low;
  };
  int i = 0;
  for (; i + 32 <= count; i += 32) {
    const Words first = store_weights(i);
    const Words second = store_weights(i + 16);
    if constexpr (sizeof(Remainder) == 1) {
      store(remainders + i,
            bytes_in_order(_mm256_packus_epi16(_mm256_srli_epi16(first, 8), _mm256_srli_epi16(second, 8))));
    } else {
      store(remainders + i, swap_middle(first));
      store(remainders + i + 16, swap_middle(second));
    }
  }
  return i;
}

THALWEG_INLINE int decode(For<formats::PositiveBlocks> /*format*/, int count, const std::uint8_t* codes,
                          float scale, float* values) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    const Words place = _mm256_sllv_epi32(_mm256_cvtepu8_epi32(load_quarter(codes + i)),
                                          all(formats::PositiveBlocks::shift(scale)));
    store(values + i, _mm256_add_epi32(place, all(formats::PositiveBlocks::floor(scale))));
  }
  return i;
}

THALWEG_INLINE int decode(For<formats::SignedBlocks> /*format*/, int count, const std::int8_t* codes,
                          float scale, float* values) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    const Words wide = _mm256_cvtepi8_epi32(load_quarter(codes + i));
    const Words place = _mm256_slli_epi32(_mm256_and_si256(wide, all(0x7f)), formats::grid_shift);
    store(values + i, value_at(place, scale, wide));
  }
  return i;
}

/// Narrows four vectors to 16 bits with saturation, and hands them to `pack` as two.
template <class Eight, class Pack>
THALWEG_INLINE Words pack_32(int at, const Eight& eight, const Pack& pack) {
  const Words a = eight(at);
  const Words b = eight(at + 8);
  const Words c = eight(at + 16);
  const Words d = eight(at + 24);
  return pack(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

THALWEG_INLINE int encode(For<formats::PositiveBlocks> /*format*/, int count, const float* values,
                          float scale, formats::Noise noise, std::uint8_t* codes) {
  NoiseLanes random(noise);
  const int shift = formats::PositiveBlocks::shift(scale);
  const auto places = [&](int at) {
    const Words place = _mm256_sub_epi32(load(values + at), all(formats::PositiveBlocks::floor(scale)));
    return _mm256_srav_epi32(_mm256_add_epi32(place, random.next(shift)), all(shift));
  };
  int i = 0;
  for (; i + 32 <= count; i += 32) {
    store(codes + i,
          bytes_in_order(pack_32(i, places, [](Words a, Words b) { return _mm256_packus_epi16(a, b); })));
  }
  return i;
}

THALWEG_INLINE int encode(For<formats::SignedBlocks> /*format*/, int count, const float* values, float scale,
                          formats::Noise noise, std::int8_t* codes) {
  NoiseLanes random(noise);
  const auto bits = [&](int at) { return load(values + at); };
  const auto places = [&](int at) {
    const Words place = place_of(floats(bits(at)), scale);
    return _mm256_srli_epi32(_mm256_add_epi32(place, random.next(formats::grid_shift)), formats::grid_shift);
  };
  const auto pack = [](Words a, Words b) { return _mm256_packs_epi16(a, b); };
  int i = 0;
  for (; i + 32 <= count; i += 32) {
    const Words signs = _mm256_and_si256(pack_32(i, bits, pack), all(0x80808080));  // Saturation keeps them.
    store(codes + i, bytes_in_order(_mm256_or_si256(pack_32(i, places, pack), signs)));
  }
  return i;
}

#endif

}  // namespace thalweg::cpu::THALWEG_ISA::by_hand
