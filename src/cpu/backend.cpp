// Cuts work into chunks and hands them to threads. Chunks are fixed by the tensors alone, and their partial
// sums are added in order, so the number of threads never changes a bit.

#include "cpu/backend.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <optional>
#include <tuple>

#include "cpu/flush.hpp"
#include "cpu/loops.hpp"
#include "kernels/stage.hpp"
#include "plan/backend.hpp"

namespace thalweg {
namespace cpu {
namespace {

using core::divide_up;
using core::Job;

constexpr std::int64_t chunk_blocks = 512;
constexpr std::int64_t chunk_elements = chunk_blocks * block_size;
/// Less work than this takes about as long as waking a thread.
constexpr std::int64_t least_shared_elements = 32768;

constexpr core::StepDecision plain_decision;

/// Linux keeps a flag for a process that has forked and not run a new program since.
bool was_forked_before_loading() noexcept {
  constexpr unsigned forked_without_exec = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  unsigned flags = 0;
  std::sscanf(line.c_str() + (line.rfind(')') + 1), " %*c %*d %*d %*d %*d %*d %u", &flags);
  return (flags & forked_without_exec) != 0;
}

/// OpenMP's threads do not survive a fork, and a child that asks for them waits for ever.
bool is_forked_child = was_forked_before_loading();
[[maybe_unused]] const int watches_forks = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

Range part_of(std::int64_t total, std::int64_t chunk, std::int64_t length) {
  return {chunk * length, std::min(total, (chunk + 1) * length)};
}

/// Calls work(chunk) for each chunk, with a `Mode` alive on every thread.
template <class Mode, class Work>
void for_each_chunk(std::int64_t chunks, std::int64_t elements, int threads, const Work& work) {
  if (chunks < 2 || elements < least_shared_elements || is_forked_child) {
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

/// A job's work in one phase of its reduction.
struct Items {
  std::int64_t count = 0;
  std::int64_t in_a_chunk = 1;
};

Items items_of(const Job& job, const core::Reduction& reduction, core::Phase phase) {
  const auto fitting = [](std::int64_t each) {
    return divide_up(chunk_elements, std::max<std::int64_t>(each, 1));
  };
  if (job.factored && sums_at_once(reduction)) {
    return phase == core::Phase::updates ? Items{size_of(job), fitting(filter_stretch) * filter_stretch}
                                         : Items{};
  }
  switch (phase) {
    case core::Phase::lines:
      return {reduction.matrices.count * reduction.band_count(),
              fitting(std::min(reduction.rows.count, core::band_rows) * reduction.columns.count)};
    case core::Phase::gather:
      return {reduction.lines_to_gather(), fitting(16 + reduction.band_count())};
    case core::Phase::factors:
      return {reduction.matrices.whole, fitting(8 * (reduction.rows.whole + reduction.columns.whole))};
    case core::Phase::updates:
      return {size_of(job), chunk_elements};
    default:
      return {divide_up(size_of(job), reduction.slice), fitting(reduction.slice)};
  }
}

class CpuBackend final : public core::Backend {
 public:
  void begin(const Execution& execution) override {
    threads_ = execution.threads;
    loops_ = &loops();
  }

  Scratch scratch(std::size_t count) override {
    numbers_.resize(std::max(count, numbers_.size()));
    return {&decision_, numbers_.data(), &skipped_in_a_row_, &bad_gradient_};
  }

  double* room(Room which, std::size_t count) override {
    std::vector<double>& memory = rooms_[static_cast<std::size_t>(which)];
    memory.resize(std::max(count, memory.size()));
    return memory.data();
  }

  void load(const core::Batch& batch, std::span<const Group> groups) override {
    batch_ = &batch;
    groups_ = groups;
    constants_.resize(batch.jobs.size());
    starts_.resize(batch.jobs.size() + 1);
    elements_ = 0;
    records_ = false;
    for (std::size_t j = 0; j < batch.jobs.size(); ++j) {
      const Job& job = batch.jobs[j];
      __builtin_prefetch(job.step);
      starts_[j + 1] = starts_[j] + divide_up(block_count(job), blocks_in_a_chunk(job));
      elements_ += size_of(job);
      records_ = records_ || job.squares != nullptr;
    }
  }

  void sum_squares(std::int32_t norm_part, double* out, bool adds) override {
    partials_.assign(starts_.back(), 0);
    for_each_job_chunk(starts_, 0, batch_->jobs.size(), [&](std::size_t j, std::int64_t chunk) {
      // A job has no fewer chunks of blocks than of elements, so the last ranges may be empty.
      if (const Job& job = batch_->jobs[j]; job.norm_part == norm_part) {
        const std::int64_t length = std::max(chunk_blocks, blocks_in_a_chunk(job)) * block_size;
        partials_[starts_[j] + chunk] =
            loops_->sum_squares(job, batch_->geometry.data(), part_of(size_of(job), chunk, length));
      }
    });
    sum(partials_.data(), partials_.size(), out, adds);
    if (const auto bad = std::ranges::find_if_not(partials_, [](double x) { return std::isfinite(x); });
        bad != partials_.end()) {
      const auto after = std::ranges::upper_bound(starts_, bad - partials_.begin());
      bad_gradient_ = std::int64_t{batch_->jobs[after - starts_.begin() - 1].id} + 1;
    }
  }

  void sum(const double* numbers, std::size_t count, double* out, bool adds) override {
    *out = std::accumulate(numbers, numbers + count, adds ? *out : 0.0);
  }

  void decide(const core::DecisionInputs& inputs, core::StepDecision* out) override {
    core::decide(inputs, *out);
  }

  void reduce(core::Phase phase, const core::StepDecision* decision) override {
    if (decision != nullptr && decision->skip) {
      return;
    }
    const std::vector<Job>& jobs = batch_->jobs;
    const auto items = [&](std::size_t j) {
      return takes(jobs[j], phase) ? items_of(jobs[j], batch_->reductions[jobs[j].reduction], phase)
                                   : Items{};
    };
    reduction_starts_.resize(jobs.size() + 1);
    for (std::size_t j = 0; j < jobs.size(); ++j) {
      const Items own = items(j);
      reduction_starts_[j + 1] = reduction_starts_[j] + divide_up(own.count, own.in_a_chunk);
    }
    partials_.resize(2 * reduction_starts_.back());
    for_each_job_chunk(reduction_starts_, 0, jobs.size(), [&](std::size_t j, std::int64_t chunk) {
      const Rule& rule = groups_[jobs[j].group].rule;
      const Reduced subject{jobs[j],
                            batch_->reductions[jobs[j].reduction],
                            std::get_if<Adafactor>(&rule),
                            std::get_if<Prodigy>(&rule),
                            batch_->geometry.data(),
                            decision != nullptr ? decision->grad_factor : 1};
      const Items own = items(j);
      loops_->reduce(phase, subject, part_of(own.count, chunk, own.in_a_chunk),
                     &partials_[2 * (reduction_starts_[j] + chunk)]);
    });
    for (std::size_t j = 0; phase >= core::Phase::updates && j < jobs.size(); ++j) {
      if (takes(jobs[j], phase)) {
        const core::Reduction& reduction = batch_->reductions[jobs[j].reduction];
        sum_pairs(partials_.data() + 2 * reduction_starts_[j],
                  reduction_starts_[j + 1] - reduction_starts_[j], reduction.totals);
        reduction.totals[0] *= reduction.share_of_totals();
        reduction.totals[1] *= reduction.share_of_totals();
      }
    }
  }

  void sum_pairs(const double* pairs, std::size_t count, double* out) override {
    out[0] = out[1] = 0;
    for (std::size_t i = 0; i < 2 * count; ++i) {
      out[i % 2] += pairs[i];
    }
  }

  void advance(const Group& group, double* scalars, const double* sums,
               const core::StepDecision* decision) override {
    std::visit(
        [&]<class R>(const R& rule) {
          if constexpr (rules::KeepsScalars<R>) {
            if (!decision->skip) {
              rule.advance(scalars, sums);
            }
          }
        },
        group.rule);
  }

  void step(const core::StepDecision* decision) override {
    const core::Tables tables{batch_->geometry.data(), batch_->accumulators.data(),
                              decision != nullptr ? decision : &plain_decision};
    if (!tables.decision->skip) {
      advance_counters(tables.decision->grad_factor);
    } else if (!records_) {
      return;
    }
    partials_.resize(records_ ? 3 * starts_.back() : partials_.size());
    std::size_t first = 0;
    for (const std::size_t end : batch_->wave_ends) {
      for_each_job_chunk(starts_, first, end, [&](std::size_t j, std::int64_t chunk) {
        const Job& job = batch_->jobs[j];
        const Range blocks = part_of(block_count(job), chunk, blocks_in_a_chunk(job));
        if (job.squares != nullptr) {
          loops_->record(job, constants_[j], tables, blocks, &partials_[3 * (starts_[j] + chunk)]);
        } else if (!tables.decision->skip) {
          loops_->step(job, constants_[j], tables, blocks);
        }
      });
      first = end;
    }
    for (std::size_t j = 0; records_ && j < first; ++j) {
      if (double* const squares = batch_->jobs[j].squares) {
        std::fill_n(squares, 3, 0);
        for (std::int64_t i = 3 * starts_[j]; i < 3 * starts_[j + 1]; ++i) {
          squares[i % 3] += partials_[i];
        }
      }
    }
  }

  void combine(const core::Bundle& bundle, std::span<const double> coefficients) override {
    const std::int64_t chunks = divide_up(bundle.size, chunk_elements);
    for_each_chunk<KeepSubnormals>(chunks, bundle.size, threads_, [&](std::int64_t chunk) {
      loops_->combine(bundle.operands.data(), coefficients.data(), static_cast<int>(coefficients.size()),
                      bundle.dither, bundle.geometry.data(), part_of(bundle.size, chunk, chunk_elements));
    });
  }

  void gram(const core::Bundle& bundle, double* sums) override {
    const auto points = static_cast<int>(bundle.operands.size() - 1);
    const std::int64_t entries = std::int64_t{points} * gram_columns;
    const std::int64_t chunks = divide_up(bundle.size, chunk_elements);
    partials_.resize(chunks * entries);
    for_each_chunk<KeepSubnormals>(chunks, bundle.size, threads_, [&](std::int64_t chunk) {
      loops_->gram(bundle.operands.data(), points, bundle.geometry.data(),
                   part_of(bundle.size, chunk, chunk_elements), &partials_[chunk * entries]);
    });
    for (std::int64_t i = 0; i < chunks * entries; ++i) {
      sums[i % entries] += partials_[i];
    }
  }

  void convert(const Job& job, core::Conversion way, const Rounding& rounding) override {
    if (rounding.skip != nullptr && *rounding.skip != 0) {
      return;
    }
    core::Constants constants{};
    core::draw_noise(job, core::count_of(rounding.step, rounding.write), rounding.state, constants);
    const std::int64_t blocks = block_count(job);
    for_each_chunk<FlushSubnormals>(
        divide_up(blocks, chunk_blocks), size_of(job), threads_, [&](std::int64_t chunk) {
          loops_->convert(job, way, constants, part_of(blocks, chunk, chunk_blocks));
        });
  }

 private:
  /// A chunk of channels-last filters ends with a whole channel, and one of a transposed matrix with a band.
  [[nodiscard]] std::int64_t blocks_in_a_chunk(const Job& job) const {
    if (core::has_transposed_rows(job, batch_->geometry.data())) {
      const std::int64_t band = transposed_band * job.blocks.per_row;
      return divide_up(chunk_blocks, band) * band;
    }
    const std::int64_t taps = core::filters_of(job, batch_->geometry.data()).taps;
    const std::int64_t unit =
        job.blocks.rows > 1 && job.blocks.per_row <= chunk_blocks ? job.blocks.per_row : taps;
    return taps == 0 ? chunk_blocks : chunk_blocks / unit * unit;
  }

  /// Most jobs have the group and the counters of the one before, and copy its coefficients.
  void advance_counters(double grad_factor) {
    std::optional<std::tuple<int, DType, double, double, const double*>> known;
    const core::Constants* known_constants = nullptr;
    rules::Counters after{};
    const std::size_t running = batch_->wave_ends.empty() ? 0 : batch_->wave_ends.back();
    for (std::size_t j = 0; j < running; ++j) {
      const Job& job = batch_->jobs[j];
      if (job.rule == Job::no_rule) {
        continue;
      }
      const rules::Counters counters = core::next_counters(job);
      if (const std::tuple key(job.group, job.weight.dtype, counters.step, counters.product, job.given);
          key != known) {
        known = key;
        known_constants = &constants_[j];
        after = counters;
        std::visit([&](const auto& rule) { core::write_stage(rule, job, after, grad_factor, constants_[j]); },
                   groups_[job.group].rule);
      }
      constants_[j].stage = known_constants->stage;
      core::advance(job, after, constants_[j]);
    }
  }

  /// Calls work(job, its chunk) for the jobs from `first` up to `end`.
  template <class Work>
  void for_each_job_chunk(const std::vector<std::int64_t>& starts, std::size_t first, std::size_t end,
                          const Work& work) {
    for_each_chunk<FlushSubnormals>(starts[end] - starts[first], elements_, threads_, [&](std::int64_t i) {
      const std::int64_t chunk = starts[first] + i;
      const std::size_t j =
          std::upper_bound(starts.data() + first, starts.data() + end, chunk) - starts.data() - 1;
      work(j, chunk - starts[j]);
    });
  }

  int threads_ = 0;
  const Loops* loops_ = nullptr;
  const core::Batch* batch_ = nullptr;
  std::span<const Group> groups_;
  std::int64_t elements_ = 0;
  std::vector<std::int64_t> starts_;  ///< Each job's first chunk, then the total.
  std::vector<std::int64_t> reduction_starts_;
  std::array<std::vector<double>, rooms> rooms_;
  std::vector<core::Constants> constants_;
  std::vector<double> partials_;
  std::vector<double> numbers_;
  core::StepDecision decision_;
  std::int64_t skipped_in_a_row_ = 0;
  std::int64_t bad_gradient_ = 0;
  bool records_ = false;  ///< Whether any job has `squares`.
};

}  // namespace

void recode(const Job& job, const std::int64_t* geometry) {
  const core::Constants nearest{{}, formats::Noise::none(), {formats::Noise::none()}};
  const Loops& chosen = loops();
  const std::int64_t blocks = block_count(job);
  for_each_chunk<FlushSubnormals>(divide_up(blocks, chunk_blocks), size_of(job), 0, [&](std::int64_t chunk) {
    chosen.recode(job, nearest, geometry, part_of(blocks, chunk, chunk_blocks));
  });
}

}  // namespace cpu

std::unique_ptr<core::Backend> core::make_cpu_backend() { return std::make_unique<cpu::CpuBackend>(); }

}  // namespace thalweg
