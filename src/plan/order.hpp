#pragma once

// Turns views into operands: checks them, and puts their elements into one common order.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/job.hpp"
#include "thalweg/engine.hpp"

namespace thalweg::core {

/// The addresses from a tensor's first byte to just past its last.
struct Extent {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  [[nodiscard]] bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
  bool operator==(const Extent&) const = default;
};

[[nodiscard]] Extent extent_of(const Operand& operand, const std::int64_t* table, std::int64_t size);

/// Whether two operands' extents meet although they are not one and the same tensor.
[[nodiscard]] bool partly_overlap(const Operand& a, const Operand& b, const std::int64_t* table,
                                  std::int64_t size);

[[nodiscard]] bool is_row_major(const TensorView& view);

[[nodiscard]] std::string shape_text(const TensorView& view);

void check_floating(const TensorView& view, const char* name);

/// Throws if the view has no memory or is misaligned.
void check_address(const TensorView& view, const char* name);

enum class Access : std::uint8_t { read, write };

enum class Order : std::uint8_t {
  memory,   ///< As they lie in the leading tensor, which is fastest.
  logical,  ///< Row-major, for work that depends on an element's position.
};

/// An order in which to visit the elements of several tensors of one shape.
class ElementOrder {
 public:
  /// The names say which tensor a message is about. Strided operands add to `geometry`.
  ElementOrder(const TensorView& lead, const char* lead_name, Order order,
               std::vector<std::int64_t>& geometry);

  /// Throws std::invalid_argument unless the view is sound and has the leading tensor's shape and device.
  [[nodiscard]] Operand operand(const TensorView& view, const char* name, Access access);

 private:
  void check(const TensorView& view, const char* name, Access access) const;

  const TensorView& lead_;
  const char* lead_name_;
  std::vector<std::int64_t>& geometry_;
  bool permuted_ = false;
  std::array<std::uint8_t, TensorView::max_rank> inner_first_;  ///< Set only if `permuted_`.
};

/// The address of a view that must hold exactly `size` elements of one dtype, with no gaps.
[[nodiscard]] void* packed(const TensorView& view, const char* name, DType dtype, std::int64_t size,
                           Device device, Access access);

}  // namespace thalweg::core
