// The step: whole, or in pieces between `begin` and `end`.

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/impl.hpp"
#include "plan/message.hpp"

namespace thalweg {
namespace {

std::array<const void*, 3> live_options_of(const Group& group) {
  return {group.lr.data, group.betas[0].data, group.betas[1].data};
}

void check_groups(std::span<const Group> groups) {
  for (const Group& group : groups) {
    validate_running(group.rule);
    const Sgd* sgd = std::get_if<Sgd>(&group.rule);
    if (group.takes_updates && (sgd == nullptr || sgd->momentum != 0 || sgd->maximize)) {
      refuse("a group that takes updates must have Sgd with just lr and weight_decay");
    }
  }
}

void find_forms(std::span<const Group> groups, std::vector<int>& forms) {
  forms.clear();
  for (const Group& group : groups) {
    forms.push_back(form_of(group.rule));
  }
}

}  // namespace

StalledError::StalledError(std::optional<std::size_t> index)
    : std::runtime_error(
          message(index ? "its gradient is not finite, and " : "the gradient norm is not finite, and ", limit,
                  " steps in a row have been skipped, so training has stopped",
                  index ? "" : ". No gradient here is the cause: look at the other ranks")),
      index_(index) {}

void Engine::Impl::check_prepared(std::span<const Group> groups) const {
  check_groups(groups);
  if (!prepared || !std::ranges::equal(groups, forms, {}, [](const Group& g) { return form_of(g.rule); }) ||
      !std::ranges::equal(groups, live_options, {}, live_options_of)) {
    refuse("the step was not prepared for these groups: call prepare() first");
  }
}

void Engine::Impl::check_control(std::span<const Group> groups, const Needs& needs) const {
  check_scalars(groups);
  if (needs.has_sharded_sums && !control.exchange_sums) {
    refuse("some parameters are shards, and the control has no exchange_sums");
  }
  if (needs.averages > control.averages.size()) {
    refuse("the parameters have ", needs.averages, " averages but the control has ", control.averages.size());
  }
  if ((control.max_grad_norm || control.late_norm) &&
      needs.norm_parts > std::max<std::size_t>(control.norm_parts.size(), 1)) {
    refuse("the parameters have ", needs.norm_parts, " norm parts but the control has ",
           control.norm_parts.size());
  }
}

/// Checks and loads the prepared parameters, decides the step, and advances the groups' scalars.
void Engine::Impl::start(std::span<const Group> groups, const Control& given, const Execution& where,
                         bool in_pieces) {
  has_begun = false;
  check_prepared(groups);
  validate(given);
  control = given;
  execution = where;
  check_control(groups, plan_needs);
  progress.assign(plan.tasks().size(), Progress::waiting);
  if (in_pieces || !batches_hold_all) {
    fill_batches(in_pieces ? Share::all : Share::rest);
    batches_hold_all = !in_pieces;
  }
  load(groups);

  const bool has_norm = control.max_grad_norm || control.late_norm;
  const bool decides = has_norm || control.grad_scale.data != nullptr || control.found_inf.data != nullptr ||
                       !control.averages.empty() || !control.scalars.empty() || control.outcome != nullptr;
  home = decides ? &context_of(control.device) : nullptr;
  if (!decides) {
    return;
  }
  reserve_scratch();
  if (has_norm) {
    double* const own = home->backend->room(core::Backend::Room::norm, 1);  // A later step may need it.
    norm_parts = control.norm_parts.empty() ? std::span(own, 1) : control.norm_parts;
  }
  if (control.late_norm && in_pieces) {
    for (double& part : norm_parts) {
      home->backend->sum(nullptr, 0, &part, false);
    }
  } else if (has_norm) {
    sum_squares(false);
  }
  decide(in_pieces ? core::Moment::beginning : core::Moment::whole);
  share_decision();
  if (!control.scalars.empty()) {
    advance_scalars(groups);
  }
}

/// Loads more batches for the step that has begun. They may be on devices that it has not met.
void Engine::Impl::resume(std::span<const Group> groups, bool has_gradients) {
  load(groups);
  if (home != nullptr) {
    reserve_scratch();
    share_decision();
    share_scalars();
  }
  if (control.late_norm && has_gradients) {
    sum_squares(true);
  }
}

/// The GPUs get their work first, so that they run while the CPU does its own.
void Engine::Impl::run() const {
  for (const bool cuda : {true, false}) {
    for (const DeviceContext* context : busy) {
      if (context->device.is_cuda() == cuda) {
        const core::StepDecision* decision = home != nullptr ? context->scratch.decision : nullptr;
        factor(*context, decision);
        context->backend->step(decision);
      }
    }
  }
}

void Engine::Impl::take_piece(std::span<const Group> groups, std::span<const Parameter> parameters,
                              Share share, double update_scale) {
  if (!has_begun || !prepared) {
    refuse("no step has begun: call prepare() and begin() first");
  }
  check_groups(groups);
  find_forms(groups, piece_forms);
  piece.update(groups, piece_forms, parameters);
  find_needs(piece.tasks(), piece_needs);
  check_control(groups, piece_needs);
  progress.resize(plan.tasks().size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const core::Task& task = piece.tasks()[i];
    const std::size_t id = parameters[i].id;
    if (id >= progress.size() || (i > 0 && id <= parameters[i - 1].id)) {
      throw ParameterError(i, "its id must be a prepared parameter's index, and above the one before");
    }
    if (progress[id] != Progress::waiting) {
      throw ParameterError(i, "it has been stepped already in this step");
    }
    if (!task.is_stepped() || (share == Share::updates && !task.takes_update)) {
      throw ParameterError(i, task.is_stepped() ? "its group takes no updates" : "it has no group");
    }
  }
  fill_batches(share, update_scale);
  resume(groups, share == Share::gradients);
  for (const core::Task& task : piece.tasks()) {
    if (task.takes_update == (share == Share::updates)) {
      const bool aliased = task.aliased || plan.tasks()[task.job.id].aliased;
      progress[task.job.id] = aliased ? Progress::to_be_averaged : Progress::done;
    }
  }
  run();
}

void Engine::Impl::check_stalled(std::optional<std::uint32_t> bad_gradient) const {
  // A GPU writes this count straight to the CPU's memory.
  if (control.max_grad_norm &&
      *static_cast<volatile std::int64_t*>(home->scratch.skipped_in_a_row) >= StalledError::limit) {
    const auto tasks = plan.tasks();
    const auto bad = std::ranges::find_if(
        tasks, [&](const core::Task& one) { return one.is_stepped() && one.job.id == bad_gradient; });
    throw StalledError(bad != tasks.end() ? std::optional<std::size_t>(bad - tasks.begin()) : std::nullopt);
  }
}

Engine::Engine() : impl_(std::make_unique<Impl>()) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::prepare(std::span<const Group> groups, std::span<const Parameter> parameters) {
  Impl& impl = *impl_;
  const bool was_prepared = std::exchange(impl.prepared, false);
  find_forms(groups, impl.forms);
  impl.live_options.clear();
  for (const Group& group : groups) {
    impl.live_options.push_back(live_options_of(group));
  }
  if (impl.plan.update(groups, impl.forms, parameters) || !was_prepared) {
    impl.batches_hold_all = false;
    impl.find_needs(impl.plan.tasks(), impl.plan_needs);
  }
  impl.prepared = true;
}

void Engine::step(std::span<const Group> groups, const Control& control, const Execution& execution) {
  impl_->start(groups, control, execution, false);
  impl_->run();
  impl_->check_stalled(bad_gradient());
}

void Engine::begin(std::span<const Group> groups, const Control& control, const Execution& execution) {
  impl_->start(groups, control, execution, true);
  impl_->has_begun = true;
}

void Engine::apply(std::span<const Group> groups, std::span<const Parameter> parameters) {
  impl_->take_piece(groups, parameters, Impl::Share::gradients, 0);
}

void Engine::commit(std::span<const Group> groups, std::span<const Parameter> parameters, double scale) {
  if (!(scale > 0 && std::isfinite(scale))) {
    refuse("the scale of the updates is ", scale, "; it must be in (0, inf)");
  }
  impl_->take_piece(groups, parameters, Impl::Share::updates, scale);
}

void Engine::end(std::span<const Group> groups) {
  Impl& impl = *impl_;
  if (!impl.has_begun) {
    refuse("no step has begun: call prepare() and begin() first");
  }
  impl.check_prepared(groups);
  impl.check_control(groups, impl.plan_needs);
  impl.progress.resize(impl.plan.tasks().size());
  impl.fill_batches(Impl::Share::rest);
  impl.resume(groups, true);
  impl.has_begun = false;
  impl.run();
  if (impl.control.late_norm || !impl.control.averages.empty()) {
    impl.decide(core::Moment::end);
  }
  impl.check_stalled(bad_gradient());
}

void Engine::abandon() { impl_->has_begun = false; }

bool Engine::has_begun() const { return impl_->has_begun; }

bool Engine::has_stepped(std::size_t index) const {
  return impl_->has_begun && index < impl_->progress.size() &&
         impl_->progress[index] != Impl::Progress::waiting;
}

}  // namespace thalweg
