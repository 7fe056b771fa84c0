#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "plan/overlaps.hpp"

namespace thalweg::core {

/// Jobs for one device, with the tables that they index into.
struct Batch {
  std::vector<Job> jobs;
  std::vector<Accumulator> accumulators;
  std::vector<std::int64_t> geometry;
  std::vector<Reduction> reductions;
  /// Jobs run in waves, one after another, and these are the waves' ends. Jobs of one wave share no
  /// memory that any of them writes. Only parameters that overlap cause a second wave. Jobs after the last
  /// wave count in the norm, and do not run.
  std::vector<std::size_t> wave_ends;

  /// Empties it and keeps its capacity.
  void clear();
  /// Appends a copy of a task's job to the open wave, and returns it.
  Job& add(const Task& task);
  void end_wave();
};

/// What the engine remembers of its parameters from one step to the next.
class Plan {
 public:
  /// Checks and plans each parameter that differs from the last call's. Returns whether any address or plan
  /// has changed. Throws ParameterError.
  bool update(std::span<const Group> groups, std::span<const int> forms,
              std::span<const Parameter> parameters);

  /// One for each parameter.
  [[nodiscard]] std::span<const Task> tasks() const { return tasks_; }

 private:
  enum class Change : std::uint8_t { none, gradient_moved, planned };

  Change update(std::size_t index, const Parameter& parameter, const Group* group, int form);

  std::vector<Task> tasks_;
  /// For each task, all that it was made from except the gradient's address.
  std::vector<std::vector<std::int64_t>> sources_;
  Overlaps overlaps_;
  bool overlaps_known_ = false;
};

}  // namespace thalweg::core
