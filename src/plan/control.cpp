#include "plan/message.hpp"
#include "thalweg/engine.hpp"

namespace thalweg {
namespace {

void check_scalar(const ScalarView& scalar, const char* name, Device device) {
  if (scalar.data != nullptr && (scalar.device != device || !is_floating(scalar.dtype))) {
    refuse(name, " is ", scalar.dtype, " on ", scalar.device, "; it must be floating-point and on ", device);
  }
}

}  // namespace

void validate(const Sampling& sampling) {
  if (sampling.decay && !rules::up_to_one.contains(*sampling.decay)) {
    refuse("decay is ", *sampling.decay, "; it must be in [0, 1]");
  }
  if (sampling.power && (sampling.decay || !(*sampling.power >= 0))) {
    refuse("power is ", *sampling.power, "; it must be 0 or more, and cannot be used with a decay");
  }
  if (sampling.start < 0) {
    refuse("start is ", sampling.start, "; it must be 0 or more");
  }
  if (sampling.every < 1) {
    refuse("every is ", sampling.every, "; it must be 1 or more");
  }
}

void validate(const Control& control) {
  if (control.max_grad_norm && !(*control.max_grad_norm > 0)) {
    refuse("max_grad_norm is ", *control.max_grad_norm, "; it must be in (0, inf]");
  }
  if (control.max_grad_norm && control.late_norm) {
    refuse("max_grad_norm needs the norm before the step, so it cannot go with late_norm");
  }
  check_scalar(control.grad_scale, "grad_scale", control.device);
  check_scalar(control.found_inf, "found_inf", control.device);
  if (control.averages.size() > Control::max_averages) {
    refuse(control.averages.size(), " averages follow one step; the limit is ", Control::max_averages);
  }
  for (const Sampling& sampling : control.averages) {
    validate(sampling);
    if (sampling.counts == nullptr) {
      refuse("an average has no counts");
    }
  }
}

}  // namespace thalweg
