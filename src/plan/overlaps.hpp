#pragma once

#include <span>
#include <vector>

#include "plan/task.hpp"

namespace thalweg::core {

/// Finds the tasks that share memory, and so cannot run side by side.
class Overlaps {
 public:
  /// Sets each task's `aliased` and `repeated`. Throws ParameterError if one's own tensors overlap.
  void find(std::span<Task> tasks);

  /// Whether what `find` set still holds, now that this task's gradient has moved. It takes a binary search.
  [[nodiscard]] bool hold_for(const Task& task) const;

 private:
  struct Use {
    Extent extent;
    std::uint32_t task;
    bool writes;
    bool flat;
    bool is_gradient;
  };

  void list_uses(const Task& task, std::uint32_t index);
  static void check_own(std::span<const Use> uses);

  std::vector<Use> uses_;
  std::vector<Extent> taken_;  ///< All memory but the gradients', merged and in order.
  bool gradients_are_apart_ = true;
};

}  // namespace thalweg::core
