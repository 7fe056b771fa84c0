#pragma once

// Reads PyTorch tensors through DLPack's C exchange table, with no link to libtorch.

#include <nanobind/nanobind.h>

#include <deque>
#include <optional>
#include <vector>

#include "thalweg/engine.hpp"
#include "trail.hpp"

namespace thalweg::python {

namespace nb = nanobind;

/// A string that is made once, for fast look-ups. It is never freed.
[[nodiscard]] nb::handle interned(const char* text);

/// The same for a string constant, found by its address.
[[nodiscard]] nb::handle key_for(const char* name);

/// dict[key], or a null handle.
[[nodiscard]] nb::handle find(nb::handle dict, nb::handle key);

/// PyTorch's thread count, current CUDA streams and CUDA allocator.
[[nodiscard]] Execution torch_execution();

/// What sort of object a tensor is.
enum class Kind : std::uint8_t {
  plain,    ///< Its memory is what it appears to be.
  sharded,  ///< A DTensor.
  foreign,  ///< Anything else.
};

/// A subclass is plain if it leaves PyTorch's operations alone.
[[nodiscard]] Kind kind_of_type(nb::handle type);

/// A tensor as the engine sees it. A complex one has a last dimension of 2 added.
struct Viewed {
  TensorView view;
  bool complex = false;
};

/// A hash of all that is added to it, in order.
class Digest {
 public:
  void add(std::int64_t number) {
    value_ = (value_ ^ static_cast<std::uint64_t>(number)) * 0x9e3779b97f4a7c15U;
    value_ ^= value_ >> 32;
  }
  void add(const void* address) { add(reinterpret_cast<std::intptr_t>(address)); }

  [[nodiscard]] std::uint64_t value() const { return value_; }

 private:
  std::uint64_t value_ = 1;
};

/// Makes views, and keeps alive all that they point to.
class Viewer {
 public:
  [[nodiscard]] Kind kind_of(nb::handle tensor);

  /// Nothing for what the engine cannot address: sparse and foreign tensors, other devices and dtypes.
  /// A DTensor gives its local shard. `form` gets any object's type, and any dense tensor's dtype, device,
  /// shape and strides.
  [[nodiscard]] std::optional<Viewed> try_view(nb::handle tensor, Digest* form = nullptr);

  /// Throws where `try_view` gives nothing, and for a lazily negated or conjugated tensor.
  [[nodiscard]] TensorView view(nb::handle tensor, const char* name);

  /// An absent scalar for None.
  [[nodiscard]] ScalarView scalar(nb::handle tensor, const char* name);

  /// The elements of a float64 vector of this length.
  [[nodiscard]] double* numbers(nb::handle tensor, const char* name, std::int64_t size, Device device);

  void release();

 private:
  Trail trail_;
  std::vector<nb::object> alive_;
  std::deque<std::vector<std::int64_t>> shapes_;
  std::vector<std::pair<nb::object, Kind>> kinds_;
};

/// Kernels reach pinned memory at the same address. If the view is of that, this puts it on their GPU.
void reach(TensorView& view, nb::handle tensor, Device gpu);

/// A tensor over a float32 or float64 vector's memory, which it does not keep alive.
[[nodiscard]] nb::object borrowed_vector(const TensorView& view);

/// The shard inside a DTensor.
[[nodiscard]] nb::object local_of(nb::handle sharded);

/// A DTensor's mesh and placements.
[[nodiscard]] nb::object spec_of(nb::handle sharded);

/// Whether the tensor's values are not those in its memory, which DLPack does not say.
[[nodiscard]] bool has_lazy_sign(nb::handle tensor, bool complex);

}  // namespace thalweg::python
