#pragma once

// Random bits for rounding: a function of step, tensor and element, and of nothing else.

#include <cstdint>

#include "thalweg/inline.hpp"

namespace thalweg::formats {

/// The SplitMix64 finaliser over a step count and a tensor's id.
THALWEG_INLINE std::uint32_t noise_key(std::uint64_t step, std::uint32_t id) {
  std::uint64_t x = step * 0x9e3779b97f4a7c15ULL + (id + 1ULL) * 0xd1b54a32d192ed03ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return static_cast<std::uint32_t>(x >> 32);
}

/// One hash serves all of an element's roundings, through `draw`.
THALWEG_INLINE std::uint32_t noise_at(std::uint32_t key, std::uint32_t element) {
  std::uint32_t x = element * 0x9e3779b9U + key;
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  return x ^ (x >> 15);
}

/// An odd multiplier for each of an element's roundings: its three states, then its remainder.
THALWEG_INLINE constexpr std::uint32_t noise_stream(int index) {
  return index == 0 ? 0x846ca68bU : index == 1 ? 0x85ebca6bU : index == 2 ? 0xc2b2ae35U : 0x27d4eb2fU;
}
inline constexpr int remainder_stream = 3;

/// A number uniform in [0, 2^Bits).
template <int Bits>
THALWEG_INLINE std::uint32_t draw(std::uint32_t noise, std::uint32_t stream) {
  return (noise * stream) >> (32 - Bits);
}

}  // namespace thalweg::formats
