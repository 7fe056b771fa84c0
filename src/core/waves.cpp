#include <algorithm>
#include <unordered_set>

#include "core/plan.hpp"

namespace thalweg::core {

void WaveSorter::list_uses(const Plan& plan) {
  uses_.clear();
  for (std::uint32_t j = 0; j < plan.jobs.size(); ++j) {
    const Job& job = plan.jobs[j];
    const auto use = [&](const Operand& operand, std::int64_t size, bool writes) {
      if (operand.data != nullptr && size > 0) {
        uses_.push_back(
            {extent_of(operand, plan.geometry.data(), size), j, writes, operand.geometry == Operand::flat});
      }
    };
    const std::int64_t size = size_of(job);
    use(job.weight, size, job.rule != Job::no_rule);
    // Each element's gradient is read before its weight is written, so the two may be one tensor.
    if (job.grad.data != job.weight.data ||
        partly_overlap(job.grad, job.weight, plan.geometry.data(), size)) {
      use(job.grad, size, false);
    }
    use(job.remainder, size, job.rule != Job::no_rule);
    for (std::size_t i = 0; i < max_states; ++i) {
      use(job.state[i], size, true);
      use({job.scales[i]}, block_count(job), true);
    }
    use({job.step, Operand::flat, DType::float64}, 1, true);
    use({job.product, Operand::flat, DType::float64}, 1, true);
    for (std::int32_t a = 0; a < job.accumulators; ++a) {
      use(plan.accumulators[job.first_accumulator + a].operand, size, true);
    }
  }
}

/// Marks every job that has a tensor in a run of overlapping extents, if any of the run is written.
void WaveSorter::find_entangled(std::size_t jobs) {
  entangled_.assign(jobs, false);
  sorted_ = uses_;
  std::sort(sorted_.begin(), sorted_.end(),
            [](const Use& a, const Use& b) { return a.extent.begin < b.extent.begin; });
  for (std::size_t first = 0, last = 0; first < sorted_.size(); first = last) {
    std::uintptr_t end = sorted_[first].extent.end;
    bool written = false;
    for (; last < sorted_.size() && sorted_[last].extent.begin < end; ++last) {
      end = std::max(end, sorted_[last].extent.end);
      written = written || sorted_[last].writes;
    }
    for (std::size_t i = first; written && last - first > 1 && i < last; ++i) {
      entangled_[sorted_[i].job] = true;
    }
  }
}

/// Strided tensors may interleave, like the columns of one matrix, so for them only a shared start is sure
/// to be a clash.
void WaveSorter::check_own_overlaps(const Plan& plan) const {
  for (auto a = uses_.begin(); a != uses_.end(); ++a) {
    for (auto b = a + 1; entangled_[a->job] && b != uses_.end() && b->job == a->job; ++b) {
      const bool clash =
          a->flat && b->flat ? a->extent.overlaps(b->extent) : a->extent.begin == b->extent.begin;
      if (clash && (a->writes || b->writes)) {
        throw ParameterError(plan.sources[a->job],
                             "two of its tensors (weight, gradient, state) share memory");
      }
    }
  }
}

void WaveSorter::sort(Plan& plan) {
  const std::size_t count = plan.jobs.size();
  list_uses(plan);
  if (uses_ != previous_uses_ || entangled_.size() != count) {
    find_entangled(count);
    previous_uses_ = uses_;
  }
  if (std::find(entangled_.begin(), entangled_.end(), true) == entangled_.end()) {
    plan.wave_ends.push_back(count);
    return;
  }
  check_own_overlaps(plan);

  // The free jobs go first, then the entangled ones singly and in order, and last their averaging, which
  // must see every update.
  std::vector<Job> jobs;
  std::vector<std::size_t> sources;
  const auto append = [&](const Job& job, std::size_t j) {
    jobs.push_back(job);
    sources.push_back(plan.sources[j]);
  };
  for (std::size_t j = 0; j < count; ++j) {
    if (!entangled_[j]) {
      append(plan.jobs[j], j);
    }
  }
  plan.wave_ends.push_back(jobs.size());
  std::unordered_set<const double*> counted;  // A parameter that is listed twice is in the norm once.
  for (std::size_t j = 0; j < count; ++j) {
    if (Job job = plan.jobs[j]; entangled_[j] && job.rule != Job::no_rule) {
      job.accumulators = 0;
      job.norm_part = counted.insert(job.step).second ? job.norm_part : -1;
      append(job, j);
      plan.wave_ends.push_back(jobs.size());
    }
  }
  for (std::size_t j = 0; j < count; ++j) {
    if (Job job = plan.jobs[j]; entangled_[j] && job.accumulators > 0) {
      job.rule = Job::no_rule;
      job.norm_part = -1;
      append(job, j);
      plan.wave_ends.push_back(jobs.size());
    }
  }
  plan.jobs = std::move(jobs);
  plan.sources = std::move(sources);
}

}  // namespace thalweg::core
