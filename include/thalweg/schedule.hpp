#pragma once

#include <cstdint>
#include <functional>

namespace thalweg {

/// Gives the learning rate for step i, from 1. Skipped steps count, as they do for a PyTorch scheduler.
/// The schedules here throw std::invalid_argument when called if a field is out of range.
using Schedule = std::function<double(std::int64_t step)>;

struct Constant {
  double lr;

  double operator()(std::int64_t step) const;
};

/// `from` on step 1, then in a straight line to `to`, which holds once `steps` steps have been taken.
struct Linear {
  double from;
  double to = 0;
  std::int64_t steps;

  double operator()(std::int64_t step) const;
};

/// Like `Linear`, along half a cosine.
struct Cosine {
  double from;
  double to = 0;
  std::int64_t steps;

  double operator()(std::int64_t step) const;
};

/// Rises in a straight line to the first rate of `then`, which it reaches on step `steps`. `then` starts on
/// the step after.
struct WarmUp {
  std::int64_t steps;
  Schedule then;

  double operator()(std::int64_t step) const;
};

/// The cyclic rate of Izmailov et al. (2018): it falls from just under `high` to `low` in `cycle` steps.
struct Sawtooth {
  double high;
  double low;
  std::int64_t cycle;

  double operator()(std::int64_t step) const;
  [[nodiscard]] bool is_low_point(std::int64_t step) const;
};

}  // namespace thalweg
