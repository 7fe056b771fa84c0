#pragma once

// Random bits for rounding: a function of step, tensor and element, and of nothing else.

#include <cstdint>

#include "thalweg/inline.hpp"

namespace thalweg::formats {

/// The noise for one tensor of state on one step: the top bits of a·element + b, with a and b drawn afresh.
/// Each element's noise is uniform and independent of its past, and any two elements' are uncorrelated. That
/// is all that unbiased rounding needs, and in a loop it costs one addition where a hash costs eight.
struct Noise {
  std::uint32_t slope;
  std::uint32_t offset;

  /// `stream` tells apart a parameter's states and its remainder. This is the SplitMix64 finaliser.
  THALWEG_INLINE static Noise draw(std::uint64_t step, std::uint32_t id, int stream) {
    std::uint64_t x = step * 0x9e3779b97f4a7c15ULL + (8ULL * id + stream + 1) * 0xd1b54a32d192ed03ULL;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    x ^= x >> 31;
    return {static_cast<std::uint32_t>(x >> 32), static_cast<std::uint32_t>(x)};
  }

  /// A random word, whose top bits are the ones to use. Elements count modulo 2³².
  [[nodiscard]] THALWEG_INLINE std::uint32_t at(std::int64_t element) const {
    return slope * static_cast<std::uint32_t>(element) + offset;
  }

  /// The same noise, with `element` counted as element 0.
  [[nodiscard]] THALWEG_INLINE Noise from(std::int64_t element) const { return {slope, at(element)}; }
};

}  // namespace thalweg::formats
