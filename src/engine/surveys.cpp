// What happens between a step's verdict and its pass: the sums that some rules need, and groups' scalars.

#include <algorithm>
#include <tuple>

#include "cuda/memory.hpp"
#include "engine/impl.hpp"
#include "plan/message.hpp"

namespace thalweg {
namespace {

using core::Job;
using core::Phase;
using core::Survey;
using Room = core::Backend::Room;

/// Jobs that agree in this are exchanged together.
auto kind_of(const core::Batch& batch, std::size_t j) {
  const Job& job = batch.jobs[j];
  return std::tuple(job.factored, batch.surveys[job.survey].mesh, working_dtype(job.weight.dtype));
}

TensorView vector_at(void* data, std::int64_t size, DType dtype, Device device) {
  TensorView view;
  view.data = data;
  view.size = size;
  view.dtype = dtype;
  view.device = device;
  return view;
}

/// Hands out scratch memory. With none, it only counts.
class Cutter {
 public:
  explicit Cutter(double* memory) : memory_(memory) {}

  /// Pieces keep the alignment that a GPU's packets need.
  void* take(std::int64_t count, DType dtype) {
    double* const piece = memory_ != nullptr ? memory_ + used_ : nullptr;
    used_ += 2 * core::divide_up(count * size_of(dtype), 2 * sizeof(double));
    return piece;
  }
  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  double* memory_;
  std::size_t used_ = 0;
};

/// All the totals, then all the lines, then all the bands and strips. Returns the doubles that they take.
std::size_t lay_out(core::Batch& batch, std::span<const std::size_t> surveyed, double* memory) {
  Cutter cutter(memory);
  const auto for_each = [&](const auto& visit) {
    for (const std::size_t j : surveyed) {
      Job& job = batch.jobs[j];
      visit(job, batch.surveys[job.survey], working_dtype(job.weight.dtype));
    }
  };
  for_each([&](Job&, Survey& survey, DType) {
    survey.totals = static_cast<double*>(cutter.take(2, DType::float64));
  });
  for_each([&](Job& job, Survey& survey, DType dtype) {
    if (job.factored) {
      survey.row_sums = cutter.take(survey.all_rows(), dtype);
      survey.column_sums = cutter.take(survey.all_columns(), dtype);
    }
  });
  for_each([&](Job& job, Survey& survey, DType dtype) {
    if (job.factored && survey.band_count() > 1) {
      survey.bands = cutter.take(survey.matrices.count * survey.band_count() * survey.columns.count, dtype);
    }
    if (job.factored && survey.strip_count > 1) {
      survey.strips = cutter.take(survey.matrices.count * survey.strip_count * survey.rows.count, dtype);
    }
    if (job.factored && memory != nullptr) {
      job.given = survey.totals;
      job.state[0].data = static_cast<char*>(survey.row_sums) + survey.first_row(0) * size_of(dtype);
      job.state[1].data = static_cast<char*>(survey.column_sums) + survey.first_column(0) * size_of(dtype);
    }
  });
  return cutter.used();
}

}  // namespace

void Engine::Impl::check_scalars(std::span<const Group> groups, const Control& control) const {
  const Group* prodigy = nullptr;
  for (const Group& group : groups) {
    if (scalars_of(group.rule).empty()) {
      continue;
    }
    if (control.scalars.size() / rules::max_scalars <= group.scalars) {
      refuse(name_of(group.rule), " keeps scalars in row ", group.scalars, ", which the control lacks");
    }
    prodigy = prodigy == nullptr && slice_of(group.rule) > 0 ? &group : prodigy;
    if (slice_of(group.rule) > 0 && group.scalars != prodigy->scalars) {
      refuse("Prodigy's groups must share one row of scalars");
    }
    for (const ScalarView& live : {group.lr, group.betas[0], group.betas[1]}) {
      if (live.data != nullptr && live.device != control.device) {
        refuse(name_of(group.rule), " needs options that are tensors to be on ", control.device);
      }
    }
  }
  if (has_sharded_sums && !control.exchange_sums) {
    refuse("some parameters are shards, and the control has no exchange_sums");
  }
}

void Engine::Impl::place_scalars(const Control& control) {
  for (Site* site : busy) {
    site->scalars = control.scalars.data();
    if (site->device != control.device && !control.scalars.empty()) {
      site->backend->begin(execution);
      site->scalars = site->backend->room(Room::scalars, control.scalars.size());
    }
  }
}

/// Points a batch's jobs at their scalars and their scratch memory.
void Engine::Impl::place_surveys(Site& site, std::span<const Group> groups) {
  core::Batch& batch = site.batch;
  site.surveyed.clear();
  if (batch.surveys.empty() && site.scalars == nullptr) {
    return;
  }
  for (std::size_t j = 0; j < batch.jobs.size(); ++j) {
    Job& job = batch.jobs[j];
    if (job.rule != Job::no_rule && !scalars_of(groups[job.group].rule).empty()) {
      job.given = site.scalars + groups[job.group].scalars * rules::max_scalars;
    }
    if (job.rule != Job::no_rule && job.survey != Job::no_survey) {
      site.surveyed.push_back(j);
    }
  }
  std::ranges::sort(site.surveyed, {}, [&](std::size_t j) { return std::pair(kind_of(batch, j), j); });
  lay_out(batch, site.surveyed, site.backend->room(Room::surveys, lay_out(batch, site.surveyed, nullptr)));
}

/// Adds up what a phase has left for shards: the lines after `gather`, and otherwise the totals.
void Engine::Impl::exchange(const Site& site, Phase phase) const {
  const core::Batch& batch = site.batch;
  for (auto first = site.surveyed.begin(); first != site.surveyed.end();) {
    const auto kind = kind_of(batch, *first);
    const auto end =
        std::find_if(first, site.surveyed.end(), [&](std::size_t j) { return kind_of(batch, j) != kind; });
    const Survey& front = batch.surveys[batch.jobs[*first].survey];
    const Survey& back = batch.surveys[batch.jobs[end[-1]].survey];
    const DType dtype = std::get<DType>(kind);
    if (front.mesh != Shard::no_mesh && takes(batch.jobs[*first], phase)) {
      // The padding between lines is sent too, and is never read.
      const auto before_last = static_cast<char*>(back.column_sums) - static_cast<char*>(front.row_sums);
      exchange_sums(phase == Phase::gather
                        ? vector_at(front.row_sums, before_last / size_of(dtype) + back.all_columns(), dtype,
                                    site.device)
                        : vector_at(front.totals, 2 * (end - first), DType::float64, site.device),
                    front.mesh);
    }
    first = end;
  }
}

void Engine::Impl::factor(const Site& site, const core::Verdict* verdict) const {
  if (site.surveyed.empty() || !site.batch.jobs[site.surveyed.back()].factored) {
    return;
  }
  for (const Phase phase : {Phase::lines, Phase::gather, Phase::factors, Phase::updates}) {
    site.backend->survey(phase, verdict);
    if (phase == Phase::gather || phase == Phase::updates) {
      exchange(site, phase);
    }
  }
}

void Engine::Impl::advance_scalars(Site& home, std::span<const Group> groups, const Control& control) {
  const auto share = [&] {
    for (const Site* site : busy) {
      if (site != &home) {
        cuda::copy(site->scalars, site->device, control.scalars.data(), home.device,
                   control.scalars.size_bytes(), execution);
      }
    }
  };
  double* const sums = home.scratch.numbers + 2 * busy.size();
  if (control.advances_scalars &&
      std::ranges::any_of(groups, [](const Group& g) { return slice_of(g.rule) > 0; })) {
    share();
    for (std::size_t i = 0; i < busy.size(); ++i) {
      const Site& site = *busy[i];
      const auto count =
          std::ranges::count_if(site.surveyed, [&](std::size_t j) { return !site.batch.jobs[j].factored; });
      site.backend->survey(Phase::distances, site.scratch.verdict);
      exchange(site, Phase::distances);
      const double* totals =
          count > 0 ? site.batch.surveys[site.batch.jobs[site.surveyed[0]].survey].totals : nullptr;
      site.backend->sum_pairs(totals, count, site.scratch.numbers + 2 * i);
      if (&site != &home) {
        cuda::copy(home.scratch.numbers + 2 * i, home.device, site.scratch.numbers + 2 * i, site.device,
                   2 * sizeof(double), execution);
      }
    }
    home.backend->sum_pairs(home.scratch.numbers, busy.size(), sums);
    if (exchange_sums) {
      exchange_sums(vector_at(sums, 2, DType::float64, home.device), Shard::no_mesh);
    }
  }
  advanced.assign(control.scalars.size() / rules::max_scalars, !control.advances_scalars);
  for (const Group& group : groups) {
    if (!scalars_of(group.rule).empty() && !advanced[group.scalars]) {
      advanced[group.scalars] = true;
      home.backend->advance(group, &control.scalars[group.scalars * rules::max_scalars], sums,
                            home.scratch.verdict);
    }
  }
  share();
}

}  // namespace thalweg
