#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/job.hpp"
#include "core/walk.hpp"

namespace thalweg::core {

/// One device's share of a step.
struct Plan {
  std::vector<Job> jobs;
  std::vector<std::size_t> sources;  ///< Each job's index among the parameters, for messages.
  std::vector<Accumulator> accumulators;
  std::vector<std::int64_t> geometry;
  /// Jobs run in waves, one after another, and these are the waves' ends. Jobs of one wave share no
  /// memory that any of them writes. Only parameters that overlap cause a second wave.
  std::vector<std::size_t> wave_ends;

  /// Empties the plan and keeps its capacity.
  void clear();

  /// Checks a parameter and adds its job. `group` is null for one that is only averaged.
  void add(const Parameter& parameter, std::size_t source, const Group* group);
};

/// Sorts a plan's jobs into waves.
class WaveSorter {
 public:
  /// Throws ParameterError if one parameter's own tensors overlap.
  void sort(Plan& plan);

 private:
  struct Use {
    Extent extent;
    std::uint32_t job;
    bool writes;
    bool flat;
    bool operator==(const Use&) const = default;
  };

  void list_uses(const Plan& plan);
  void find_entangled(std::size_t jobs);
  void check_own_overlaps(const Plan& plan) const;

  std::vector<Use> uses_;
  std::vector<Use> previous_uses_;  ///< Addresses seldom change, and comparing is cheaper than sorting.
  std::vector<Use> sorted_;
  std::vector<bool> entangled_;
};

}  // namespace thalweg::core
