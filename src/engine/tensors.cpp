#include "engine/tensors.hpp"

#include <algorithm>
#include <cstring>
#include <new>

#include "plan/message.hpp"
#include "plan/order.hpp"

namespace thalweg::core {
namespace {

constexpr std::align_val_t cache_line{64};

void copy(void* to, Device to_device, const void* from, Device from_device, std::size_t bytes,
          const Execution& execution) {
  if (bytes == 0) {
    return;
  }
  if (to_device.is_cuda() || from_device.is_cuda()) {
    cuda::copy(to, to_device, from, from_device, bytes, execution);
  } else {
    std::memcpy(to, from, bytes);
  }
}

bool same_shape(const TensorView& a, const TensorView& b) {
  return std::equal(a.shape.begin(), a.shape.end(), b.shape.begin(), b.shape.end());
}

}  // namespace

void Borrowed::assign(const TensorRef& tensor, bool transposed) {
  source_ = tensor;
  transposed_ = transposed;
  view_ = tensor.view();
  shape_.assign(view_.shape.begin(), view_.shape.end());
  strides_.assign(view_.strides.begin(), view_.strides.end());
  if (transposed && shape_.size() == 2) {
    if (strides_.empty()) {
      strides_ = {shape_[1], 1};
    }
    std::reverse(shape_.begin(), shape_.end());
    std::reverse(strides_.begin(), strides_.end());
  }
}

void Borrowed::check_matches(const TensorRef& other, const char* name) const {
  std::vector<std::int64_t> geometry;
  const TensorView own = transposed_ ? source_.view() : view();
  static_cast<void>(core::ElementOrder(own, "weight", core::Order::logical, geometry)
                        .operand(other.view(), name, core::Access::read));
}

TensorView Borrowed::view() const {
  TensorView view = view_;
  view.shape = shape_;
  view.strides = strides_;
  if (can_move()) {
    const TensorRef now = source_.current();
    if (!same_shape(now.view(), source_.view())) {
      refuse("an Eigen object has been resized from ", core::shape_text(source_.view()), " to ",
             core::shape_text(now.view()));
    }
    view.data = now.view().data;
  }
  return view;
}

Owned::Owned(const TensorView& like, DType dtype, const Execution& execution, cuda::Residence residence) {
  const auto size = static_cast<std::size_t>(std::max<std::int64_t>(like.size, 1)) * size_of(dtype);
  if (like.device.is_cuda()) {
    memory_ = cuda::allocate(like.device.index, size, residence);
    copy(memory_.get(), like.device, std::vector<std::byte>(size).data(), {}, size, execution);
  } else {
    memory_ = {::operator new(size, cache_line), [](void* memory) { ::operator delete(memory, cache_line); }};
    std::memset(memory_.get(), 0, size);
  }
  TensorView view = like;
  view.data = memory_.get();
  view.dtype = dtype;
  view.read_only = false;
  view.strides = {};
  view_.assign(view);
}

Owned::Owned(std::span<const double> numbers, Device device, const Execution& execution)
    : Owned(TensorView(numbers, device), DType::float64, execution) {
  write(numbers.data(), execution);
}

std::size_t Owned::bytes() const { return static_cast<std::size_t>(view().size) * size_of(view().dtype); }

void Owned::read(void* to, const Execution& execution) const {
  copy(to, {}, memory_.get(), view().device, bytes(), execution);
}

void Owned::write(const void* from, const Execution& execution) {
  copy(memory_.get(), view().device, from, {}, bytes(), execution);
}

double Owned::number(std::size_t index, const Execution& execution) const {
  double value = 0;
  copy(&value, {}, numbers() + index, view().device, sizeof value, execution);
  return value;
}

Owned Owned::on_cpu(const Execution& execution) const {
  if (!present()) {
    return {};
  }
  TensorView like = view();
  like.device = {};
  Owned result(like, like.dtype, execution);
  read(result.memory_.get(), execution);
  return result;
}

TensorView vector_of(std::int64_t size, Device device) {
  TensorView view;
  view.size = size;
  view.device = device;
  return view;
}

void assign(Engine& engine, const TensorView& to, const TensorView& from, const Execution& execution) {
  constexpr double one = 1;
  engine.combine({&from, 1}, {&one, 1}, to, execution);
}

}  // namespace thalweg::core
