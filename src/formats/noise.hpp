#pragma once

// Random bits for stochastic rounding: a function of step, tensor, stream and element, and of nothing else.

#include <cstdint>

#include "thalweg/inline.hpp"

namespace thalweg::formats {

/// 16 random bits for each element: a·element + b, with a and b drawn afresh on each step. An element's noise
/// is uniform and independent of its past, which is all that unbiased rounding needs. Two elements' are
/// uncorrelated too, unless they are a multiple of some thousands apart. In a loop it costs one addition.
struct Noise {
  std::uint16_t slope;
  std::uint16_t offset;

  [[nodiscard]] THALWEG_INLINE std::uint16_t at(std::int64_t element) const {
    return static_cast<std::uint16_t>(slope * static_cast<std::uint32_t>(element) + offset);
  }

  /// The same noise, with `element` counted as element 0.
  [[nodiscard]] THALWEG_INLINE Noise from(std::int64_t element) const { return {slope, at(element)}; }

  /// This is the SplitMix64 finaliser. Changing it, or a stream's number, changes every run that resumes.
  THALWEG_INLINE static Noise draw(std::uint64_t step, std::uint32_t id, int stream) {
    std::uint64_t x = step * 0x9e3779b97f4a7c15ULL + (8ULL * id + stream + 1) * 0xd1b54a32d192ed03ULL;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    x ^= x >> 31;
    return {static_cast<std::uint16_t>(x >> 48), static_cast<std::uint16_t>(x >> 32)};
  }

  /// With this, rounding is to nearest.
  THALWEG_INLINE static Noise none() { return {0, 0x8000}; }
};

/// All of an element's float32 values share this stream, to round to bfloat16 or to an 8-bit remainder. State
/// i takes stream i to round on from there to an 8-bit code.
inline constexpr int fine_stream = 7;

/// Noise for rounding that is done once, so that it must not be patterned along a tensor either.
struct DitherNoise {
  std::uint32_t start = 0;
  bool present = false;

  THALWEG_INLINE static DitherNoise of(std::uint32_t seed, std::int64_t first_element) {
    return {mixed(seed + 1) + static_cast<std::uint32_t>(first_element), true};
  }

  /// In (−½, ½), and never so near its ends that a sum's last bit could move a number that fits exactly.
  [[nodiscard]] THALWEG_INLINE double at(std::int64_t element) const {
    return (static_cast<int>(mixed(start + static_cast<std::uint32_t>(element)) >> 16) - 32767.5) * 0x1p-16;
  }

 private:
  /// MurmurHash3's finaliser.
  THALWEG_INLINE static std::uint32_t mixed(std::uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    return x ^ x >> 16;
  }
};

}  // namespace thalweg::formats
