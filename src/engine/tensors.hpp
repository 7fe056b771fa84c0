#pragma once

// The tensors that the C++ front end holds on to: the caller's, and its own.

#include <cstddef>
#include <string_view>
#include <vector>

#include "cuda/memory.hpp"
#include "thalweg/tensor_ref.hpp"

namespace thalweg::core {

/// The caller's tensor, with our own copy of the shape and the strides. A column-major weight, and all that
/// goes with it, is seen transposed, so that it and its row-major state are both walked flat.
class Borrowed {
 public:
  Borrowed() = default;
  explicit Borrowed(const TensorRef& tensor) { assign(tensor, tensor.is_column_major()); }
  /// A tensor that goes with `weight`.
  Borrowed(const TensorRef& tensor, const Borrowed& weight) { assign(tensor, weight.transposed_); }

  void assign(const TensorRef& tensor, bool transposed = false);
  /// Throws if it is an Eigen object that has been resized.
  [[nodiscard]] TensorView view() const;
  [[nodiscard]] bool transposed() const { return transposed_; }
  [[nodiscard]] bool can_move() const { return source_.can_move(); }
  /// Throws unless `other` has its shape and device, and speaks of both as the caller sees them.
  void check_matches(const TensorRef& other, const char* name) const;

 private:
  TensorRef source_;  ///< Unless it can move, the shape and the strides in it are not ours to read.
  bool transposed_ = false;
  TensorView view_;
  std::vector<std::int64_t> shape_;
  std::vector<std::int64_t> strides_;
};

/// Memory of our own for one tensor with no gaps. Default-constructed, it is absent.
class Owned {
 public:
  Owned() = default;
  /// Zeros in row-major order, with the size, shape and device of `like`.
  Owned(const TensorView& like, DType dtype, const Execution& execution,
        cuda::Residence residence = cuda::Residence::device);
  /// A float64 vector.
  Owned(std::span<const double> numbers, Device device, const Execution& execution);

  [[nodiscard]] TensorView view() const { return view_.view(); }
  [[nodiscard]] bool present() const { return memory_ != nullptr; }
  [[nodiscard]] double* numbers() const { return static_cast<double*>(memory_.get()); }
  [[nodiscard]] std::size_t bytes() const;

  /// Copy all the bytes to and from the CPU.
  void read(void* to, const Execution& execution) const;
  void write(const void* from, const Execution& execution);

  /// One entry of a float64 vector.
  [[nodiscard]] double number(std::size_t index, const Execution& execution) const;
  [[nodiscard]] Owned on_cpu(const Execution& execution) const;

 private:
  cuda::Memory memory_;
  Borrowed view_;
};

/// A view of `size` elements on a device with no memory behind it, to pass as `like`.
[[nodiscard]] TensorView vector_of(std::int64_t size, Device device);

/// to = from, rounded to its dtype.
void assign(Engine& engine, const TensorView& to, const TensorView& from, const Execution& execution);

/// Runs `use` and then `restore`, which also runs if `use` throws.
template <class Use, class Restore>
void use_then_restore(const Use& use, const Restore& restore) {
  try {
    use();
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

/// Calls `action`, and puts a parameter's name in front of any std::invalid_argument that it throws.
template <class Action>
decltype(auto) naming(std::string_view name, const Action& action) {
  try {
    return action();
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument("parameter \"" + std::string(name) + "\": " + error.what());
  }
}

}  // namespace thalweg::core
