#include "plan/order.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "plan/message.hpp"

namespace thalweg::core {
namespace {

void check_sound(const TensorView& view, const char* name) {
  if (view.shape.size() > TensorView::max_rank) {
    refuse("the ", name, " has ", view.shape.size(), " dimensions; the limit is ", TensorView::max_rank);
  }
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    refuse("the ", name, " has ", view.shape.size(), " dimensions but ", view.strides.size(), " strides");
  }
  std::int64_t product = 1;
  bool impossible = view.size < 0;
  for (const std::int64_t length : view.shape) {
    impossible = impossible || length < 0 || __builtin_mul_overflow(product, length, &product);
  }
  if (impossible || (!view.shape.empty() && product != view.size)) {
    refuse("the ", name, " has shape ", shape_text(view), " but ", view.size, " elements");
  }
  check_address(view, name);
}

/// Whether each dimension steps past all that the finer ones cover, so that no element is met twice.
bool elements_are_distinct(const std::int64_t* geometry) {
  std::array<std::pair<std::int64_t, std::int64_t>, TensorView::max_rank> by_stride;
  const std::int64_t rank = geometry[0];
  for (std::int64_t d = 0; d < rank; ++d) {
    by_stride[d] = {std::abs(geometry[2 + 2 * d]), geometry[1 + 2 * d]};
  }
  std::sort(by_stride.begin(), by_stride.begin() + rank);
  std::int64_t reach = 0;
  for (std::int64_t d = 0; d < rank; ++d) {
    const auto [stride, length] = by_stride[d];
    if (stride <= reach) {
      return false;
    }
    reach += stride * (length - 1);
  }
  return true;
}

}  // namespace

bool is_row_major(const TensorView& view) {
  std::int64_t expected = 1;
  for (std::size_t d = view.strides.size(); d-- > 0;) {
    if (view.size != 0 && view.shape[d] != 1 && view.strides[d] != expected) {
      return false;
    }
    expected *= view.shape[d];
  }
  return true;
}

std::string shape_text(const TensorView& view) {
  if (view.shape.empty()) {
    return view.size == 1 ? "()" : message("(", view.size, ")");
  }
  std::string text = "(";
  for (const std::int64_t length : view.shape) {
    text += message(text.size() > 1 ? ", " : "", length);
  }
  return text + ")";
}

Extent extent_of(const Operand& operand, const std::int64_t* table, std::int64_t size) {
  std::int64_t low = 0;
  std::int64_t high = size - 1;
  if (operand.geometry != Operand::flat) {
    const std::int64_t* geometry = table + operand.geometry;
    high = 0;
    for (std::int64_t d = 0; d < geometry[0]; ++d) {
      const std::int64_t reach = (geometry[1 + 2 * d] - 1) * geometry[2 + 2 * d];
      (reach < 0 ? low : high) += reach;
    }
  }
  const auto address = reinterpret_cast<std::uintptr_t>(operand.data);
  const std::int64_t bytes = size_of(operand.dtype);
  return {address + static_cast<std::uintptr_t>(low * bytes),
          address + static_cast<std::uintptr_t>((high + 1) * bytes)};
}

void check_address(const TensorView& view, const char* name) {
  if (view.data == nullptr && view.size != 0) {
    refuse("the ", name, " has no memory: its pointer is null, or its storage was freed");
  }
  if ((reinterpret_cast<std::uintptr_t>(view.data) & static_cast<unsigned>(size_of(view.dtype) - 1)) != 0) {
    refuse("the ", name, " is not aligned to its ", view.dtype, " elements");
  }
}

void check_floating(const TensorView& view, const char* name) {
  if (!is_floating(view.dtype)) {
    refuse("the ", name, " is ", view.dtype, "; it must be float64, float32, bfloat16 or float16");
  }
}

bool partly_overlap(const Operand& a, const Operand& b, const std::int64_t* table, std::int64_t size) {
  const bool flat = a.geometry == Operand::flat;
  const bool same_order =
      flat == (b.geometry == Operand::flat) &&
      (flat ||
       std::equal(table + a.geometry, table + a.geometry + 1 + 2 * table[a.geometry], table + b.geometry));
  const bool same = a.data == b.data && a.dtype == b.dtype && same_order;
  return !same && extent_of(a, table, size).overlaps(extent_of(b, table, size));
}

ElementOrder::ElementOrder(const TensorView& lead, const char* lead_name, Order order,
                           std::vector<std::int64_t>& geometry)
    : lead_(lead), lead_name_(lead_name), geometry_(geometry) {
  check_sound(lead, lead_name);
  permuted_ = order == Order::memory && !is_row_major(lead);
  if (permuted_) {
    const std::span dimensions(inner_first_.data(), lead.shape.size());
    std::iota(dimensions.begin(), dimensions.end(), std::uint8_t{0});
    std::sort(dimensions.begin(), dimensions.end(), [&](std::uint8_t a, std::uint8_t b) {
      return std::pair(std::abs(lead.strides[a]), b) < std::pair(std::abs(lead.strides[b]), a);
    });
  }
}

void ElementOrder::check(const TensorView& view, const char* name, Access access) const {
  if (&view != &lead_) {
    check_sound(view, name);
    const bool both_shaped = !view.shape.empty() && !lead_.shape.empty();
    if (view.size != lead_.size || (both_shaped && !std::equal(view.shape.begin(), view.shape.end(),
                                                               lead_.shape.begin(), lead_.shape.end()))) {
      refuse("the ", name, " has shape ", shape_text(view), " but the ", lead_name_, " has ",
             shape_text(lead_));
    }
    if (view.device != lead_.device) {
      refuse("the ", name, " is on ", view.device, " but the ", lead_name_, " is on ", lead_.device);
    }
  }
  if (access == Access::write && view.read_only) {
    refuse("the ", name, " is read-only");
  }
}

Operand ElementOrder::operand(const TensorView& view, const char* name, Access access) {
  check(view, name, access);
  Operand result{view.data, Operand::flat, view.dtype};
  if (view.size <= 1 || (!permuted_ && is_row_major(view))) {
    return result;
  }

  const auto shape = permuted_ ? lead_.shape : view.shape;
  const std::size_t start = geometry_.size();
  geometry_.push_back(0);
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const std::size_t d = permuted_ ? inner_first_[i] : shape.size() - 1 - i;
    if (shape[d] == 1) {
      continue;
    }
    const auto inner = shape.subspan(d + 1);
    const std::int64_t stride = view.strides.empty() ? std::accumulate(inner.begin(), inner.end(),
                                                                       std::int64_t{1}, std::multiplies<>())
                                                     : view.strides[d];
    const std::size_t end = geometry_.size();
    if (geometry_[start] > 0 && stride == geometry_[end - 2] * geometry_[end - 1]) {
      geometry_[end - 2] *= shape[d];
    } else {
      geometry_.insert(geometry_.end(), {shape[d], stride});
      ++geometry_[start];
    }
  }
  if (geometry_[start] == 1 && geometry_.back() == 1) {
    geometry_.resize(start);
    return result;
  }
  if (access == Access::write && !elements_are_distinct(&geometry_[start])) {
    refuse("the ", name, " cannot be written: its strides may put several elements at one address");
  }
  result.geometry = static_cast<std::int32_t>(start);
  return result;
}

void* packed(const TensorView& view, const char* name, DType dtype, std::int64_t size, Device device,
             Access access) {
  check_sound(view, name);
  if (view.dtype != dtype || view.size != size || view.device != device || !is_row_major(view) ||
      (access == Access::write && view.read_only)) {
    refuse("the ", name, " must be ", size, access == Access::write ? " writable " : " ", dtype,
           " elements with no gaps on ", device, "; got shape ", shape_text(view), " of ", view.dtype, " on ",
           view.device);
  }
  return view.data;
}

}  // namespace thalweg::core
