#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "thalweg/inline.hpp"

namespace thalweg {

/// Element types. Weights and gradients are floating-point; the integers hold encoded state.
enum class DType : std::uint8_t { float64, float32, bfloat16, float16, int16, int8, uint8 };

/// The bits of a 16-bit number, for callers that have no such type.
struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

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

/// Somebody else's tensor. It owns neither the elements nor the `shape` and `strides` arrays, and
/// `data` needs only the alignment of one element.
struct TensorView {
  static constexpr std::size_t max_rank = 64;

  void* data = nullptr;
  DType dtype = DType::float32;
  bool read_only = false;
  Device device;
  std::int64_t size = 0;                  ///< The number of elements.
  std::span<const std::int64_t> shape;    ///< Empty: `size` elements in a row, matching any shape.
  std::span<const std::int64_t> strides;  ///< In elements. Empty: row-major with no gaps.

  TensorView() = default;

  template <class T, std::size_t Extent>
  TensorView(std::span<T, Extent> elements, Device device = {})
      : data(const_cast<std::remove_const_t<T>*>(elements.data())),
        dtype(dtype_of<std::remove_const_t<T>>()),
        read_only(std::is_const_v<T>),
        device(device),
        size(static_cast<std::int64_t>(elements.size())) {}

  /// The same memory under a shape, with `size` set to match.
  [[nodiscard]] TensorView with_shape(std::span<const std::int64_t> new_shape,
                                      std::span<const std::int64_t> new_strides = {}) const {
    TensorView view = *this;
    view.shape = new_shape;
    view.strides = new_strides;
    view.size = 1;
    for (const std::int64_t length : new_shape) {
      view.size *= length;
    }
    return view;
  }

  /// False for a default-constructed view, which stands for "none".
  [[nodiscard]] bool present() const { return data != nullptr || size != 0 || !shape.empty(); }
};

/// One floating-point number that is read where it lives, when the step runs there.
struct ScalarView {
  const void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
};

}  // namespace thalweg
