#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace thalweg {

/// The most averages that may follow one step.
inline constexpr std::size_t max_averages = 16;

/// When and how a step adds a sample to one average.
struct Sampling {
  std::optional<double> decay{};  ///< In [0, 1], for an EMA. Without it all samples weigh the same.
  std::int64_t start = 0;         ///< Step i is sampled if i > start ...
  std::int64_t every = 1;         ///< ... and i − start is a multiple of this ...
  bool due = true;                ///< ... and this is set.
  bool forced = false;            ///< Take a sample whatever the count, and count no step.
  double* counts = nullptr;       ///< Steps seen, then samples taken. A skipped step changes neither.
  bool warmup = false;            ///< Sample n decays by no more than n / (n + 9).
  std::optional<double> power{};  ///< γ, in place of `decay`: sample n decays by (1 − 1/n)^(γ + 1).
};

/// Throws std::invalid_argument if an option is out of range.
void validate(const Sampling& sampling);

}  // namespace thalweg
