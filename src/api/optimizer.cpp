#include <algorithm>
#include <limits>

#include "api/optimizer_parts.hpp"
#include "core/message.hpp"
#include "core/plan.hpp"

namespace thalweg {
namespace {

void check_state_bits(int bits) {
  if (bits != 32 && bits != 8) {
    refuse("state_bits is ", bits, "; it must be 32 or 8");
  }
}

double& lr_of(Rule& rule) {
  return std::visit([](auto& options) -> double& { return options.lr; }, rule);
}

const Nag* look_ahead(const Group& group) {
  const Nag* nag = std::get_if<Nag>(&group.rule);
  return nag != nullptr && nag->form == Nag::Form::look_ahead ? nag : nullptr;
}

void check_live_lr(const Group& group, const Schedule& schedule) {
  if (group.lr.data != nullptr && (schedule || look_ahead(group) != nullptr)) {
    refuse(
        "an lr on the GPU cannot go with a schedule or with look-ahead NAG, which both need it on the CPU");
  }
}

/// Sets every element of a state.
void fill(api::Owned& values, double value, const Execution& execution) {
  TensorView constant(std::span<const double>(&value, 1));
  const std::array<std::int64_t, 1> shape{values.view().size};
  const std::array<std::int64_t, 1> strides{0};
  api::Owned filled(api::vector_of(shape[0], {}), values.view().dtype, execution);
  recode({constant.with_shape(shape, strides), {}}, {filled.view(), {}});
  values.write(filled.view().data, execution);
}

}  // namespace

Parameter Optimizer::Parts::Entry::parameter(std::size_t id) const {
  Parameter result;
  result.weight = weight.view();
  result.grad = grad.view();
  result.group = result.grad.present() ? static_cast<int>(group) : Parameter::no_group;
  result.remainder = remainder.view();
  for (std::size_t s = 0; s < max_states; ++s) {
    result.state[s] = {values[s].view(), scales[s].view()};
  }
  result.step = counters.numbers();
  result.product = counters.numbers() + 1;
  result.id = static_cast<std::uint32_t>(id);
  return result;
}

void Optimizer::Parts::Entry::set_grad(const TensorRef& tensor) {
  if (tensor.view().present()) {
    core::check_floating(tensor.view(), "gradient");
    weight.check_matches(tensor, "gradient");
  }
  grad.assign(tensor, weight.transposed());
}

Optimizer::Parts::Entry& Optimizer::Parts::entry(std::string_view name) {
  const auto found = index.find(name);
  if (found == index.end()) {
    refuse("there is no parameter \"", name, "\"");
  }
  return entries[found->second];
}

Group& Optimizer::Parts::group(std::size_t number) {
  if (number >= groups.size()) {
    refuse("group is ", number, "; it must be below ", groups.size());
  }
  return groups[number];
}

void Optimizer::Parts::check_rule(const Rule& rule, std::size_t number) {
  validate(rule);
  const Rule& old = group(number).rule;
  check_live_lr({rule, groups[number].lr}, {});
  const auto old_states = state_of(old);
  const auto new_states = state_of(rule);
  const bool same = old.index() == rule.index() &&
                    std::equal(old_states.begin(), old_states.end(), new_states.begin(),
                               [](const auto& a, const auto& b) { return a.narrowest == b.narrowest; });
  if (!same &&
      std::any_of(entries.begin(), entries.end(), [&](const Entry& e) { return e.group == number; })) {
    refuse("group ", number, " already holds state for ", name_of(old), ", and this ", name_of(rule),
           " keeps other state");
  }
}

Average& Optimizer::Parts::follow(Average average) {
  if (averages.size() == Control::max_averages) {
    refuse("at most ", Control::max_averages, " averages may follow one optimizer");
  }
  Average::Parts& parts = *average.parts_;
  parts.follows = true;
  for (const Entry& entry : entries) {
    parts.add(parts.make_entry(entry.name, entry.weight, entry.remainder.view()));
  }
  prepared = false;
  return averages.emplace_back(std::move(average));
}

void Optimizer::Parts::check_not_in_closure(const char* action) const {
  if (in_closure) {
    refuse("cannot ", action, " from inside a step's closure");
  }
}

void Optimizer::Parts::prepare() {
  prepared = false;
  if (entries.empty()) {
    refuse("the optimizer has no parameters: call add() first");
  }
  parameters.clear();
  movable.clear();
  accumulators.resize(entries.size() * averages.size());
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const auto own = std::span(accumulators).subspan(i * averages.size(), averages.size());
    std::transform(averages.begin(), averages.end(), own.begin(),
                   [&](const Average& average) { return average.parts_->entries[i].accumulator.view(); });
    parameters.push_back(api::naming(entries[i].name, [&] { return entries[i].parameter(i); }));
    parameters.back().averages = own;
    if (entries[i].weight.can_move() || entries[i].grad.can_move()) {
      movable.push_back(i);
    }
  }
  try {
    engine.prepare(groups, parameters);
  } catch (const ParameterError& error) {
    refuse("parameter \"", entries[error.index()].name, "\": ", error.what());
  }
  samplings.resize(averages.size());
  control = {.device = report.view().device,
             .max_grad_norm = options.max_grad_norm,
             .grad_scale = options.grad_scale,
             .report = report.numbers()};
  validate(control);
  control.averages = samplings;
  looks_ahead = std::any_of(groups.begin(), groups.end(), look_ahead);
  prepared = true;
}

void Optimizer::Parts::refresh() {
  const auto has_moved = [&](std::size_t i) {
    const Entry& entry = entries[i];
    return api::naming(entry.name, [&] {
      return entry.weight.view().data != parameters[i].weight.data ||
             entry.grad.view().data != parameters[i].grad.data;
    });
  };
  if (!prepared || std::any_of(movable.begin(), movable.end(), has_moved)) {
    prepare();
  }
}

void Optimizer::Parts::begin_step(bool has_closure) {
  check_not_in_closure("step");
  for (const Average& average : averages) {
    average.parts_->check_not_applied("step");
  }
  refresh();
  if (looks_ahead && !has_closure) {
    refuse("look-ahead NAG needs the gradient at a shifted point: pass step() a closure that computes it");
  }
  for (auto& [g, rate] : rates) {
    rate = group_options[g].schedule(steps + 1);
    if (!rules::non_negative.contains(rate)) {
      refuse("the schedule of group ", g, " gives lr ", rate, " for step ", steps + 1,
             "; it must be in [0, inf)");
    }
  }
  for (const auto& [g, rate] : rates) {
    lr_of(groups[g].rule) = rate;
  }
}

void Optimizer::Parts::finish_step() {
  for (std::size_t a = 0; a < samplings.size(); ++a) {
    samplings[a] = averages[a].parts_->sampling_for(steps + 1);
  }
  engine.step(groups, control, options.execution);
  ++steps;
}

Optimizer::Optimizer(const Rule& rule, OptimizerOptions options) : parts_(new Parts{std::move(options)}) {
  validate(Control{.max_grad_norm = parts_->options.max_grad_norm});
  add_group(rule, {.schedule = parts_->options.schedule, .lr = parts_->options.lr});
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

std::size_t Optimizer::add_group(const Rule& rule, GroupOptions options) {
  parts_->check_not_in_closure("add a group");
  validate(rule);
  options.state_bits = options.state_bits.value_or(parts_->options.state_bits);
  check_state_bits(*options.state_bits);
  const Group group{rule, options.lr};
  check_live_lr(group, options.schedule);
  if (options.schedule) {
    parts_->rates.emplace_back(parts_->groups.size(), 0);
  }
  parts_->groups.push_back(group);
  parts_->group_options.push_back(std::move(options));
  parts_->prepared = false;
  return parts_->groups.size() - 1;
}

void Optimizer::add(std::string name, const TensorRef& weight, const TensorRef& grad, std::size_t group) {
  Parts& parts = *parts_;
  parts.check_not_in_closure("add a parameter");
  const Execution& execution = parts.options.execution;
  Parts::Entry entry{std::move(name), group, api::Borrowed(weight), {}};
  const TensorView view = entry.weight.view();
  api::naming(entry.name, [&] {
    if (parts.index.contains(entry.name)) {
      refuse("that name is taken");
    }
    const Group& chosen = parts.group(group);
    Parameter alone;
    alone.weight = view;
    core::Plan().add(alone, 0, nullptr);  // Before its size is trusted.
    entry.set_grad(grad);

    const bool narrow = parts.group_options[group].state_bits == 8 && worth_narrowing(view);
    entry.counters = api::Owned(std::array{0.0, 1.0}, view.device, execution);
    if (const auto dtype = remainder_dtype(view.dtype, narrow)) {
      entry.remainder = api::Owned(view, *dtype, execution);
    }
    const auto states = state_of(chosen.rule);
    for (std::size_t s = 0; s < max_states; ++s) {
      if (states[s].narrowest == rules::Narrowest::unused) {
        continue;
      }
      const DType dtype = state_dtype(states[s].narrowest, view.dtype, narrow);
      entry.values[s] = api::Owned(view, dtype, execution);
      if (has_scales(dtype)) {
        const Blocks blocks = blocks_of(view);
        entry.scales[s] =
            api::Owned(api::vector_of(blocks.rows * blocks.per_row, view.device), DType::float32, execution);
      }
      if (states[s].initial != 0) {
        fill(entry.values[s], states[s].initial, execution);
      }
    }
    if (look_ahead(chosen) != nullptr) {
      entry.unshifted = api::Owned(view, view.dtype, execution);
    }
    Parameter whole = entry.parameter(0);
    whole.grad = whole.grad.present() ? whole.grad : view;
    core::Plan().add(whole, 0, &chosen);
  });

  std::vector<Average::Parts::Entry> averaged;
  for (const Average& average : parts.averages) {
    averaged.push_back(average.parts_->make_entry(entry.name, entry.weight, entry.remainder.view()));
  }
  for (std::size_t a = 0; a < averaged.size(); ++a) {
    parts.averages[a].parts_->add(std::move(averaged[a]));
  }
  if (parts.entries.empty()) {
    parts.report =
        api::Owned(std::array{0.0, std::numeric_limits<double>::quiet_NaN()}, view.device, execution);
  }
  parts.index.emplace(entry.name, parts.entries.size());
  parts.entries.push_back(std::move(entry));
  parts.prepared = false;
}

void Optimizer::set_grad(std::string_view name, const TensorRef& grad) {
  Parts::Entry& entry = parts_->entry(name);
  api::naming(name, [&] { entry.set_grad(grad); });
  parts_->prepared = false;
}

const Rule& Optimizer::rule(std::size_t group) const { return parts_->group(group).rule; }

void Optimizer::set_rule(const Rule& rule, std::size_t group) {
  parts_->check_not_in_closure("change a rule");
  parts_->check_rule(rule, group);
  parts_->groups[group].rule = rule;
  parts_->prepared = false;
}

double Optimizer::lr(std::size_t group) const { return lr_of(parts_->group(group).rule); }

void Optimizer::set_lr(double lr, std::size_t group) {
  Rule changed = rule(group);
  lr_of(changed) = lr;
  validate(changed);
  if (parts_->group_options[group].schedule || parts_->groups[group].lr.data != nullptr) {
    refuse("group ", group, " takes its lr from a schedule or from the GPU, which would overrule this one");
  }
  parts_->groups[group].rule = changed;
}

Average& Optimizer::follow(const Swa& options) {
  return parts_->follow(Average(options, parts_->options.execution));
}
Average& Optimizer::follow(const Ema& options) {
  return parts_->follow(Average(options, parts_->options.execution));
}

void Optimizer::step() {
  Parts& parts = *parts_;
  parts.begin_step(false);
  parts.finish_step();
}

void Optimizer::step(const std::function<void()>& closure) {
  Parts& parts = *parts_;
  const Execution& execution = parts.options.execution;
  const auto for_each_shifted = [&](const auto& visit) {
    for (const Parts::Entry& entry : parts.entries) {
      if (const Nag* nag = look_ahead(parts.groups[entry.group])) {
        visit(entry.weight.view(), entry.unshifted.view(), entry.values[0].view(), *nag);
      }
    }
  };
  using View = const TensorView&;
  parts.begin_step(true);
  for_each_shifted([&](View weight, View unshifted, View, const Nag&) {
    api::assign(parts.engine, unshifted, weight, execution);
  });
  api::use_then_restore(
      [&] {
        for_each_shifted([&](View weight, View, View velocity, const Nag& nag) {
          parts.engine.combine(std::array{weight, velocity}, std::array{1.0, -nag.lr * nag.momentum}, weight,
                               execution);
        });
        parts.in_closure = true;
        closure();
      },
      [&] {
        parts.in_closure = false;
        for_each_shifted([&](View weight, View unshifted, View, const Nag&) {
          api::assign(parts.engine, weight, unshifted, execution);
        });
      });
  parts.refresh();  // The closure may have moved a gradient.
  parts.finish_step();
}

std::int64_t Optimizer::steps() const { return parts_->steps; }

double Optimizer::grad_norm() const {
  return parts_->report.present() ? parts_->report.number(1, parts_->options.execution)
                                  : std::numeric_limits<double>::quiet_NaN();
}

std::int64_t Optimizer::skipped_steps() const {
  return parts_->report.present()
             ? static_cast<std::int64_t>(parts_->report.number(0, parts_->options.execution))
             : 0;
}

}  // namespace thalweg
