// The host's side of the CUDA back end: it lays out tables and queues launches, and never waits.

#include "plan/backend.hpp"

#include <utility>

#include "cuda/table.hpp"
#include "cuda/variant.hpp"

namespace thalweg {
namespace cuda {
namespace {

using core::divide_up;
using core::Job;

static_assert(GramArguments::columns == gram_columns);

Options options_of(const Group& group) {
  Options options{group.lr, group.betas, {}};
  std::visit([&](const auto& rule) { std::memcpy(&options.rule, &rule, sizeof rule); }, group.rule);
  return options;
}

std::int64_t chunks_in(const PhaseVariant& variant, const Job& job, const core::Reduction& reduction) {
  const std::int64_t bands = reduction.matrices.count * reduction.band_count();
  switch (variant.phase) {
    case core::Phase::lines:
      return variant.tiled
                 ? bands * reduction.strip_count
                 : row_chunks(reduction) + divide_up(bands * reduction.columns.count, threads_per_block);
    case core::Phase::gather:
      return divide_up(reduction.lines_to_gather(), threads_per_block);
    case core::Phase::factors:
      return divide_up(reduction.matrices.whole,
                       reduction.rows.whole + reduction.columns.whole >= many_lines ? 1 : threads_per_block);
    default:  // An empty shard has totals too.
      return std::max<std::int64_t>(divide_up(block_count(job), chunk_blocks), 1);
  }
}

class CudaBackend final : public core::Backend {
 public:
  explicit CudaBackend(int device) : launcher_(device) {}

  void begin(const Execution& execution) override { launcher_.begin(execution); }

  Scratch scratch(std::size_t count) override {
    if (skipped_in_a_row_ == nullptr) {
      skipped_in_a_row_ = new_pinned_counter(launcher_.device());
      bad_gradient_ = new_pinned_counter(launcher_.device());
    }
    return {decision_.reserve<core::StepDecision>(launcher_, 1), numbers_.reserve<double>(launcher_, count),
            skipped_in_a_row_, bad_gradient_};
  }

  double* room(Room which, std::size_t count) override {
    return rooms_[static_cast<std::size_t>(which)].reserve<double>(launcher_, count);
  }

  void load(const core::Batch& batch, std::span<const Group> groups) override {
    jobs_ = batch.jobs;
    load_options(groups);
    layouts_.clear();
    variants_.clear();
    for (Job& job : jobs_) {
      const auto accumulators =
          std::span(batch.accumulators).subspan(job.first_accumulator, job.accumulators);
      variants_.push_back(choose_variant(job, accumulators, batch.geometry.data(), batch.reductions.data()));
      layouts_.push_back(layout_of(job, batch.geometry.data()));
    }
    launches_.clear();
    members_.clear();
    starts_.assign(1, 0);
    norm_ = list(0, 0, jobs_.size(), [&](std::size_t j) {
      const Job& job = jobs_[j];
      return job.norm_part < 0            ? 0
             : job.grad_scales != nullptr ? divide_up(block_count(job), chunk_blocks)
                                          : divide_up(size_of(job), chunk_elements);
    });
    plan_phases(batch.reductions, groups);
    std::size_t first = 0;
    for (const std::size_t end : batch.wave_ends) {
      plan_wave(first, end);
      first = end;
    }
    for (const Launch& launch : launches_) {
      if (records(launch)) {
        launcher_.expect(Common::records);
        device_records_ = records_.reserve<double>(launcher_, 3 * chunks_of(launch));
      }
    }

    table_.clear();
    sections_ = {table_.add<Job>(jobs_),
                 table_.add<std::int64_t>(options_),
                 table_.add<Layout>(layouts_),
                 table_.add<std::int64_t>(batch.geometry),
                 table_.add<core::Accumulator>(batch.accumulators),
                 table_.add<std::int64_t>(members_),
                 table_.add<std::int64_t>(starts_),
                 table_.add<core::Reduction>(batch.reductions)};
    // Reserved now, so that running out of memory stops the step before it writes anything.
    device_constants_ = constants_.reserve<core::Constants>(launcher_, jobs_.size());
    table_.upload(launcher_);
  }

  void sum_squares(std::int32_t norm_part, double* out, bool adds) override {
    launcher_.expect(Common::sum);
    launcher_.expect(Common::decide);
    const std::int64_t chunks = chunks_of(norm_);
    auto* partials = partials_.reserve<double>(launcher_, chunks);
    launcher_.launch(
        Common::squares, chunks,
        SquaresArguments{on_device(norm_), table_[sections_.geometry], norm_part, partials, bad_gradient_});
    sum(partials, chunks, out, adds);
  }

  void sum(const double* numbers, std::size_t count, double* out, bool adds) override {
    launcher_.launch(Common::sum, 1, SumArguments{numbers, static_cast<std::int64_t>(count), out, adds});
  }

  void decide(const core::DecisionInputs& inputs, core::StepDecision* out) override {
    launcher_.launch(Common::decide, 1, DecideArguments{inputs, out});
  }

  void reduce(core::Phase phase, const core::StepDecision* decision) override {
    for (const Launch& launch : phases_[static_cast<std::size_t>(phase)]) {
      const ReductionArguments arguments{
          on_device(launch), table_[sections_.layouts],  table_[sections_.reductions],
          options_from(0),   table_[sections_.geometry], decision,
          device_pairs_};
      launcher_.launch(launch.kernel, chunks_of(launch), arguments);
      if (phase >= core::Phase::updates) {
        launcher_.launch(Common::totals, static_cast<std::int64_t>(launch.end - launch.first), arguments);
      }
    }
  }

  void sum_pairs(const double* pairs, std::size_t count, double* out) override {
    launcher_.launch(Common::sum_pairs, 1, PairsArguments{pairs, static_cast<std::int64_t>(count), out});
  }

  void advance(const Group& group, double* scalars, const double* sums,
               const core::StepDecision* decision) override {
    launcher_.launch(launcher_.expect(Advance{static_cast<std::int32_t>(group.rule.index())}), 1,
                     AdvanceArguments{options_of(group), scalars, sums, decision});
  }

  void step(const core::StepDecision* decision) override {
    const core::Tables tables{table_[sections_.geometry], table_[sections_.accumulators], decision};
    for (const Launch& launch : launches_) {
      if (launch.is_prologue) {
        const auto count = static_cast<std::int64_t>(launch.end - launch.first);
        launcher_.launch(launch.kernel, divide_up(count, threads_per_block),
                         PrologueArguments{table_[sections_.jobs] + launch.first, options_from(launch.first),
                                           device_constants_ + launch.first, count, decision});
      } else {
        const PassArguments arguments{on_device(launch), table_[sections_.layouts], device_constants_, tables,
                                      device_records_};
        launcher_.launch(launch.kernel, chunks_of(launch), arguments);
        if (records(launch)) {
          launcher_.launch(Common::records, static_cast<std::int64_t>(launch.end - launch.first), arguments);
        }
      }
    }
  }

  void combine(const core::Bundle& bundle, std::span<const double> coefficients) override {
    const std::size_t kernel = launcher_.expect(Common::combine);
    table_.clear();
    const auto section = table_.add(coefficients);
    const BundleView view = upload(bundle);
    launcher_.launch(kernel, divide_up(bundle.size, chunk_elements),
                     CombineArguments{view, table_[section], bundle.dither});
  }

  void gram(const core::Bundle& bundle, double* sums) override {
    const std::size_t kernel = launcher_.expect(Common::gram);
    const std::size_t adder = launcher_.expect(Common::sum);
    table_.clear();
    const BundleView view = upload(bundle);
    const std::int64_t entries = std::int64_t{view.others} * gram_columns;
    const std::int64_t chunks = divide_up(bundle.size, chunk_elements);
    auto* partials = partials_.reserve<double>(launcher_, entries * chunks);
    launcher_.launch(kernel, view.others * chunks, GramArguments{view, partials});
    launcher_.launch(adder, entries, SumArguments{partials, chunks, sums, true});
  }

  void convert(const Job& job, core::Conversion way, const Rounding& rounding) override {
    const Conversion conversion{job.weight.dtype, job.formats[0], way, packet_to_convert(job)};
    launcher_.launch(launcher_.expect(conversion), divide_up(block_count(job), chunk_blocks),
                     ConvertArguments{job, layout_of(job, nullptr), rounding.step, rounding.skip,
                                      rounding.state, rounding.write});
  }

 private:
  static constexpr auto no_kernel = static_cast<std::size_t>(-1);

  /// A prologue over a range of the jobs, or another kernel over a range of `members_`.
  struct Launch {
    std::size_t kernel = 0;
    std::size_t first = 0;
    std::size_t end = 0;
    bool is_prologue = false;
  };

  /// Lists those of a range of jobs that have some chunks.
  template <class Chunks>
  Launch list(std::size_t kernel, std::size_t first, std::size_t end, const Chunks& chunks) {
    const std::size_t before = members_.size();
    for (std::size_t j = first; j < end; ++j) {
      if (const std::int64_t count = chunks(j); count > 0) {
        members_.push_back(static_cast<std::int64_t>(j));
        starts_.push_back(starts_.back() + count);
      }
    }
    return {kernel, before, members_.size()};
  }

  /// Each job carries its own copy of its group, so the launches do not depend on the number of groups.
  void load_options(std::span<const Group> groups) {
    std::size_t bytes = 0;
    for (const Group& group : groups) {
      if (!scalars_of(group.rule).empty()) {
        launcher_.expect(Advance{static_cast<std::int32_t>(group.rule.index())});
      }
      bytes = std::max(bytes, std::visit([](const auto& rule) { return sizeof rule; }, group.rule));
    }
    bytes += offsetof(Options, rule);
    options_stride_ = bytes / sizeof(std::int64_t);
    options_.assign(jobs_.size() * options_stride_, 0);
    for (std::size_t j = 0; j < jobs_.size(); ++j) {
      if (jobs_[j].rule != Job::no_rule) {
        const Options options = options_of(groups[jobs_[j].group]);
        std::memcpy(&options_[j * options_stride_], &options, bytes);
      }
    }
  }

  [[nodiscard]] OptionsTable options_from(std::size_t job) const {
    return {table_[sections_.options] + job * options_stride_, static_cast<std::int64_t>(options_stride_)};
  }

  /// Adds a launch for each kernel that some of a range of jobs need. `need` gives a job's recipe and chunks.
  template <class NeedOf>
  void add_launches(std::vector<Launch>& launches, std::size_t first, std::size_t end, const NeedOf& need) {
    needs_.resize(jobs_.size());
    for (std::size_t j = first; j < end; ++j) {
      const auto [recipe, chunks] = need(j);
      needs_[j] = {chunks > 0 ? launcher_.expect(recipe) : no_kernel, chunks};
    }
    for (std::size_t j = first; j < end; ++j) {
      if (const std::size_t kernel = needs_[j].kernel; kernel != no_kernel) {
        launches.push_back(list(kernel, j, end, [&](std::size_t other) {
          return needs_[other].kernel == kernel ? std::exchange(needs_[other], {no_kernel, 0}).chunks : 0;
        }));
      }
    }
  }

  void plan_phases(std::span<const core::Reduction> reductions, std::span<const Group> groups) {
    for (std::size_t p = 0; p < phases_.size(); ++p) {
      const auto phase = static_cast<core::Phase>(p);
      phases_[p].clear();
      add_launches(phases_[p], 0, reductions.empty() ? 0 : jobs_.size(), [&](std::size_t j) {
        const Job& job = jobs_[j];
        if (!takes(job, phase)) {
          return std::pair<PhaseVariant, std::int64_t>();
        }
        const core::Reduction& reduction = reductions[job.reduction];
        const PhaseVariant variant =
            choose_phase_variant(phase, variants_[j], job, reduction, groups[job.group].rule);
        return std::pair(variant, chunks_in(variant, job, reduction));
      });
      for (const Launch& launch :
           std::span(phases_[p]).first(phase >= core::Phase::updates ? phases_[p].size() : 0)) {
        launcher_.expect(Common::totals);
        device_pairs_ = pairs_.reserve<double>(launcher_, 2 * chunks_of(launch));
      }
    }
    if (!phases_.back().empty()) {
      launcher_.expect(Common::sum_pairs);
    }
  }

  /// A prologue for each rule, and then a pass for each variant. Counts advance in a launch of their own,
  /// since all of a job's thread blocks read them.
  void plan_wave(std::size_t first, std::size_t end) {
    const auto is_new = [&, before = launches_.size()](std::size_t kernel) {
      return std::ranges::count(std::span(launches_).subspan(before), kernel, &Launch::kernel) == 0;
    };
    for (std::size_t j = first; j < end; ++j) {
      if (jobs_[j].rule != Job::no_rule && (j == first || jobs_[j].rule != jobs_[j - 1].rule)) {
        if (const std::size_t kernel = launcher_.expect(Prologue{jobs_[j].rule}); is_new(kernel)) {
          launches_.push_back({kernel, j, end, true});
        }
      }
    }
    add_launches(launches_, first, end, [&](std::size_t j) {
      return std::pair(variants_[j], divide_up(block_count(jobs_[j]), chunk_blocks));
    });
  }

  [[nodiscard]] bool records(const Launch& launch) const {
    return !launch.is_prologue && variants_[members_[launch.first]].records;
  }

  [[nodiscard]] std::int64_t chunks_of(const Launch& launch) const {
    return starts_[launch.end] - starts_[launch.first];
  }

  [[nodiscard]] JobList on_device(const Launch& launch) const {
    JobList list{table_[sections_.jobs], table_[sections_.members] + launch.first,
                 table_[sections_.starts] + launch.first,
                 static_cast<std::uint32_t>(launch.end - launch.first), 1};
    while (std::int64_t{list.stride} * warp_size < list.count) {
      list.stride *= warp_size;
    }
    return list;
  }

  BundleView upload(const core::Bundle& bundle) {
    const auto operands = table_.add<core::Operand>(bundle.operands);
    const auto geometry = table_.add<std::int64_t>(bundle.geometry);
    table_.upload(launcher_);
    return {table_[operands], table_[geometry], bundle.size, static_cast<int>(bundle.operands.size() - 1)};
  }

  Launcher launcher_;
  Table table_;
  Arena constants_, partials_, decision_, numbers_, pairs_, records_;
  std::array<Arena, rooms> rooms_;
  std::int64_t* skipped_in_a_row_ = nullptr;
  std::int64_t* bad_gradient_ = nullptr;

  std::vector<Job> jobs_;
  std::vector<std::int64_t> options_;  ///< An `OptionsTable`.
  std::size_t options_stride_ = 0;
  std::vector<Layout> layouts_;    ///< For each job.
  std::vector<Variant> variants_;  ///< Likewise.
  struct Need {
    std::size_t kernel;
    std::int64_t chunks;
  };
  std::vector<Need> needs_;  ///< Likewise, while `add_launches` runs.
  std::vector<std::int64_t> members_;
  std::vector<std::int64_t> starts_;  ///< Each member's first chunk, and then the end of the last.
  Launch norm_;
  std::array<std::vector<Launch>, static_cast<std::size_t>(core::Phase::distances) + 1> phases_;
  std::vector<Launch> launches_;
  struct Sections {
    Table::Section<Job> jobs;
    Table::Section<std::int64_t> options;
    Table::Section<Layout> layouts;
    Table::Section<std::int64_t> geometry;
    Table::Section<core::Accumulator> accumulators;
    Table::Section<std::int64_t> members, starts;
    Table::Section<core::Reduction> reductions;
  } sections_;
  core::Constants* device_constants_ = nullptr;
  double* device_pairs_ = nullptr;
  double* device_records_ = nullptr;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<core::Backend> core::make_cuda_backend(int device) {
  return std::make_unique<cuda::CudaBackend>(device);
}

}  // namespace thalweg
