#include "plan/message.hpp"
#include "plan/task.hpp"
#include "standalone/average_impl.hpp"
#include "thalweg/power_profile.hpp"

namespace thalweg {
namespace {

constexpr int average_file_version = 2;

cuda::Residence residence_of(bool on_cpu) {
  return on_cpu ? cuda::Residence::pinned_host : cuda::Residence::device;
}

Sampling sampling_of(const Ema& options) {
  if (!options.sigma_rel) {
    return {.decay = options.decay, .start = options.start, .every = options.every, .warmup = options.warmup};
  }
  if (options.decay != Ema().decay) {
    refuse("decay and sigma_rel each set the average's length; give one of them");
  }
  return {.start = options.start, .every = options.every, .power = power_exponent(*options.sigma_rel)};
}

}  // namespace

Average::Impl::Averaged Average::Impl::make_entry(std::string name, const core::Borrowed& weight,
                                                  const TensorView& remainder) const {
  core::naming(name, [&] {
    if (index.contains(name)) {
      refuse("that name is taken");
    }
    if (count(1) > 0) {
      refuse("it cannot join an average that already has samples");
    }
    Parameter parameter;
    parameter.weight = weight.view();
    core::Task().plan(parameter, nullptr);
  });
  return {std::move(name), weight, remainder,
          core::Owned(weight.view(), working_dtype(weight.view().dtype), execution, residence)};
}

void Average::Impl::add(Averaged entry) {
  if (entries.empty()) {
    counts = core::Owned(std::array{0.0, 0.0}, entry.weight.view().device, execution);
  }
  index.emplace(entry.name, entries.size());
  entries.push_back(std::move(entry));
}

std::int64_t Average::Impl::count(std::size_t which) const {
  return counts.present() ? static_cast<std::int64_t>(counts.number(which, execution)) : 0;
}

Sampling Average::Impl::sampling_for(std::int64_t step) const {
  Sampling result = sampling;
  result.due = !at || at->is_low_point(step);
  result.counts = counts.numbers();
  return result;
}

void Average::Impl::check_not_applied(const char* action) const {
  if (is_applied) {
    refuse("cannot ", action, " while an average is applied to the weights");
  }
}

void Average::Impl::check_sampled() const {
  if (count(1) == 0) {
    refuse("the average has no sample yet");
  }
}

void Average::Impl::list_records(const std::string& prefix, int version,
                                 std::vector<standalone::Record>& records) {
  if (counts.present()) {
    const char* kind = sampling.decay ? "EMA" : "SWA";
    records.push_back({prefix + (sampling.power ? "power-EMA" : kind) + "/counts", &counts, 2});
  }
  const bool has_warmup = sampling.decay && version > 1;
  warmup = core::Owned(std::array{has_warmup && sampling.warmup ? 1.0 : 0.0}, Device{}, execution);
  if (has_warmup) {
    records.push_back({prefix + "EMA/warmup", &warmup, 1});
  }
  for (Averaged& entry : entries) {
    records.push_back({prefix + "weights/" + entry.name, &entry.accumulator, 0, entry.weight.transposed()});
  }
}

void Average::Impl::take_loaded_options() { sampling.warmup = warmup.number(0, execution) != 0; }

Average::Average(const Swa& options, Execution execution)
    : impl_(new Impl{{.start = options.start, .every = options.every},
                     options.at,
                     residence_of(options.on_cpu),
                     std::move(execution)}) {
  validate(impl_->sampling);
  if (options.at) {
    (*options.at)(1);  // Checks its fields.
    if (options.every != 1) {
      refuse("every is ", options.every, "; with `at` it must be 1, since the schedule chooses the steps");
    }
  }
}

Average::Average(const Ema& options, Execution execution)
    : impl_(
          new Impl{sampling_of(options), std::nullopt, residence_of(options.on_cpu), std::move(execution)}) {
  validate(impl_->sampling);
}

Average::Average(Average&&) noexcept = default;
Average& Average::operator=(Average&&) noexcept = default;
Average::~Average() = default;

void Average::add(std::string name, const TensorRef& weight) {
  if (impl_->follows) {
    refuse("this average follows an optimizer: add \"", name, "\" to that");
  }
  impl_->add(impl_->make_entry(std::move(name), core::Borrowed(weight), {}));
}

void Average::update() {
  Impl& impl = *impl_;
  impl.check_not_applied("take a sample");
  if (impl.entries.empty()) {
    refuse("the average has no weights: call add() first");
  }
  auto& accumulators = impl.accumulators;
  auto& parameters = impl.parameters;
  accumulators.resize(impl.entries.size());
  parameters.resize(impl.entries.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    accumulators[i] = impl.entries[i].accumulator.view();
    parameters[i].weight = impl.entries[i].weight_view();
    parameters[i].slots = {&impl.entries[i].remainder, 1};
    parameters[i].averages = {&accumulators[i], 1};
  }
  Sampling sampling = impl.sampling_for(impl.at && !impl.follows ? impl.count(0) + 1 : 0);
  sampling.forced = impl.follows;
  impl.engine.prepare({}, parameters);
  impl.engine.step({}, {.device = impl.counts.view().device, .averages = {&sampling, 1}}, impl.execution);
}

std::int64_t Average::samples() const { return impl_->count(1); }

void Average::copy_to(std::string_view name, const TensorRef& out) {
  Impl& impl = *impl_;
  impl.check_sampled();
  core::naming(name, [&] {
    const auto found = impl.index.find(name);
    if (found == impl.index.end()) {
      refuse("the average has no such weights");
    }
    const Impl::Averaged& entry = impl.entries[found->second];
    entry.weight.check_matches(out, "output");
    core::assign(impl.engine, core::Borrowed(out, entry.weight).view(), entry.accumulator.view(),
                 impl.execution);
  });
}

void Average::applied(const std::function<void()>& use) {
  Impl& impl = *impl_;
  impl.check_not_applied("apply it again");
  impl.check_sampled();
  const auto assign = [&](const TensorView& to, const TensorView& from) {
    core::assign(impl.engine, to, from, impl.execution);
  };
  std::vector<core::Owned> originals;
  for (const Impl::Averaged& entry : impl.entries) {
    const TensorView weight = entry.weight_view();
    if (weight.read_only) {
      refuse("parameter \"", entry.name, "\" is read-only; use copy_to() for it");
    }
    assign(originals.emplace_back(weight, weight.dtype, impl.execution, impl.residence).view(), weight);
  }
  impl.is_applied = true;
  core::use_then_restore(
      [&] {
        for (const Impl::Averaged& entry : impl.entries) {
          assign(entry.weight.view(), entry.accumulator.view());
        }
        use();
      },
      [&] {
        impl.is_applied = false;
        for (std::size_t i = 0; i < originals.size(); ++i) {
          assign(impl.entries[i].weight.view(), originals[i].view());
        }
      });
}

void Average::save(const std::filesystem::path& path) const {
  std::vector<standalone::Record> records;
  impl_->list_records("", average_file_version, records);
  standalone::write_state_file(path, average_file_version, records, impl_->execution);
}

void Average::load(const std::filesystem::path& path) {
  impl_->check_not_applied("load it");
  std::vector<standalone::Record> records;
  standalone::StateFile file(path, average_file_version);
  impl_->list_records("", file.version(), records);
  standalone::restore(records, file.read(records), impl_->execution);
  impl_->take_loaded_options();
}

}  // namespace thalweg
