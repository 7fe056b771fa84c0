// Cuts work into chunks and hands them to threads. Chunks are fixed by the tensors alone, and their partial
// sums are added in order, so the number of threads never changes a bit.

#include "cpu/backend.hpp"

#include <omp.h>

#include <algorithm>
#include <numeric>

#include "core/backend.hpp"
#include "core/stage.hpp"
#include "cpu/flush.hpp"
#include "cpu/kernels.hpp"

namespace thalweg {
namespace cpu {
namespace {

using core::divide_up;
using core::Job;

constexpr std::int64_t chunk_blocks = 512;
constexpr std::int64_t chunk_elements = chunk_blocks * block_size;
/// Less work than this takes about as long as waking a thread.
constexpr std::int64_t least_shared_elements = 32768;

constexpr core::Verdict plain_verdict;

Range part_of(std::int64_t total, std::int64_t chunk, std::int64_t length) {
  return {chunk * length, std::min(total, (chunk + 1) * length)};
}

/// Calls work(chunk) for each chunk, with a `Mode` alive on every thread.
template <class Mode, class Work>
void for_each_chunk(std::int64_t chunks, std::int64_t elements, int threads, const Work& work) {
  if (chunks < 2 || elements < least_shared_elements) {
    [[maybe_unused]] const Mode mode{};
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
      work(chunk);
    }
    return;
  }
#pragma omp parallel num_threads(threads > 0 ? threads : omp_get_max_threads())
  {
    [[maybe_unused]] const Mode mode{};
#pragma omp for schedule(dynamic) nowait
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
      work(chunk);
    }
  }
}

class CpuBackend final : public core::Backend {
 public:
  void begin(const Execution& execution) override {
    threads_ = execution.threads;
    kernels_ = &kernels();
  }

  Scratch scratch(std::size_t count) override {
    numbers_.resize(std::max(count, numbers_.size()));
    return {&verdict_, numbers_.data()};
  }

  void load(const core::Plan& plan, std::span<const Group> groups) override {
    plan_ = &plan;
    groups_ = groups;
    constants_.resize(plan.jobs.size());
    starts_.resize(plan.jobs.size() + 1);
    elements_ = 0;
    for (std::size_t j = 0; j < plan.jobs.size(); ++j) {
      starts_[j + 1] = starts_[j] + divide_up(block_count(plan.jobs[j]), chunk_blocks);
      elements_ += size_of(plan.jobs[j]);
    }
  }

  void sum_squares(std::int32_t norm_part, double* out) override {
    partials_.assign(starts_.back(), 0);
    for_each_job_chunk(0, plan_->jobs.size(), [&](std::size_t j, std::int64_t chunk) {
      // A job has no fewer chunks of blocks than of elements, so the last ranges may be empty.
      if (const Job& job = plan_->jobs[j]; job.norm_part == norm_part) {
        partials_[starts_[j] + chunk] = kernels_->sum_squares(job.grad, plan_->geometry.data(),
                                                              part_of(size_of(job), chunk, chunk_elements));
      }
    });
    sum(partials_.data(), partials_.size(), out);
  }

  void sum(const double* numbers, std::size_t count, double* out) override {
    *out = std::accumulate(numbers, numbers + count, 0.0);
  }

  void decide(const core::Decision& decision, core::Verdict* out) override { core::decide(decision, *out); }

  void step(const core::Verdict* verdict) override {
    const core::Tables tables{plan_->geometry.data(), plan_->accumulators.data(),
                              verdict != nullptr ? verdict : &plain_verdict};
    if (tables.verdict->skip) {
      return;
    }
    for (std::size_t j = 0; j < plan_->jobs.size(); ++j) {
      if (const Job& job = plan_->jobs[j]; job.rule != Job::no_rule) {
        std::visit(
            [&](const auto& rule) { core::prologue(rule, job, tables.verdict->grad_factor, constants_[j]); },
            groups_[job.group].rule);
      }
    }
    std::size_t first = 0;
    for (const std::size_t end : plan_->wave_ends) {
      for_each_job_chunk(first, end, [&](std::size_t j, std::int64_t chunk) {
        const Job& job = plan_->jobs[j];
        kernels_->step(job, constants_[j], tables, part_of(block_count(job), chunk, chunk_blocks));
      });
      first = end;
    }
  }

  void combine(const core::Bundle& bundle, std::span<const double> coefficients) override {
    const std::int64_t chunks = divide_up(bundle.size, chunk_elements);
    for_each_chunk<KeepSubnormals>(chunks, bundle.size, threads_, [&](std::int64_t chunk) {
      kernels_->combine(bundle.operands.data(), coefficients.data(), static_cast<int>(coefficients.size()),
                        bundle.geometry.data(), part_of(bundle.size, chunk, chunk_elements));
    });
  }

  void gram(const core::Bundle& bundle, double* sums) override {
    const auto points = static_cast<int>(bundle.operands.size() - 1);
    const std::int64_t entries = std::int64_t{points} * gram_columns;
    const std::int64_t chunks = divide_up(bundle.size, chunk_elements);
    partials_.resize(chunks * entries);
    for_each_chunk<KeepSubnormals>(chunks, bundle.size, threads_, [&](std::int64_t chunk) {
      kernels_->gram(bundle.operands.data(), points, bundle.geometry.data(),
                     part_of(bundle.size, chunk, chunk_elements), &partials_[chunk * entries]);
    });
    for (std::int64_t i = 0; i < chunks * entries; ++i) {
      sums[i % entries] += partials_[i];
    }
  }

 private:
  /// Calls work(job, its chunk) for the jobs from `first` up to `end`.
  template <class Work>
  void for_each_job_chunk(std::size_t first, std::size_t end, const Work& work) {
    for_each_chunk<FlushSubnormals>(starts_[end] - starts_[first], elements_, threads_, [&](std::int64_t i) {
      const std::int64_t chunk = starts_[first] + i;
      const std::size_t j =
          first + core::owner_of(&starts_[first], static_cast<std::int64_t>(end - first), chunk);
      work(j, chunk - starts_[j]);
    });
  }

  int threads_ = 0;
  const Kernels* kernels_ = nullptr;
  const core::Plan* plan_ = nullptr;
  std::span<const Group> groups_;
  std::int64_t elements_ = 0;
  std::vector<std::int64_t> starts_;  ///< Each job's first chunk, then the total.
  std::vector<core::Constants> constants_;
  std::vector<double> partials_;
  std::vector<double> numbers_;
  core::Verdict verdict_;
};

}  // namespace

void recode(const Job& job, const std::int64_t* geometry) {
  const Kernels& chosen = kernels();
  const std::int64_t blocks = block_count(job);
  for_each_chunk<FlushSubnormals>(divide_up(blocks, chunk_blocks), size_of(job), 0, [&](std::int64_t chunk) {
    chosen.recode(job, geometry, part_of(blocks, chunk, chunk_blocks));
  });
}

}  // namespace cpu

std::unique_ptr<core::Backend> core::make_cpu_backend() { return std::make_unique<cpu::CpuBackend>(); }

}  // namespace thalweg
