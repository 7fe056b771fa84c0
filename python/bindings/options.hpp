#pragma once

// Reads PyTorch's parameter groups.

#include <string_view>

#include "torch.hpp"

namespace thalweg::python {

/// The version of what we add to PyTorch's state dict. Each group holds it, as `thalweg_format`.
inline constexpr int state_format_version = 2;

/// The rule of this name, or of the one under the group's key "thalweg_rule", with its default options.
[[nodiscard]] Rule rule_of(nb::handle group, nb::handle name);

/// Reads and checks a group's options for parameters on one device. A tensor `lr` or beta that lives on that
/// GPU stays there; any other tensor is read now.
[[nodiscard]] Group read_group(const Rule& kind, nb::handle group, Device device, Viewer& viewer);

/// The options that all rules share.
struct SharedOptions {
  std::optional<double> max_grad_norm;
  bool eight_bits;
  bool master_weights;
  bool differentiable;
  bool other_version;  ///< Its state came from a pickle, or was otherwise not loaded by us.
};

[[nodiscard]] SharedOptions read_shared_options(nb::handle group);

}  // namespace thalweg::python
