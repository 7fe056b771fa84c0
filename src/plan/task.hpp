#pragma once

#include <vector>

#include "kernels/reduction.hpp"
#include "plan/order.hpp"

namespace thalweg::core {

/// One parameter's job, with tables of its own.
struct Task {
  bool present = false;
  bool aliased = false;       ///< It shares written memory with another task.
  bool repeated = false;      ///< An earlier task is the very same parameter.
  bool takes_update = false;  ///< See `Group::takes_updates`.
  Device device;
  Job job;
  Reduction reduction;  ///< If the job has one.
  std::vector<std::int64_t> geometry;
  std::vector<Accumulator> accumulators;

  /// Checks a parameter and makes its job. `group` is null for one that is only averaged.
  void plan(const Parameter& parameter, const Group* group);

  [[nodiscard]] bool is_stepped() const { return present && job.rule != Job::no_rule; }
};

}  // namespace thalweg::core
