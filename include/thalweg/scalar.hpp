#pragma once

// What one number is, and where it lives.

#include <cstdint>
#include <type_traits>

#include "thalweg/inline.hpp"

namespace thalweg {

/// Element types. Weights and gradients are floating-point; the integers hold encoded state.
enum class DType : std::uint8_t { float64, float32, bfloat16, float16, int16, int8, uint8 };

/// A 16-bit number, for callers that have no such type. It converts from double, to nearest, and to float.
template <DType Type>
struct HalfFloat {
  std::uint16_t bits;

  HalfFloat() = default;
  explicit HalfFloat(double value);
  /// An integer could be meant as the bits.
  explicit HalfFloat(int) = delete;
  operator float() const;

  [[nodiscard]] static constexpr HalfFloat from_bits(std::uint16_t bits) {
    HalfFloat number{};
    number.bits = bits;
    return number;
  }
};
using BFloat16 = HalfFloat<DType::bfloat16>;
using Float16 = HalfFloat<DType::float16>;

[[nodiscard]] constexpr bool is_floating(DType dtype) { return dtype <= DType::float16; }

[[nodiscard]] constexpr bool is_16_bit_float(DType dtype) {
  return dtype == DType::bfloat16 || dtype == DType::float16;
}

[[nodiscard]] THALWEG_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : dtype <= DType::int16 ? 2 : 1;
}

/// The type in which a weight is stepped, and in which its state and averages are held.
[[nodiscard]] constexpr DType working_dtype(DType weight) {
  return weight == DType::float64 ? DType::float64 : DType::float32;
}

[[nodiscard]] const char* name_of(DType dtype);

template <class T>
[[nodiscard]] constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return DType::bfloat16;
  } else if constexpr (std::is_same_v<T, Float16>) {
    return DType::float16;
  } else if constexpr (std::is_same_v<T, std::int16_t>) {
    return DType::int16;
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    return DType::int8;
  } else {
    static_assert(std::is_same_v<T, std::uint8_t>, "Thalweg has no dtype for this element type");
    return DType::uint8;
  }
}

/// Where memory lives: the CPU by default, or `Device::cuda(i)`.
struct Device {
  int index = -1;

  [[nodiscard]] static constexpr Device cuda(int index = 0) { return {index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return index >= 0; }
  constexpr bool operator==(const Device&) const = default;
};

/// One floating-point number that is read where it lives, when the step runs there.
struct ScalarView {
  const void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
};

}  // namespace thalweg
