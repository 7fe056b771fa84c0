#include "thalweg/engine.hpp"

#include <algorithm>
#include <list>

#include "core/backend.hpp"
#include "core/message.hpp"
#include "cuda/memory.hpp"

namespace thalweg {
namespace {

using core::Access;
using core::Walk;

/// What a plan assumes about a group.
struct Signature {
  std::size_t rule;
  std::array<rules::Narrowest, max_states> states;
  std::array<const void*, 3> live_options;

  explicit Signature(const Group& group)
      : rule(group.rule.index()),
        states(),
        live_options{group.lr.data, group.betas[0].data, group.betas[1].data} {
    std::visit(
        [&](const auto& options) {
          const auto own = options.state();
          std::transform(own.begin(), own.end(), states.begin(),
                         [](const rules::State& s) { return s.narrowest; });
        },
        group.rule);
  }
  bool operator==(const Signature&) const = default;
};

/// All that the engine keeps for one device.
struct Site {
  Device device;
  std::unique_ptr<core::Backend> backend;
  core::Plan plan{};
  core::WaveSorter sorter{};
  core::Backend::Scratch scratch{};
};

void check_scalar(const ScalarView& scalar, const char* name, Device device) {
  if (scalar.data != nullptr && (scalar.device != device || !is_floating(scalar.dtype))) {
    refuse(name, " is ", scalar.dtype, " on ", scalar.device, "; it must be floating-point and on ", device);
  }
}

}  // namespace

void validate(const Sampling& sampling) {
  if (sampling.decay && !rules::up_to_one.contains(*sampling.decay)) {
    refuse("decay is ", *sampling.decay, "; it must be in [0, 1]");
  }
  if (sampling.start < 0) {
    refuse("start is ", sampling.start, "; it must be 0 or more");
  }
  if (sampling.every < 1) {
    refuse("every is ", sampling.every, "; it must be 1 or more");
  }
}

void validate(const Control& control) {
  if (control.max_grad_norm && !(*control.max_grad_norm > 0)) {
    refuse("max_grad_norm is ", *control.max_grad_norm, "; it must be in (0, inf]");
  }
  check_scalar(control.grad_scale, "grad_scale", control.device);
  check_scalar(control.found_inf, "found_inf", control.device);
  if (control.averages.size() > Control::max_averages) {
    refuse(control.averages.size(), " averages follow one step; the limit is ", Control::max_averages);
  }
  for (const Sampling& sampling : control.averages) {
    validate(sampling);
    if (sampling.counts == nullptr) {
      refuse("an average has no counts");
    }
  }
}

struct Engine::Parts {
  std::list<Site> sites;
  std::vector<Site*> busy;  ///< The sites that have jobs.
  std::vector<Signature> signatures;
  bool prepared = false;
  std::size_t averages = 0;    ///< How many the prepared parameters refer to.
  std::size_t norm_parts = 0;  ///< Likewise.
  core::Bundle bundle;

  Site& site(Device device) {
    const auto found =
        std::find_if(sites.begin(), sites.end(), [&](const Site& s) { return s.device == device; });
    if (found != sites.end()) {
      return *found;
    }
    sites.push_back(
        {device, device.is_cuda() ? core::make_cuda_backend(device.index) : core::make_cpu_backend()});
    return sites.back();
  }

  void add(const Parameter& parameter, std::size_t index, std::span<const Group> groups) {
    const bool stepped = parameter.group != Parameter::no_group;
    if (stepped && static_cast<std::size_t>(parameter.group) >= groups.size()) {
      refuse("its group is ", parameter.group, " but there are ", groups.size());
    }
    site(parameter.weight.device).plan.add(parameter, index, stepped ? &groups[parameter.group] : nullptr);
    averages = std::max(averages, parameter.averages.size());
    if (stepped && parameter.norm_part >= 0) {
      norm_parts = std::max(norm_parts, static_cast<std::size_t>(parameter.norm_part) + 1);
    }
  }

  void check_step(std::span<const Group> groups, const Control& control) const {
    for (const Group& group : groups) {
      validate(group.rule);
    }
    if (!prepared || !std::equal(groups.begin(), groups.end(), signatures.begin(), signatures.end(),
                                 [](const Group& g, const Signature& s) { return Signature(g) == s; })) {
      refuse("the step was not prepared for these groups: call prepare() first");
    }
    validate(control);
    if (averages > control.averages.size()) {
      refuse("the parameters have ", averages, " averages but the control has ", control.averages.size());
    }
    if (control.max_grad_norm && norm_parts > std::max<std::size_t>(control.norm_parts.size(), 1)) {
      refuse("the parameters have ", norm_parts, " norm parts but the control has ",
             control.norm_parts.size());
    }
  }

  /// Leaves each part's sum of squares, over all devices, on the home device.
  void sum_squares(Site& home, std::span<double> parts, const Execution& execution) const {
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

  /// Leaves the verdict in every busy site's scratch.
  void decide(const Control& control, const Execution& execution) {
    Site& home = site(control.device);
    home.backend->begin(execution);
    home.scratch = home.backend->scratch(busy.size() + 1);
    for (Site* other : busy) {
      other->scratch = other->backend->scratch(busy.size() + 1);
    }

    core::Decision decision;
    if (control.max_grad_norm) {
      const auto parts =
          control.norm_parts.empty() ? std::span(home.scratch.numbers + busy.size(), 1) : control.norm_parts;
      sum_squares(home, parts, execution);
      if (control.exchange) {
        control.exchange();
      }
      decision.norm_parts = parts.data();
      decision.part_count = static_cast<std::int32_t>(parts.size());
      decision.max_grad_norm = *control.max_grad_norm;
    }
    decision.grad_scale = control.grad_scale;
    decision.found_inf = control.found_inf;
    decision.report = control.report;
    decision.average_count = static_cast<std::int32_t>(control.averages.size());
    std::copy(control.averages.begin(), control.averages.end(), decision.averages.begin());
    home.backend->decide(decision, home.scratch.verdict);

    for (const Site* other : busy) {
      if (other != &home) {
        cuda::copy(other->scratch.verdict, other->device, home.scratch.verdict, home.device,
                   sizeof(core::Verdict), execution);
      }
    }
  }

  /// Fills `bundle`, and returns the back end to run it on.
  core::Backend& gather(const TensorView& lead, const char* lead_name, Access access,
                        std::span<const TensorView> others, const char* name, const Execution& execution) {
    bundle.operands.clear();
    bundle.geometry.clear();
    bundle.size = lead.size;
    Walk walk(lead, lead_name, Walk::Order::memory, bundle.geometry);
    core::check_floating(lead, lead_name);
    bundle.operands.push_back(walk.operand(lead, lead_name, access));
    for (const TensorView& view : others) {
      core::check_floating(view, name);
      bundle.operands.push_back(walk.operand(view, name, Access::read));
    }
    core::Backend& backend = *site(lead.device).backend;
    backend.begin(execution);
    return backend;
  }
};

Engine::Engine() : parts_(std::make_unique<Parts>()) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::prepare(std::span<const Group> groups, std::span<const Parameter> parameters) {
  Parts& parts = *parts_;
  parts.prepared = false;
  parts.averages = parts.norm_parts = 0;
  parts.signatures.clear();
  for (const Group& group : groups) {
    validate(group.rule);
    parts.signatures.emplace_back(group);
  }
  for (Site& site : parts.sites) {
    site.plan.clear();
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    try {
      parts.add(parameters[i], i, groups);
    } catch (const std::invalid_argument& error) {
      throw ParameterError(i, error.what());
    }
  }
  parts.busy.clear();
  for (Site& site : parts.sites) {
    if (!site.plan.jobs.empty()) {
      site.sorter.sort(site.plan);
      parts.busy.push_back(&site);
    }
  }
  parts.prepared = true;
}

void Engine::step(std::span<const Group> groups, const Control& control, const Execution& execution) {
  Parts& parts = *parts_;
  parts.check_step(groups, control);
  for (Site* site : parts.busy) {
    site->backend->begin(execution);
    site->backend->load(site->plan, groups);
  }
  const bool decided = control.max_grad_norm || control.grad_scale.data != nullptr ||
                       control.found_inf.data != nullptr || !control.averages.empty();
  if (decided) {
    parts.decide(control, execution);
  }
  // The GPUs get their work first, so that they run while the CPU does its own.
  for (const bool cuda : {true, false}) {
    for (Site* site : parts.busy) {
      if (site->device.is_cuda() == cuda) {
        site->backend->step(decided ? site->scratch.verdict : nullptr);
      }
    }
  }
}

void Engine::combine(std::span<const TensorView> inputs, std::span<const double> coefficients,
                     const TensorView& out, const Execution& execution) {
  if (inputs.empty() || inputs.size() != coefficients.size()) {
    refuse("a combination needs one coefficient for each input, and one input or more; got ", inputs.size(),
           " inputs and ", coefficients.size(), " coefficients");
  }
  core::Backend& backend = parts_->gather(out, "output", Access::write, inputs, "input", execution);
  const core::Bundle& bundle = parts_->bundle;
  if (bundle.size == 0) {
    return;
  }
  for (std::size_t i = 1; i < bundle.operands.size(); ++i) {
    if (core::partly_overlap(bundle.operands[0], bundle.operands[i], bundle.geometry.data(), bundle.size)) {
      refuse("the output partly overlaps input ", i - 1);
    }
  }
  backend.combine(bundle, coefficients);
}

void Engine::gram(const TensorView& origin, std::span<const TensorView> points, const TensorView& sums,
                  const Execution& execution) {
  if (points.empty() || points.size() > max_gram_points) {
    refuse("a Gram matrix takes 1 to ", max_gram_points, " points; got ", points.size());
  }
  const auto entries = static_cast<std::int64_t>(points.size() * gram_columns);
  void* out = core::packed(sums, "Gram matrix", DType::float64, entries, origin.device, Access::write);
  core::Backend& backend = parts_->gather(origin, "origin", Access::read, points, "point", execution);
  if (origin.size > 0) {
    backend.gram(parts_->bundle, static_cast<double*>(out));
  }
}

}  // namespace thalweg
