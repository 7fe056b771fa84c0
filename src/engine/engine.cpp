// The step: prepare, begin, apply and end.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "cuda/memory.hpp"
#include "engine/impl.hpp"
#include "plan/message.hpp"

namespace thalweg {
namespace {

using core::Job;
using core::Task;

bool needs_norm(const Control& control) { return control.max_grad_norm || control.measures_norm; }

std::array<const void*, 3> live_options_of(const Group& group) {
  return {group.lr.data, group.betas[0].data, group.betas[1].data};
}

}  // namespace

StalledError::StalledError(std::optional<std::size_t> index)
    : std::runtime_error(
          message(index ? "its gradient is not finite, and " : "the gradient norm is not finite, and ", limit,
                  " steps in a row have been skipped, so training has stopped",
                  index ? "" : ". No gradient here is the cause: look at the other ranks")),
      index_(index) {}

Engine::Impl::Site& Engine::Impl::site(Device device) {
  if (const auto found = std::ranges::find(sites, device, &Site::device); found != sites.end()) {
    return *found;
  }
  sites.push_back(
      {device, device.is_cuda() ? core::make_cuda_backend(device.index) : core::make_cpu_backend()});
  return sites.back();
}

/// Finds what a step of the plan needs.
void Engine::Impl::take_stock() {
  busy.clear();
  averages = norm_parts = 0;
  has_sharded_sums = false;
  for (const Task& task : plan.tasks()) {
    if (!task.present) {
      continue;
    }
    if (std::ranges::find(busy, task.device, &Site::device) == busy.end()) {
      busy.push_back(&site(task.device));
    }
    if (task.job.accumulators > 0) {
      averages = std::max<std::size_t>(averages, task.accumulators.back().average + 1);
    }
    has_sharded_sums = has_sharded_sums || (task.job.survey != Job::no_survey && task.survey.mesh >= 0);
    norm_parts = std::max<std::size_t>(norm_parts, std::max(task.job.norm_part + 1, 0));
  }
}

void Engine::Impl::check_step(std::span<const Group> groups, const Control& control) const {
  for (const Group& group : groups) {
    validate_running(group.rule);
  }
  if (!prepared || !std::ranges::equal(groups, forms, {}, [](const Group& g) { return form_of(g.rule); }) ||
      !std::ranges::equal(groups, live_options, {}, live_options_of)) {
    refuse("the step was not prepared for these groups: call prepare() first");
  }
  validate(control);
  check_scalars(groups, control);
  if (averages > control.averages.size()) {
    refuse("the parameters have ", averages, " averages but the control has ", control.averages.size());
  }
  if (needs_norm(control) && norm_parts > std::max<std::size_t>(control.norm_parts.size(), 1)) {
    refuse("the parameters have ", norm_parts, " norm parts but the control has ", control.norm_parts.size());
  }
}

/// The free tasks go first, all at once. Then the entangled ones go singly and in order. Their averages must
/// see every update, so those wait for the end of the step.
void Engine::Impl::fill_batches(std::span<const std::size_t> indices, bool ends_step) {
  const std::span<const Task> tasks = plan.tasks();
  batches_hold_all = false;
  for (Site* site : busy) {
    core::Batch& batch = site->batch;
    const auto is_here = [&](const Task& task) { return task.present && task.device == site->device; };
    bool any_entangled = false;
    batch.clear();
    for (const std::size_t i : indices) {
      any_entangled = any_entangled || tasks[i].entangled;
      if (is_here(tasks[i]) && !applied[i] && !tasks[i].entangled) {
        batch.add(tasks[i]);
      }
    }
    batch.end_wave();
    if (!any_entangled) {
      continue;
    }
    for (const std::size_t i : indices) {
      if (is_here(tasks[i]) && !applied[i] && tasks[i].entangled && tasks[i].is_stepped()) {
        batch.add(tasks[i]).accumulators = 0;
        batch.end_wave();
      }
    }
    for (const Task& task : tasks.first(ends_step ? tasks.size() : 0)) {
      if (is_here(task) && task.entangled && task.job.accumulators > 0) {
        Job& job = batch.add(task);
        job.rule = Job::no_rule;
        job.norm_part = -1;
        batch.end_wave();
      }
    }
  }
}

void Engine::Impl::load(std::span<const Group> groups) {
  for (Site* site : busy) {
    site->backend->begin(execution);
    place_surveys(*site, groups);
    site->backend->load(site->batch, groups);
  }
}

/// The GPUs get their work first, so that they run while the CPU does its own.
void Engine::Impl::run() const {
  if (step->only_decides) {
    return;
  }
  for (const bool cuda : {true, false}) {
    for (const Site* site : busy) {
      if (site->device.is_cuda() == cuda) {
        const core::Verdict* verdict = step->home != nullptr ? site->scratch.verdict : nullptr;
        factor(*site, verdict);
        site->backend->step(verdict);
      }
    }
  }
}

/// Leaves each part's sum of squares, over all devices, on the home device.
void Engine::Impl::sum_squares(Site& home, std::span<double> parts) const {
  const bool alone = busy.size() == 1 && busy[0] == &home;
  for (std::size_t part = 0; part < parts.size(); ++part) {
    const auto number = static_cast<std::int32_t>(part);
    if (alone) {
      home.backend->sum_squares(number, &parts[part]);
      continue;
    }
    for (std::size_t i = 0; i < busy.size(); ++i) {
      busy[i]->backend->sum_squares(number, busy[i]->scratch.numbers + i);
    }
    for (std::size_t i = 0; i < busy.size(); ++i) {
      if (busy[i] != &home) {
        cuda::copy(home.scratch.numbers + i, home.device, busy[i]->scratch.numbers + i, busy[i]->device,
                   sizeof(double), execution);
      }
    }
    home.backend->sum(home.scratch.numbers, busy.size(), &parts[part]);
  }
}

/// Leaves the verdict in every busy site's scratch, and returns the site that reached it.
Engine::Impl::Site& Engine::Impl::decide(const Control& control) {
  Site& home = site(control.device);
  ++steps;
  home.backend->begin(execution);
  home.scratch = home.backend->scratch(2 * busy.size() + 2);
  for (Site* other : busy) {
    other->scratch = other->backend->scratch(2 * busy.size() + 2);
  }

  core::Decision decision;
  if (needs_norm(control)) {
    const auto parts =
        control.norm_parts.empty() ? std::span(home.scratch.numbers + busy.size(), 1) : control.norm_parts;
    sum_squares(home, parts);
    if (control.exchange) {
      control.exchange();
    }
    decision.norm_parts = parts.data();
    decision.part_count = static_cast<std::int32_t>(parts.size());
    decision.max_grad_norm = control.max_grad_norm.value_or(0);
  }
  decision.grad_scale = control.grad_scale;
  decision.found_inf = control.found_inf;
  decision.report = control.report;
  decision.outcome = control.outcome;
  decision.skipped_in_a_row = home.scratch.skipped_in_a_row;
  decision.average_count = static_cast<std::int32_t>(control.averages.size());
  std::copy(control.averages.begin(), control.averages.end(), decision.averages.begin());
  home.backend->decide(decision, home.scratch.verdict);

  home.decided = steps;
  for (Site* other : busy) {
    if (other != &home) {
      other->decided = steps;
      cuda::copy(other->scratch.verdict, other->device, home.scratch.verdict, home.device,
                 sizeof(core::Verdict), execution);
    }
  }
  return home;
}

/// This waits for the GPU once for each parameter, on the way to an error.
std::optional<std::size_t> Engine::Impl::first_bad_gradient(const Step& ended) {
  batches_hold_all = false;
  for (const std::size_t i : everyone) {
    const Task& task = plan.tasks()[i];
    if (!task.is_stepped()) {
      continue;
    }
    Site& own = site(task.device);
    own.batch.clear();
    own.batch.add(task).norm_part = 0;
    place_surveys(own, ended.groups);
    own.backend->load(own.batch, ended.groups);
    double sum = 0;
    own.backend->sum_squares(0, own.device.is_cuda() ? own.scratch.numbers : &sum);
    if (own.device.is_cuda()) {
      cuda::copy(&sum, {}, own.scratch.numbers, own.device, sizeof sum, execution);
    }
    if (!std::isfinite(sum)) {
      return i;
    }
  }
  return std::nullopt;
}

Engine::Engine() : impl_(std::make_unique<Impl>()) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::prepare(std::span<const Group> groups, std::span<const Parameter> parameters) {
  Impl& impl = *impl_;
  const bool was_prepared = std::exchange(impl.prepared, false);
  impl.forms.clear();
  impl.live_options.clear();
  for (const Group& group : groups) {
    impl.forms.push_back(form_of(group.rule));
    impl.live_options.push_back(live_options_of(group));
  }
  if (impl.plan.update(groups, impl.forms, parameters) || !was_prepared) {
    impl.batches_hold_all = false;
    impl.take_stock();
    impl.everyone.resize(parameters.size());
    std::iota(impl.everyone.begin(), impl.everyone.end(), 0);
    impl.applied.resize(parameters.size());
  }
  impl.prepared = true;
}

void Engine::begin(std::span<const Group> groups, const Control& control, const Execution& execution) {
  Impl& impl = *impl_;
  impl.step.reset();
  impl.check_step(groups, control);
  impl.applied.assign(impl.applied.size(), false);
  if (!impl.batches_hold_all) {
    impl.fill_batches(impl.everyone, true);
    impl.batches_hold_all = true;
  }
  impl.execution = execution;
  impl.exchange_sums = control.exchange_sums;
  impl.place_scalars(control);
  impl.load(groups);
  const bool decides = needs_norm(control) || control.grad_scale.data != nullptr ||
                       control.found_inf.data != nullptr || !control.averages.empty() ||
                       !control.scalars.empty() || control.outcome != nullptr;
  Impl::Site* home = decides ? &impl.decide(control) : nullptr;
  if (!control.scalars.empty() && control.outcome == nullptr) {
    impl.advance_scalars(*home, groups, control);
  }
  impl.step = {groups, control.averages.size(), home, control.max_grad_norm.has_value(),
               control.outcome != nullptr};
}

/// Throws unless a step has begun, and the parameters, which may have been prepared since, still suit it.
void Engine::Impl::check_open() const {
  if (!step || !prepared) {
    refuse("no step has begun: call prepare() and begin() first");
  }
  const auto lacks_verdict = [&](const Site* site) {
    return step->home != nullptr && site->decided != steps;
  };
  if (averages > step->averages || std::ranges::any_of(busy, lacks_verdict) ||
      !std::ranges::equal(step->groups, forms, {}, [](const Group& g) { return form_of(g.rule); })) {
    refuse("the parameters have other groups, averages or devices than when the step began");
  }
}

void Engine::apply(std::span<const std::size_t> indices) {
  Impl& impl = *impl_;
  impl.check_open();
  std::vector<bool>& after = impl.applied_after;
  after = impl.applied;
  for (const std::size_t i : indices) {
    if (i >= after.size() || after[i]) {
      refuse("parameter ", i,
             i >= after.size() ? " does not exist" : " has been stepped already in this step");
    }
    after[i] = true;
  }
  impl.fill_batches(indices, false);
  impl.load(impl.step->groups);
  impl.run();
  impl.applied.swap(after);
}

void Engine::end() {
  Impl& impl = *impl_;
  if (!impl.step || !impl.prepared || !impl.batches_hold_all) {
    impl.check_open();
    impl.fill_batches(impl.everyone, true);
    impl.load(impl.step->groups);
  }
  impl.run();
  const Impl::Step ended = *std::exchange(impl.step, std::nullopt);
  // A GPU writes this count straight to the CPU's memory.
  if (ended.clips &&
      *static_cast<volatile std::int64_t*>(ended.home->scratch.skipped_in_a_row) >= StalledError::limit) {
    throw StalledError(impl.first_bad_gradient(ended));
  }
}

}  // namespace thalweg
