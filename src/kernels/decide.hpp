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

/// A `Control` as plain data.
struct Decision {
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
THALWEG_INLINE double sample(const Sampling& sampling) {
  double& steps = sampling.counts[0];
  double& samples = sampling.counts[1];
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

THALWEG_INLINE void decide(const Decision& decision, Verdict& verdict) {
  verdict.skip = decision.found_inf.data != nullptr && read(decision.found_inf) != 0;
  verdict.grad_factor = decision.grad_scale.data != nullptr ? 1 / read(decision.grad_scale) : 1;
  if (decision.norm_parts != nullptr) {
    double sum = 0;
    for (std::int32_t i = 0; i < decision.part_count; ++i) {
      sum += decision.norm_parts[i];
    }
    const double norm = ::sqrt(sum) * verdict.grad_factor;
    if (decision.max_grad_norm > 0) {
      verdict.skip = verdict.skip || !(norm <= std::numeric_limits<double>::max());
      verdict.grad_factor *= formats::smaller(decision.max_grad_norm / (norm + 1e-6), 1.0);
      *decision.skipped_in_a_row = verdict.skip ? *decision.skipped_in_a_row + 1 : 0;
    }
    if (decision.report != nullptr) {
      decision.report[1] = norm;
    }
  }
  if (verdict.skip && decision.report != nullptr) {
    decision.report[0] += 1;
  }
  if (decision.outcome != nullptr) {
    decision.outcome[0] = verdict.grad_factor;
    decision.outcome[1] = verdict.skip ? 1 : 0;
  }
  for (std::int32_t i = 0; i < decision.average_count; ++i) {
    verdict.sample_weight[i] = verdict.skip ? 0 : sample(decision.averages[i]);
  }
}

}  // namespace thalweg::core
