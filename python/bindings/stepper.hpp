#pragma once

#include "options.hpp"

namespace thalweg::python {

/// Walks an optimizer's groups and state, and steps them. Everything is read again on each step, since
/// PyTorch moves and replaces tensors with no signal. `_core.pyi` documents the arguments.
class Stepper {
 public:
  /// Returns (parameters to hand over, tensors that will be written, first CUDA device or -1, whether it
  /// clips).
  nb::tuple prepare(std::string_view rule, const nb::list& groups, const nb::dict& state,
                    const nb::list& averages, nb::handle host);
  void step(nb::handle report, nb::handle grad_scale, nb::handle found_inf, const nb::list& averages,
            nb::handle norm_parts, nb::handle exchange);
  /// Lets go of the tensors, so that gradients can be freed.
  void release();

 private:
  struct Walk;

  Engine engine_;
  Viewer viewer_;
  std::vector<Group> groups_;
  std::vector<Parameter> parameters_;
  std::vector<nb::object> sources_;  ///< The Python object of each parameter.
  std::vector<TensorView> accumulators_;
  std::vector<Sampling> samplings_;
  std::optional<double> max_grad_norm_;
};

}  // namespace thalweg::python
