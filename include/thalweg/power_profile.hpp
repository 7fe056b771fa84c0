#pragma once

// The power-function EMA of Karras et al. 2024 (arXiv 2312.02696). At step t it weighs step s by (s/t)^γ, so
// its length grows with the run. Snapshots of it can be combined, after training, into one of any length.

#include <cstddef>
#include <span>
#include <vector>

namespace thalweg {

/// γ for a profile whose standard deviation is `sigma_rel` times the run's length. Throws
/// std::invalid_argument unless that is from 0.0001 to 0.2887, where all steps weigh the same.
[[nodiscard]] double power_exponent(double sigma_rel);

/// A power EMA as it stood at some time.
struct Snapshot {
  double steps = 0;  ///< Its samples, times its `every`.
  double sigma_rel = 0;
};

struct PostHoc {
  static constexpr std::size_t max_snapshots = 2000;

  std::vector<double> coefficients;  ///< One for each snapshot. They sum to 1, and some may be negative.
  double error = 0;  ///< How far their profile is from the wanted one, as a share of its norm.
};

/// The combination of one run's snapshots that is nearest to an EMA with this `sigma_rel`, at the time of the
/// last. A snapshot that adds nothing to the others, such as a repeat, gets 0. Pass it to `Engine::combine`.
[[nodiscard]] PostHoc post_hoc(std::span<const Snapshot> snapshots, double sigma_rel);

}  // namespace thalweg
