// The gradient norm over all devices, and the decision that is made from it.

#include <algorithm>

#include "cuda/memory.hpp"
#include "engine/impl.hpp"

namespace thalweg {

void Engine::Impl::reserve_scratch() {
  home->backend->begin(execution);
  home->scratch = home->backend->scratch(2 * busy.size() + 2);
  for (DeviceContext* context : busy) {
    context->scratch = context->backend->scratch(2 * busy.size() + 2);
  }
}

/// Leaves each part's sum of squares, over all the loaded batches, in `norm_parts`.
void Engine::Impl::sum_squares(bool adds) const {
  const bool alone = busy.size() == 1 && busy[0] == home;
  for (std::size_t part = 0; part < norm_parts.size(); ++part) {
    const auto number = static_cast<std::int32_t>(part);
    if (alone) {
      home->backend->sum_squares(number, &norm_parts[part], adds);
      continue;
    }
    for (std::size_t i = 0; i < busy.size(); ++i) {
      busy[i]->backend->sum_squares(number, busy[i]->scratch.numbers + i, false);
    }
    for (std::size_t i = 0; i < busy.size(); ++i) {
      if (busy[i] != home) {
        cuda::copy(home->scratch.numbers + i, home->device, busy[i]->scratch.numbers + i, busy[i]->device,
                   sizeof(double), execution);
      }
    }
    home->backend->sum(home->scratch.numbers, busy.size(), &norm_parts[part], adds);
  }
}

/// Leaves the decision in the home device's scratch.
void Engine::Impl::decide(core::Moment moment) {
  const bool is_end = moment == core::Moment::end;
  core::DecisionInputs inputs;
  if (control.late_norm ? moment != core::Moment::beginning : control.max_grad_norm && !is_end) {
    if (control.exchange) {
      control.exchange();
    }
    inputs.norm_parts = norm_parts.data();
    inputs.part_count = static_cast<std::int32_t>(norm_parts.size());
    inputs.max_grad_norm = control.max_grad_norm.value_or(0);
  }
  inputs.moment = moment;
  inputs.grad_scale = control.grad_scale;
  inputs.found_inf = control.found_inf;
  inputs.report = control.report;
  inputs.outcome = control.outcome;
  inputs.skipped_in_a_row = home->scratch.skipped_in_a_row;
  inputs.average_count = static_cast<std::int32_t>(control.averages.size());
  std::copy(control.averages.begin(), control.averages.end(), inputs.averages.begin());
  home->backend->decide(inputs, home->scratch.decision);
}

void Engine::Impl::share_decision() const {
  for (const DeviceContext* other : busy) {
    if (other != home) {
      cuda::copy(other->scratch.decision, other->device, home->scratch.decision, home->device,
                 sizeof(core::StepDecision), execution);
    }
  }
}

std::optional<std::uint32_t> Engine::bad_gradient() const {
  for (const Impl::DeviceContext& context : impl_->contexts) {
    const volatile std::int64_t* found = context.scratch.bad_gradient;
    if (const std::int64_t number = found != nullptr ? *found : 0; number > 0) {
      return number - 1;
    }
  }
  return std::nullopt;
}

}  // namespace thalweg
