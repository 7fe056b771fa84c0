// What happens between a step's decision and its pass: the sums that some rules need, and groups' scalars.

#include <algorithm>
#include <tuple>

#include "cuda/memory.hpp"
#include "engine/impl.hpp"
#include "plan/message.hpp"

namespace thalweg {
namespace {

using core::Job;
using core::Phase;
using core::Reduction;
using Room = core::Backend::Room;

/// Jobs that agree in this are exchanged together.
auto kind_of(const core::Batch& batch, std::size_t j) {
  const Job& job = batch.jobs[j];
  return std::tuple(job.factored, batch.reductions[job.reduction].mesh, working_dtype(job.weight.dtype));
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
std::size_t lay_out(core::Batch& batch, std::span<const std::size_t> reduced, double* memory) {
  Cutter cutter(memory);
  const auto for_each = [&](const auto& visit) {
    for (const std::size_t j : reduced) {
      Job& job = batch.jobs[j];
      visit(job, batch.reductions[job.reduction], working_dtype(job.weight.dtype));
    }
  };
  for_each([&](Job&, Reduction& reduction, DType) {
    reduction.totals = static_cast<double*>(cutter.take(2, DType::float64));
  });
  for_each([&](Job& job, Reduction& reduction, DType dtype) {
    if (job.factored) {
      reduction.row_sums = cutter.take(reduction.all_rows(), dtype);
      reduction.column_sums = cutter.take(reduction.all_columns(), dtype);
    }
  });
  for_each([&](Job& job, Reduction& reduction, DType dtype) {
    if (job.factored && reduction.band_count() > 1) {
      reduction.bands =
          cutter.take(reduction.matrices.count * reduction.band_count() * reduction.columns.count, dtype);
    }
    if (job.factored && reduction.strip_count > 1) {
      reduction.strips =
          cutter.take(reduction.matrices.count * reduction.strip_count * reduction.rows.count, dtype);
    }
    if (job.factored && memory != nullptr) {
      job.given = reduction.totals;
      job.state[0].data = static_cast<char*>(reduction.row_sums) + reduction.first_row(0) * size_of(dtype);
      job.state[1].data =
          static_cast<char*>(reduction.column_sums) + reduction.first_column(0) * size_of(dtype);
    }
  });
  return cutter.used();
}

}  // namespace

void Engine::Impl::check_scalars(std::span<const Group> groups) const {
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
}

void Engine::Impl::place_scalars() {
  for (DeviceContext* context : busy) {
    context->scalars = control.scalars.data();
    if (context->device != control.device && !control.scalars.empty()) {
      context->backend->begin(execution);
      context->scalars = context->backend->room(Room::scalars, control.scalars.size());
    }
  }
}

/// Points a batch's jobs at their scalars and their scratch memory.
void Engine::Impl::place_reductions(DeviceContext& context, std::span<const Group> groups) {
  core::Batch& batch = context.batch;
  context.reduced.clear();
  if (batch.reductions.empty() && context.scalars == nullptr) {
    return;
  }
  for (std::size_t j = 0; j < batch.jobs.size(); ++j) {
    Job& job = batch.jobs[j];
    if (job.rule != Job::no_rule && !scalars_of(groups[job.group].rule).empty()) {
      job.given = context.scalars + groups[job.group].scalars * rules::max_scalars;
    }
    if (job.rule != Job::no_rule && job.reduction != Job::no_reduction) {
      context.reduced.push_back(j);
    }
  }
  std::ranges::sort(context.reduced, {}, [&](std::size_t j) { return std::pair(kind_of(batch, j), j); });
  lay_out(batch, context.reduced,
          context.backend->room(Room::reductions, lay_out(batch, context.reduced, nullptr)));
}

/// Adds up what a phase has left for shards: the lines after `gather`, and otherwise the totals.
void Engine::Impl::exchange(const DeviceContext& context, Phase phase) const {
  const core::Batch& batch = context.batch;
  for (auto first = context.reduced.begin(); first != context.reduced.end();) {
    const auto kind = kind_of(batch, *first);
    const auto end =
        std::find_if(first, context.reduced.end(), [&](std::size_t j) { return kind_of(batch, j) != kind; });
    const Reduction& front = batch.reductions[batch.jobs[*first].reduction];
    const Reduction& back = batch.reductions[batch.jobs[end[-1]].reduction];
    const DType dtype = std::get<DType>(kind);
    if (front.mesh != Shard::no_mesh && takes(batch.jobs[*first], phase)) {
      // The padding between lines is sent too, and is never read.
      const auto before_last = static_cast<char*>(back.column_sums) - static_cast<char*>(front.row_sums);
      control.exchange_sums(phase == Phase::gather
                                ? vector_at(front.row_sums, before_last / size_of(dtype) + back.all_columns(),
                                            dtype, context.device)
                                : vector_at(front.totals, 2 * (end - first), DType::float64, context.device),
                            front.mesh);
    }
    first = end;
  }
}

void Engine::Impl::factor(const DeviceContext& context, const core::StepDecision* decision) const {
  if (context.reduced.empty() || !context.batch.jobs[context.reduced.back()].factored) {
    return;
  }
  for (const Phase phase : {Phase::lines, Phase::gather, Phase::factors, Phase::updates}) {
    context.backend->reduce(phase, decision);
    if (phase == Phase::gather || phase == Phase::updates) {
      exchange(context, phase);
    }
  }
}

void Engine::Impl::share_scalars() const {
  for (const DeviceContext* context : busy) {
    if (context != home && !control.scalars.empty()) {
      cuda::copy(context->scalars, context->device, control.scalars.data(), home->device,
                 control.scalars.size_bytes(), execution);
    }
  }
}

void Engine::Impl::advance_scalars(std::span<const Group> groups) {
  double* const sums = home->scratch.numbers + 2 * busy.size();
  if (std::ranges::any_of(groups, [](const Group& g) { return slice_of(g.rule) > 0; })) {
    share_scalars();
    for (std::size_t i = 0; i < busy.size(); ++i) {
      const DeviceContext& context = *busy[i];
      const auto count = std::ranges::count_if(
          context.reduced, [&](std::size_t j) { return !context.batch.jobs[j].factored; });
      context.backend->reduce(Phase::distances, context.scratch.decision);
      exchange(context, Phase::distances);
      const double* totals =
          count > 0 ? context.batch.reductions[context.batch.jobs[context.reduced[0]].reduction].totals
                    : nullptr;
      context.backend->sum_pairs(totals, count, context.scratch.numbers + 2 * i);
      if (&context != home) {
        cuda::copy(home->scratch.numbers + 2 * i, home->device, context.scratch.numbers + 2 * i,
                   context.device, 2 * sizeof(double), execution);
      }
    }
    home->backend->sum_pairs(home->scratch.numbers, busy.size(), sums);
    if (control.exchange_sums) {
      control.exchange_sums(vector_at(sums, 2, DType::float64, home->device), Shard::no_mesh);
    }
  }
  advanced.assign(control.scalars.size() / rules::max_scalars, false);
  for (const Group& group : groups) {
    if (!scalars_of(group.rule).empty() && !advanced[group.scalars]) {
      advanced[group.scalars] = true;
      home->backend->advance(group, &control.scalars[group.scalars * rules::max_scalars], sums,
                             home->scratch.decision);
    }
  }
  share_scalars();
}

}  // namespace thalweg
