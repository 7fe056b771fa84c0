#pragma once

// The decisions that are made once a step: whether to skip it, how to scale its gradients, and which
// averages take a sample. They run on the device that holds their inputs, so that nothing waits for it.

#include <cmath>

#include "formats/half.hpp"
#include "kernels/job.hpp"

namespace thalweg::core {

THALWEG_INLINE double read(const ScalarView& scalar) {
  switch (scalar.dtype) {
    case DType::float64:
      return *static_cast<const double*>(scalar.data);
    case DType::bfloat16:
      return formats::widen<formats::Bf16>(*static_cast<const std::uint16_t*>(scalar.data));
    case DType::float16:
      return formats::widen<formats::Fp16>(*static_cast<const std::uint16_t*>(scalar.data));
    default:
      return *static_cast<const float*>(scalar.data);
  }
}

/// A step in pieces is decided at its beginning. Its averages count it at its end.
enum class Moment : std::uint8_t { whole, beginning, end };

/// A `Control` as plain data.
struct DecisionInputs {
  Moment moment = Moment::whole;
  const double* norm_parts = nullptr;  ///< Null if the norm is not wanted.
  std::int32_t part_count = 0;
  std::int32_t average_count = 0;
  double max_grad_norm = 0;  ///< 0: the norm is only reported.
  ScalarView grad_scale;
  ScalarView found_inf;
  double* report = nullptr;
  double* outcome = nullptr;
  std::int64_t* skipped_in_a_row = nullptr;  ///< Counted only with clipping.
  std::array<Sampling, max_averages> averages;
};

/// Counts a step, and returns the share that its weights get in the average.
THALWEG_INLINE double sample(const Sampling& sampling, double& steps, double& samples) {
  if (!sampling.forced) {
    steps += 1;
    const std::int64_t since = static_cast<std::int64_t>(steps) - sampling.start;
    if (!sampling.due || since <= 0 || since % sampling.every != 0) {
      return 0;
    }
  }
  samples += 1;
  if (sampling.power) {
    return 1 - ::pow(1 - 1 / samples, *sampling.power + 1);
  }
  if (!sampling.decay || samples == 1) {
    return 1 / samples;
  }
  return 1 - formats::smaller(*sampling.decay, sampling.warmup ? samples / (samples + 9) : 1);
}

THALWEG_INLINE void decide(const DecisionInputs& inputs, StepDecision& decision) {
  const bool is_new = inputs.moment != Moment::end;
  if (is_new) {
    decision.skip = inputs.found_inf.data != nullptr && read(inputs.found_inf) != 0;
    decision.grad_factor = inputs.grad_scale.data != nullptr ? 1 / read(inputs.grad_scale) : 1;
  }
  if (inputs.norm_parts != nullptr) {
    double sum = 0;
    for (std::int32_t i = 0; i < inputs.part_count; ++i) {
      sum += inputs.norm_parts[i];
    }
    const double norm = ::sqrt(sum) * decision.grad_factor;
    if (inputs.max_grad_norm > 0) {
      decision.skip = decision.skip || !(norm <= std::numeric_limits<double>::max());
      decision.grad_factor *= formats::smaller(inputs.max_grad_norm / (norm + 1e-6), 1.0);
      *inputs.skipped_in_a_row = decision.skip ? *inputs.skipped_in_a_row + 1 : 0;
    }
    if (inputs.report != nullptr) {
      inputs.report[1] = norm;
    }
  }
  if (is_new && decision.skip && inputs.report != nullptr) {
    inputs.report[0] += 1;
  }
  if (inputs.outcome != nullptr) {
    inputs.outcome[0] = decision.grad_factor;
    inputs.outcome[1] = decision.skip ? 1 : 0;
  }
  for (std::int32_t i = 0; i < inputs.average_count; ++i) {
    double* const counts = inputs.averages[i].counts;
    double steps = counts != nullptr ? counts[0] : 0;
    double samples = counts != nullptr ? counts[1] : 0;
    decision.sample_weight[i] = decision.skip ? 0 : sample(inputs.averages[i], steps, samples);
    if (inputs.moment != Moment::beginning) {
      counts[0] = steps;
      counts[1] = samples;
    }
  }
}

}  // namespace thalweg::core
