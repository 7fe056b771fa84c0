#include "plan/overlaps.hpp"

#include <algorithm>
#include <set>
#include <tuple>

namespace thalweg::core {

void Overlaps::list_uses(const Task& task, std::uint32_t index) {
  const Job& job = task.job;
  const std::size_t first = uses_.size();
  const auto use = [&](const Operand& operand, std::int64_t size, bool writes) {
    if (operand.data != nullptr && size > 0) {
      uses_.push_back({extent_of(operand, task.geometry.data(), size), index, writes,
                       operand.geometry == Operand::flat, &operand == &job.grad});
    }
  };
  const std::int64_t size = size_of(job);
  use(job.weight, size, task.is_stepped());
  // Each element's gradient is read before its weight is written, so the two may be one tensor.
  if (job.grad.data != job.weight.data || partly_overlap(job.grad, job.weight, task.geometry.data(), size)) {
    use(job.grad, size, false);
  }
  use(job.remainder, size, task.is_stepped());
  for (std::size_t i = 0; i < max_states; ++i) {
    use(job.state[i], size, true);
    use({job.scales[i]}, block_count(job), true);
  }
  const Reduction& reduction = task.reduction;
  const std::int64_t samples = reduction.slice > 0 ? divide_up(size, reduction.slice) : 0;
  const DType working = working_dtype(job.weight.dtype);
  use({reduction.summaries[0], Operand::flat, working}, job.factored ? reduction.all_rows() : samples, true);
  use({reduction.summaries[1], Operand::flat, working}, job.factored ? reduction.all_columns() : samples,
      true);
  use({job.step, Operand::flat, DType::float64}, 1, true);
  use({job.product, Operand::flat, DType::float64}, 1, true);
  for (const Accumulator& accumulator : task.accumulators) {
    use(accumulator.operand, size, true);
  }
  check_own(std::span(uses_).subspan(first));
}

/// Strided tensors may interleave, like the columns of one matrix, so for them only a shared start is sure
/// to be a clash.
void Overlaps::check_own(std::span<const Use> uses) {
  for (auto a = uses.begin(); a != uses.end(); ++a) {
    for (auto b = a + 1; b != uses.end(); ++b) {
      const bool clash =
          a->flat && b->flat ? a->extent.overlaps(b->extent) : a->extent.begin == b->extent.begin;
      if (clash && (a->writes || b->writes)) {
        throw ParameterError(a->task, "two of its tensors (weight, gradient, state) share memory");
      }
    }
  }
}

void Overlaps::find(std::span<Task> tasks) {
  uses_.clear();
  for (std::uint32_t i = 0; i < tasks.size(); ++i) {
    tasks[i].aliased = tasks[i].repeated = false;
    list_uses(tasks[i], i);
  }
  std::ranges::sort(uses_, {}, [](const Use& use) { return use.extent.begin; });

  // Every task with a tensor in a run of overlapping extents is aliased, if any of the run is written.
  gradients_are_apart_ = true;
  for (std::size_t first = 0, last = 0; first < uses_.size(); first = last) {
    std::uintptr_t end = uses_[first].extent.end;
    bool written = false;
    for (; last < uses_.size() && uses_[last].extent.begin < end; ++last) {
      end = std::max(end, uses_[last].extent.end);
      written = written || uses_[last].writes;
    }
    for (std::size_t i = first; written && last - first > 1 && i < last; ++i) {
      tasks[uses_[i].task].aliased = true;
      gradients_are_apart_ = gradients_are_apart_ && !uses_[i].is_gradient;
    }
  }

  taken_.clear();
  for (const Use& use : uses_) {
    if (use.is_gradient) {
      continue;
    }
    if (taken_.empty() || use.extent.begin > taken_.back().end) {
      taken_.push_back(use.extent);
    }
    taken_.back().end = std::max(taken_.back().end, use.extent.end);
  }

  std::set<std::tuple<const void*, const void*, const void*>> seen;
  for (Task& task : tasks) {
    if (task.aliased && task.is_stepped()) {
      task.repeated = !seen.emplace(task.job.weight.data, task.job.grad.data, task.job.step).second;
      if (task.repeated && task.job.reduction != Job::no_reduction) {
        throw ParameterError(&task - tasks.data(),
                             "it is listed twice, which its rule's sums cannot allow for");
      }
    }
  }
}

bool Overlaps::hold_for(const Task& task) const {
  const Extent gradient = extent_of(task.job.grad, task.geometry.data(), size_of(task.job));
  const auto next = std::ranges::upper_bound(taken_, gradient.begin, {}, &Extent::end);
  return gradients_are_apart_ && !task.aliased && (next == taken_.end() || !next->overlaps(gradient));
}

}  // namespace thalweg::core
