#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "plan/message.hpp"
#include "plan/task.hpp"
#include "standalone/optimizer_impl.hpp"

namespace thalweg {
namespace {

void check_bits(const char* name, int bits) {
  if (bits != 32 && bits != 8) {
    refuse(name, " is ", bits, "; it must be 32 or 8");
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

}  // namespace

core::Owned standalone::allocate(const Slot& slot, const TensorView& weight, const Execution& execution) {
  const bool shaped = slot.extent == Slot::Extent::element;
  core::Owned tensor(shaped ? weight : core::vector_of(slot.size_beside(weight), weight.device), slot.dtype(),
                     execution);
  if (slot.initial != 0) {
    const std::array<std::int64_t, 1> shape{tensor.view().size};
    const std::array<std::int64_t, 1> strides{0};
    const core::Owned filled(core::vector_of(shape[0], {}), slot.dtype(), execution);
    recode({Format::float64, TensorView(std::span(&slot.initial, 1)).with_shape(shape, strides)},
           {slot.format, filled.view()});
    tensor.write(filled.view().data, execution);
  }
  return tensor;
}

void Optimizer::Impl::Trained::allocate(const Rule& rule, const Execution& execution) {
  const TensorView view = weight.view();
  slots = slots_of(rule, {view.dtype, quantized, master_weights, view.shape.size() < 2});
  tensors.reserve(slots.size());
  for (const Slot& slot : slots) {
    views.push_back(tensors.emplace_back(standalone::allocate(slot, view, execution)).view());
  }
  remainder = view_of(Slot::Role::remainder);
}

TensorView Optimizer::Impl::Trained::view_of(Slot::Role role) const {
  const auto found = std::ranges::find(slots, role, &Slot::role);
  return found != slots.end() ? views[found - slots.begin()] : TensorView();
}

Parameter Optimizer::Impl::Trained::parameter(std::size_t id) const {
  Parameter result;
  result.weight = weight.view();
  result.grad = writes > 0 ? sum.view() : grad.view();
  result.grad_scales = writes > 0 ? sum_scales.view() : TensorView();
  result.quantized = quantized;
  result.master_weights = master_weights;
  result.id = static_cast<std::uint32_t>(id);
  if (result.grad.present()) {
    result.group = static_cast<int>(group);
    result.slots = views;
  } else {
    result.slots = {&remainder, 1};
  }
  return result;
}

void Optimizer::Impl::Trained::set_grad(const TensorRef& tensor) {
  if (tensor.view().present()) {
    core::check_floating(tensor.view(), "gradient");
    weight.check_matches(tensor, "gradient");
  }
  grad.assign(tensor, weight.transposed());
}

Optimizer::Impl::Trained& Optimizer::Impl::entry(std::string_view name) {
  const auto found = index.find(name);
  if (found == index.end()) {
    refuse("there is no parameter \"", name, "\"");
  }
  return entries[found->second];
}

Group& Optimizer::Impl::group(std::size_t number) {
  if (number >= groups.size()) {
    refuse("group is ", number, "; it must be below ", groups.size());
  }
  return groups[number];
}

void Optimizer::Impl::check_rule(const Rule& rule, std::size_t number) {
  validate(rule);
  const Rule& old = group(number).rule;
  check_live_lr({rule, groups[number].lr}, {});
  if ((form_of(old) != form_of(rule) || slice_of(old) != slice_of(rule)) &&
      std::any_of(entries.begin(), entries.end(), [&](const Trained& e) { return e.group == number; })) {
    refuse("group ", number, " already holds state for ", name_of(old), ", and this ", name_of(rule),
           " keeps other state");
  }
}

Average& Optimizer::Impl::follow(Average average) {
  if (averages.size() == Control::max_averages) {
    refuse("at most ", Control::max_averages, " averages may follow one optimizer");
  }
  Average::Impl& impl = *average.impl_;
  impl.follows = true;
  for (const Trained& entry : entries) {
    impl.add(impl.make_entry(entry.name, entry.weight, entry.remainder));
  }
  prepared = false;
  return averages.emplace_back(std::move(average));
}

void Optimizer::Impl::check_not_in_closure(const char* action) const {
  if (in_closure) {
    refuse("cannot ", action, " from inside a step's closure");
  }
}

void Optimizer::Impl::place_scalars() {
  const auto prodigy = std::ranges::find_if(groups, [](const Group& g) { return slice_of(g.rule) > 0; });
  std::size_t rows = 0;
  for (std::size_t g = 0; g < groups.size(); ++g) {
    groups[g].scalars = slice_of(groups[g].rule) > 0 ? prodigy - groups.begin() : g;
    rows = scalars_of(groups[g].rule).empty() ? rows : std::max(rows, groups[g].scalars + 1);
  }
  const auto held = static_cast<std::size_t>(scalars.view().size);
  if (rows * rules::max_scalars > held && report.present()) {
    std::vector<double> numbers(rows * rules::max_scalars);
    if (held > 0) {
      scalars.read(numbers.data(), options.execution);
    }
    scalars = core::Owned(numbers, report.view().device, options.execution);
  }
}

void Optimizer::Impl::prepare() {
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
                   [&](const Average& average) { return average.impl_->entries[i].accumulator.view(); });
    parameters.push_back(core::naming(entries[i].name, [&] { return entries[i].parameter(i); }));
    parameters.back().averages = own;
    parameters.back().seed = seed;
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
  place_scalars();
  control = {.device = report.view().device,
             .max_grad_norm = options.max_grad_norm,
             .grad_scale = options.grad_scale,
             .report = report.numbers()};
  validate(control);
  control.scalars = {scalars.numbers(), static_cast<std::size_t>(scalars.view().size)};
  control.averages = samplings;
  looks_ahead = std::any_of(groups.begin(), groups.end(), look_ahead);
  prepared = true;
}

core::Owned Optimizer::Impl::master_of(const Trained& entry) {
  const TensorView weight = entry.weight.view();
  core::Owned master(weight, working_dtype(weight.dtype), options.execution);
  engine.read_master(weight, entry.remainder, master.view(), options.execution);
  return master;
}

/// It comes from the weights, so replicas agree, and an optimizer that is made again gets other noise.
void Optimizer::Impl::choose_seed() {
  std::int64_t sum = 0;
  for (const Trained& entry : entries) {
    if (const TensorView weight = entry.weight.view();
        entry.quantized || !entry.master_weights || entry.sum_scales.present()) {
      const core::Owned copy(weight, weight.dtype, options.execution);
      core::assign(engine, copy.view(), weight, options.execution);
      std::vector<std::int16_t> bits(copy.bytes() / sizeof(std::int16_t));
      copy.read(bits.data(), options.execution);
      sum = std::accumulate(bits.begin(), bits.end(), sum);
    }
  }
  seed = static_cast<std::uint32_t>(static_cast<std::uint64_t>(sum) * 0x9e3779b97f4a7c15U >> 32);
  prepare();
}

void Optimizer::Impl::refresh() {
  const auto has_moved = [&](std::size_t i) {
    const Trained& entry = entries[i];
    return core::naming(entry.name, [&] {
      return entry.weight.view().data != parameters[i].weight.data ||
             (entry.writes == 0 && entry.grad.view().data != parameters[i].grad.data);
    });
  };
  if (!prepared || std::any_of(movable.begin(), movable.end(), has_moved)) {
    prepare();
  }
}

void Optimizer::Impl::begin_step(bool has_closure) {
  check_not_in_closure("step");
  for (const Average& average : averages) {
    average.impl_->check_not_applied("step");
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
  if (steps == 0) {
    choose_seed();
  }
}

void Optimizer::Impl::finish_step() {
  for (std::size_t a = 0; a < samplings.size(); ++a) {
    samplings[a] = averages[a].impl_->sampling_for(steps + 1);
  }
  const auto count_step = [&] {
    ++steps;
    for (Trained& entry : entries) {
      prepared = std::exchange(entry.writes, 0) == 0 && prepared;
    }
  };
  try {
    engine.step(groups, control, options.execution);
    count_step();
  } catch (const StalledError& error) {
    count_step();
    throw std::runtime_error(error.index()
                                 ? message("parameter \"", entries[*error.index()].name, "\": ", error.what())
                                 : error.what());
  }
}

Optimizer::Optimizer(const Rule& rule, OptimizerOptions options) : impl_(new Impl{std::move(options)}) {
  validate(Control{.max_grad_norm = impl_->options.max_grad_norm});
  check_bits("grad_bits", impl_->options.grad_bits);
  add_group(rule, {.schedule = impl_->options.schedule, .lr = impl_->options.lr});
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

std::size_t Optimizer::add_group(const Rule& rule, GroupOptions options) {
  impl_->check_not_in_closure("add a group");
  validate(rule);
  options.state_bits = options.state_bits.value_or(impl_->options.state_bits);
  check_bits("state_bits", *options.state_bits);
  const Group group{rule, options.lr};
  check_live_lr(group, options.schedule);
  if (options.schedule) {
    impl_->rates.emplace_back(impl_->groups.size(), 0);
  }
  impl_->groups.push_back(group);
  impl_->group_options.push_back(std::move(options));
  impl_->prepared = false;
  return impl_->groups.size() - 1;
}

void Optimizer::add(std::string name, const TensorRef& weight, const TensorRef& grad, std::size_t group) {
  Impl& impl = *impl_;
  impl.check_not_in_closure("add a parameter");
  const Execution& execution = impl.options.execution;
  Impl::Trained entry{std::move(name), group, core::Borrowed(weight), {}};
  const TensorView view = entry.weight.view();
  core::naming(entry.name, [&] {
    if (impl.index.contains(entry.name)) {
      refuse("that name is taken");
    }
    const Group& chosen = impl.group(group);
    Parameter alone;
    alone.weight = view;
    core::Task().plan(alone, nullptr);  // Before its size is trusted.
    entry.set_grad(grad);

    entry.quantized = impl.group_options[group].state_bits == 8 && worth_quantizing(view);
    entry.master_weights = impl.group_options[group].master_weights.value_or(impl.options.master_weights);
    entry.allocate(chosen.rule, execution);
    if (look_ahead(chosen) != nullptr) {
      entry.unshifted = core::Owned(view, view.dtype, execution);
    }
    Parameter whole = entry.parameter(0);
    whole.grad = whole.grad.present() ? whole.grad : view;
    whole.slots = entry.views;
    core::Task().plan(whole, &chosen);
  });

  std::vector<Average::Impl::Averaged> averaged;
  for (const Average& average : impl.averages) {
    averaged.push_back(average.impl_->make_entry(entry.name, entry.weight, entry.remainder));
  }
  for (std::size_t a = 0; a < averaged.size(); ++a) {
    impl.averages[a].impl_->add(std::move(averaged[a]));
  }
  if (impl.entries.empty()) {
    impl.report =
        core::Owned(std::array{0.0, std::numeric_limits<double>::quiet_NaN()}, view.device, execution);
  }
  impl.index.emplace(entry.name, impl.entries.size());
  impl.entries.push_back(std::move(entry));
  impl.prepared = false;
}

void Optimizer::set_grad(std::string_view name, const TensorRef& grad) {
  Impl::Trained& entry = impl_->entry(name);
  core::naming(name, [&] { entry.set_grad(grad); });
  impl_->prepared = false;
}

void Optimizer::accumulate(std::string_view name, const TensorRef& grad) {
  Impl& impl = *impl_;
  const Execution& execution = impl.options.execution;
  Impl::Trained& entry = impl.entry(name);
  core::naming(name, [&] {
    core::check_floating(grad.view(), "gradient");
    entry.weight.check_matches(grad, "gradient");
  });
  const TensorView weight = entry.weight.view();
  if (!entry.sum.present()) {
    const bool quantized = impl.options.grad_bits == 8 && worth_quantizing(weight);
    if (const Blocks blocks = blocks_of(weight); quantized) {
      entry.sum_scales = {core::vector_of(blocks.rows * blocks.per_row, weight.device), DType::float32,
                          execution};
    }
    entry.sum = {weight, quantized ? DType::int8 : working_dtype(weight.dtype), execution};
  }

  const core::Borrowed borrowed(grad, entry.weight);
  TensorView given = borrowed.view();
  const TensorView sum = entry.sum.view();
  if (!entry.sum_scales.present()) {
    const std::size_t count = entry.writes > 0 ? 2 : 1;
    impl.engine.combine(std::span<const TensorView>(std::array{given, sum}).first(count),
                        std::span<const double>(std::array{1.0, 1.0}).first(count), sum, execution);
  } else {
    core::Owned packed;
    if (!core::is_row_major(given)) {
      packed = {given, given.dtype, execution};
      core::assign(impl.engine, packed.view(), given, execution);
      given = packed.view();
    }
    const Encoded blocks{Format::gradient8, sum, entry.sum_scales.view()};
    const Rounding rounding{.step = entry.tensors[0].numbers(),
                            .id = static_cast<std::uint32_t>(impl.index.find(name)->second) + impl.seed,
                            .write = entry.writes + 1};
    entry.writes > 0 ? impl.engine.accumulate(given, blocks, rounding, execution)
                     : impl.engine.encode(given, blocks, rounding, execution);
  }
  impl.prepared = entry.writes++ > 0 && impl.prepared;
}

const Rule& Optimizer::rule(std::size_t group) const { return impl_->group(group).rule; }

void Optimizer::set_rule(const Rule& rule, std::size_t group) {
  impl_->check_not_in_closure("change a rule");
  impl_->check_rule(rule, group);
  impl_->groups[group].rule = rule;
  impl_->prepared = false;
}

double Optimizer::lr(std::size_t group) const { return lr_of(impl_->group(group).rule); }

void Optimizer::set_lr(double lr, std::size_t group) {
  Rule changed = rule(group);
  lr_of(changed) = lr;
  validate(changed);
  if (impl_->group_options[group].schedule || impl_->groups[group].lr.data != nullptr) {
    refuse("group ", group, " takes its lr from a schedule or from the GPU, which would overrule this one");
  }
  impl_->groups[group].rule = changed;
}

Average& Optimizer::follow(const Swa& options) {
  return impl_->follow(Average(options, impl_->options.execution));
}
Average& Optimizer::follow(const Ema& options) {
  return impl_->follow(Average(options, impl_->options.execution));
}

void Optimizer::step() {
  Impl& impl = *impl_;
  impl.begin_step(false);
  impl.finish_step();
}

void Optimizer::step(const std::function<void()>& closure) {
  Impl& impl = *impl_;
  const Execution& execution = impl.options.execution;
  const auto for_each_shifted = [&](const auto& visit) {
    for (const Impl::Trained& entry : impl.entries) {
      if (const Nag* nag = look_ahead(impl.groups[entry.group])) {
        visit(entry.weight.view(), entry.unshifted.view(), entry.view_of(Slot::Role::values), *nag);
      }
    }
  };
  using View = const TensorView&;
  impl.begin_step(true);
  for_each_shifted([&](View weight, View unshifted, View, const Nag&) {
    core::assign(impl.engine, unshifted, weight, execution);
  });
  core::use_then_restore(
      [&] {
        for_each_shifted([&](View weight, View, View velocity, const Nag& nag) {
          impl.engine.combine(std::array{weight, velocity}, std::array{1.0, -nag.lr * nag.momentum}, weight,
                              execution);
        });
        impl.in_closure = true;
        closure();
      },
      [&] {
        impl.in_closure = false;
        for_each_shifted([&](View weight, View unshifted, View, const Nag&) {
          core::assign(impl.engine, weight, unshifted, execution);
        });
      });
  impl.refresh();  // The closure may have moved a gradient.
  impl.finish_step();
}

void Optimizer::evaluate(const std::function<void()>& use) {
  Impl& impl = *impl_;
  impl.check_not_in_closure("evaluate");
  const Execution& execution = impl.options.execution;
  std::vector<std::pair<TensorView, core::Owned>> kept;
  core::use_then_restore(
      [&] {
        for (const Impl::Trained& entry : impl.entries) {
          const auto* rule = std::get_if<AdamWScheduleFree>(&impl.groups[entry.group].rule);
          if (rule == nullptr || entry.tensors[0].number(0, execution) == 0) {
            continue;
          }
          const TensorView weight = entry.weight.view();
          const core::Owned y = impl.master_of(entry);
          core::Owned copy(weight, weight.dtype, execution);
          core::assign(impl.engine, copy.view(), weight, execution);
          kept.emplace_back(weight, std::move(copy));
          impl.engine.combine(std::array{y.view(), entry.view_of(Slot::Role::values)},
                              std::array{1 / rule->betas[0], 1 - 1 / rule->betas[0]}, weight, execution);
        }
        impl.in_closure = true;
        use();
      },
      [&] {
        impl.in_closure = false;
        for (auto last = kept.rbegin(); last != kept.rend(); ++last) {
          core::assign(impl.engine, last->first, last->second.view(), execution);
        }
      });
}

std::int64_t Optimizer::steps() const { return impl_->steps; }

double Optimizer::grad_norm() const {
  return impl_->report.present() ? impl_->report.number(1, impl_->options.execution)
                                 : std::numeric_limits<double>::quiet_NaN();
}

std::int64_t Optimizer::skipped_steps() const {
  return impl_->report.present()
             ? static_cast<std::int64_t>(impl_->report.number(0, impl_->options.execution))
             : 0;
}

}  // namespace thalweg
