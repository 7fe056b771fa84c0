#pragma once

// Reads PyTorch's parameter groups.

#include <string_view>

#include "torch.hpp"

namespace thalweg::python {

/// The version of what we add to PyTorch's state dict. Each group holds it, as `thalweg_format`.
/// Version 3 is the same, but for that key, which is then a pair of 3 and the seed of the rounding noise.
inline constexpr int state_format_version = 2;

/// One of Python's rule objects. See `Rule` in _engine/step.py.
struct RuleObject {
  explicit RuleObject(nb::handle object);

  nb::handle source;
  Rule kind;            ///< With its default options.
  bool is_tensor_code;  ///< Then the engine only commits its updates.
  bool decays = false;  ///< Whether that applies the group's `weight_decay`.
  nb::object defaults;  ///< For the options that a group lacks.
};

/// Reads and checks a group's options for parameters on one device. A tensor `lr` or beta that lives on that
/// GPU stays there; any other tensor is read now.
[[nodiscard]] Group read_group(const RuleObject& rule, nb::handle group, Device device, Viewer& viewer);

/// The options that all rules share.
struct SharedOptions {
  std::optional<double> max_grad_norm;
  bool eight_bits;
  bool master_weights;
  bool differentiable;
  std::uint32_t seed;
  bool other_version;  ///< Its state came from a pickle, or was otherwise not loaded by us.
};

[[nodiscard]] SharedOptions read_shared_options(nb::handle group);

}  // namespace thalweg::python
