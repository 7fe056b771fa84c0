#pragma once

// Reads PyTorch's parameter groups.

#include <string_view>

#include "torch.hpp"

namespace thalweg::python {

/// The key for one of the rules' string constants, with a suffix. Both pointers must be to constants.
[[nodiscard]] nb::handle key_for(const char* name, const char* suffix = "");

/// The rule with this name and its default options.
[[nodiscard]] Rule rule_named(std::string_view name);

/// Reads and checks a group's options for parameters on one device. A tensor `lr` or beta that lives on that
/// GPU stays there; any other tensor is read now.
[[nodiscard]] Group read_group(const Rule& kind, nb::handle group, Device device, Viewer& viewer);

/// The options that all rules share.
struct SharedOptions {
  std::optional<double> max_grad_norm;
  bool narrow;  ///< state_bits is 8.
  bool differentiable;
};

[[nodiscard]] SharedOptions read_shared_options(nb::handle group);

/// Whether `state_bits=8` applies to a parameter of this shape. Short vectors are left out, because blocks
/// cannot follow a vector's shards, and a checkpoint should have the same keys however it is sharded.
[[nodiscard]] bool narrows(const TensorView& weight);

}  // namespace thalweg::python
