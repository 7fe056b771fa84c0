#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "thalweg/scalar.hpp"

namespace thalweg {

/// Somebody else's tensor. It does not own the elements, and `data` needs only the alignment of one element.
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

  /// The same memory under a shape, with `size` set to match. The view keeps a copy of both arrays.
  [[nodiscard]] TensorView with_shape(std::span<const std::int64_t> new_shape,
                                      std::span<const std::int64_t> new_strides = {}) const {
    const auto both = std::make_shared<std::vector<std::int64_t>>(new_shape.begin(), new_shape.end());
    both->insert(both->end(), new_strides.begin(), new_strides.end());
    const std::span<const std::int64_t> all(*both);
    TensorView view = with_borrowed_shape(all.first(new_shape.size()), all.subspan(new_shape.size()));
    view.extents_ = both;
    return view;
  }

  /// Likewise with no allocation. The arrays must outlive the view.
  [[nodiscard]] TensorView with_borrowed_shape(std::span<const std::int64_t> new_shape,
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

 private:
  std::shared_ptr<const std::vector<std::int64_t>> extents_;
};

}  // namespace thalweg
