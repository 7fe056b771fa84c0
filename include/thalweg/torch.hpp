#pragma once

// Steps libtorch's parameters. Only this header includes libtorch: the library itself does not link it.

#include <ATen/core/Tensor.h>

#include <stdexcept>
#include <string>
#include <unordered_set>
#include <vector>

#include "thalweg/optimizer.hpp"

namespace thalweg {

/// A view of a dense floating-point tensor on the CPU or a CUDA GPU. An undefined tensor gives an absent one.
[[nodiscard]] inline TensorView view_of(const at::Tensor& tensor) {
  TensorView view;
  if (!tensor.defined()) {
    return view;
  }
  const at::ScalarType type = tensor.scalar_type();
  const bool is_known =
      type == at::kDouble || type == at::kFloat || type == at::kBFloat16 || type == at::kHalf;
  if (!is_known || tensor.layout() != at::kStrided || tensor.is_neg() ||
      !(tensor.is_cpu() || tensor.is_cuda())) {
    throw std::invalid_argument("Thalweg steps dense floating-point tensors on the CPU or CUDA, not " +
                                tensor.toString());
  }
  view.data = tensor.data_ptr();
  view.dtype = type == at::kDouble  ? DType::float64
               : type == at::kFloat ? DType::float32
               : type == at::kHalf  ? DType::float16
                                    : DType::bfloat16;
  view.device = tensor.is_cuda() ? Device::cuda(static_cast<int>(tensor.get_device())) : Device{};
  return view.with_shape({tensor.sizes().data(), tensor.sizes().size()},
                         {tensor.strides().data(), tensor.strides().size()});
}

/// An `Optimizer` that reads each parameter's `.grad()` anew on every step, as libtorch's own do. Move and
/// cast the model before you add its parameters.
class TorchOptimizer : public Optimizer {
 public:
  /// `parameters` is a module's `named_parameters()`.
  template <class Named>
  TorchOptimizer(const Named& parameters, const Rule& rule, OptimizerOptions options = {})
      : Optimizer(rule, std::move(options)) {
    for (const auto& item : parameters) {
      add(item.key(), item.value());
    }
  }

  /// A parameter that is there already, under any name, is tied, and is left as it is.
  void add(const std::string& name, const at::Tensor& parameter, std::size_t group = 0) {
    if (added_.contains(parameter.unsafeGetTensorImpl())) {
      return;
    }
    Optimizer::add(name, view_of(parameter), {}, group);
    held_.push_back({name, parameter, parameter.data_ptr()});
    added_.insert(parameter.unsafeGetTensorImpl());
  }

  void zero_grad() {
    for (const Held& held : held_) {
      held.parameter.mutable_grad().reset();
    }
  }

  /// Throws std::invalid_argument, and changes nothing, if a parameter has moved since it was added.
  void step() {
    read_gradients();
    Optimizer::step();
    mark_written();
  }

  void step(const std::function<void()>& closure) {
    check_unmoved();
    Optimizer::step([&] {
      closure();
      read_gradients();
    });
    mark_written();
  }

 private:
  struct Held {
    std::string name;
    at::Tensor parameter;
    const void* data;
  };

  void check_unmoved() const {
    for (const Held& held : held_) {
      if (held.parameter.data_ptr() != held.data) {
        throw std::invalid_argument("parameter \"" + held.name +
                                    "\" has moved: make the optimizer after to()");
      }
    }
  }

  void read_gradients() {
    check_unmoved();
    for (const Held& held : held_) {
      set_grad(held.name, view_of(held.parameter.grad()));
    }
  }

  /// So that autograd refuses a graph that was made with the old weights.
  void mark_written() const {
    for (const Held& held : held_) {
      if (held.parameter.grad().defined()) {
        held.parameter.unsafeGetTensorImpl()->bump_version();
      }
    }
  }

  std::vector<Held> held_;
  std::unordered_set<const void*> added_;
};

}  // namespace thalweg
