#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <memory>

#include "thalweg/tensor.hpp"

namespace thalweg {

/// An Eigen matrix, array, map, block or transpose. It is known by its members, so Eigen is no dependency.
template <class M>
concept Matrix = requires(M& m) {
  *m.data();
  m.rows();
  m.cols();
  m.rowStride();
  m.colStride();
};

/// A tensor as `Optimizer` and `Average` take it: a `TensorView`, a span or an Eigen object.
///
/// A view, a span, a map or a block stands for its memory. An Eigen matrix or array stands for itself, as a
/// reference does, because `m = f()` gives it new memory: it may be assigned to, but not resized or
/// destroyed.
class TensorRef {
 public:
  TensorRef() = default;

  template <std::convertible_to<TensorView> View>
  TensorRef(const View& view) : view_(view) {}

  template <class T, std::size_t Extent>
  TensorRef(std::span<T, Extent> elements, Device device) : view_(elements, device) {}

  template <Matrix M>
  TensorRef(M&& matrix)  // NOLINT(bugprone-forwarding-reference-overload): the concept excludes TensorRef
      : view_(std::span(matrix.data(), static_cast<std::size_t>(matrix.rows() * matrix.cols()))),
        rank_(matrix.rows() == 1 || matrix.cols() == 1 ? 1 : 2),
        shape_{matrix.rows(), matrix.cols()},
        strides_{matrix.rowStride(), matrix.colStride()} {
    if (matrix.rows() == 1) {
      shape_ = {shape_[1], 1};
      strides_ = {strides_[1], 0};
    }
    using Object = std::remove_reference_t<M>;
    if constexpr (requires(std::remove_const_t<Object> & m) { m.conservativeResize(1, 1); }) {
      static_assert(std::is_lvalue_reference_v<M>, "this Eigen object is a temporary: give it a name first");
      owner_ = std::addressof(matrix);
      find_ = [](const void* owner) { return TensorRef(*static_cast<Object*>(const_cast<void*>(owner))); };
    }
  }

  /// The view is good for as long as this object lives. An Eigen object with one row or column is a vector.
  [[nodiscard]] TensorView view() const {
    return rank_ == 0 ? view_ : view_.with_borrowed_shape({shape_.data(), rank_}, {strides_.data(), rank_});
  }

  /// True for an Eigen object whose columns lie together. Its state is laid out likewise.
  [[nodiscard]] bool is_column_major() const { return rank_ == 2 && strides_[0] < strides_[1]; }

  [[nodiscard]] bool can_move() const { return owner_ != nullptr; }
  /// The same tensor, at the place and size that it has now.
  [[nodiscard]] TensorRef current() const { return can_move() ? find_(owner_) : *this; }

 private:
  TensorView view_;
  std::size_t rank_ = 0;  ///< Of an Eigen object.
  std::array<std::int64_t, 2> shape_{};
  std::array<std::int64_t, 2> strides_{};
  const void* owner_ = nullptr;
  TensorRef (*find_)(const void* owner) = nullptr;
};

}  // namespace thalweg
