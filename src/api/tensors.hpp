#pragma once

// The tensors that the C++ front end holds on to: the caller's, and its own.

#include <cstddef>
#include <vector>

#include "cuda/memory.hpp"

namespace thalweg::api {

/// A view that keeps its own copy of the shape and the strides.
class Borrowed {
 public:
  Borrowed() = default;
  explicit Borrowed(const TensorView& view) { assign(view); }

  void assign(const TensorView& view);
  [[nodiscard]] TensorView view() const;

 private:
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
  cuda::Memory memory_{nullptr, nullptr};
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

}  // namespace thalweg::api
