#include "api/average_parts.hpp"
#include "core/message.hpp"
#include "core/plan.hpp"

namespace thalweg {
namespace {

cuda::Residence residence_of(bool on_cpu) {
  return on_cpu ? cuda::Residence::pinned_host : cuda::Residence::device;
}

}  // namespace

Average::Parts::Entry Average::Parts::make_entry(std::string name, const api::Borrowed& weight,
                                                 const TensorView& remainder) const {
  api::naming(name, [&] {
    if (index.contains(name)) {
      refuse("that name is taken");
    }
    if (count(1) > 0) {
      refuse("it cannot join an average that already has samples");
    }
    Parameter parameter;
    parameter.weight = weight.view();
    core::Plan().add(parameter, 0, nullptr);
  });
  return {std::move(name), weight, api::Borrowed(remainder),
          api::Owned(weight.view(), working_dtype(weight.view().dtype), execution, residence)};
}

void Average::Parts::add(Entry entry) {
  if (entries.empty()) {
    counts = api::Owned(std::array{0.0, 0.0}, entry.weight.view().device, execution);
  }
  index.emplace(entry.name, entries.size());
  entries.push_back(std::move(entry));
}

std::int64_t Average::Parts::count(std::size_t which) const {
  return counts.present() ? static_cast<std::int64_t>(counts.number(which, execution)) : 0;
}

Sampling Average::Parts::sampling_for(std::int64_t step) const {
  Sampling result = sampling;
  result.due = !at || at->is_low_point(step);
  result.counts = counts.numbers();
  return result;
}

void Average::Parts::check_not_applied(const char* action) const {
  if (is_applied) {
    refuse("cannot ", action, " while an average is applied to the weights");
  }
}

void Average::Parts::check_sampled() const {
  if (count(1) == 0) {
    refuse("the average has no sample yet");
  }
}

void Average::Parts::list_records(const std::string& prefix, std::vector<api::Record>& records) {
  if (counts.present()) {
    records.push_back({prefix + (sampling.decay ? "EMA" : "SWA") + "/counts", &counts, 2});
  }
  for (Entry& entry : entries) {
    records.push_back({prefix + "weights/" + entry.name, &entry.accumulator, 0, entry.weight.transposed()});
  }
}

Average::Average(const Swa& options, Execution execution)
    : parts_(new Parts{{.start = options.start, .every = options.every},
                       options.at,
                       residence_of(options.on_cpu),
                       std::move(execution)}) {
  validate(parts_->sampling);
  if (options.at) {
    (*options.at)(1);  // Checks its fields.
    if (options.every != 1) {
      refuse("every is ", options.every, "; with `at` it must be 1, since the schedule chooses the steps");
    }
  }
}

Average::Average(const Ema& options, Execution execution)
    : parts_(new Parts{{.decay = options.decay, .start = options.start, .every = options.every},
                       std::nullopt,
                       residence_of(options.on_cpu),
                       std::move(execution)}) {
  validate(parts_->sampling);
}

Average::Average(Average&&) noexcept = default;
Average& Average::operator=(Average&&) noexcept = default;
Average::~Average() = default;

void Average::add(std::string name, const TensorRef& weight) {
  if (parts_->follows) {
    refuse("this average follows an optimizer: add \"", name, "\" to that");
  }
  parts_->add(parts_->make_entry(std::move(name), api::Borrowed(weight), {}));
}

void Average::update() {
  Parts& parts = *parts_;
  parts.check_not_applied("take a sample");
  if (parts.entries.empty()) {
    refuse("the average has no weights: call add() first");
  }
  auto& accumulators = parts.accumulators;
  auto& parameters = parts.parameters;
  accumulators.resize(parts.entries.size());
  parameters.resize(parts.entries.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    accumulators[i] = parts.entries[i].accumulator.view();
    parameters[i].weight = parts.entries[i].weight_view();
    parameters[i].remainder = parts.entries[i].remainder.view();
    parameters[i].averages = {&accumulators[i], 1};
  }
  Sampling sampling = parts.sampling_for(parts.at && !parts.follows ? parts.count(0) + 1 : 0);
  sampling.forced = parts.follows;
  parts.engine.prepare({}, parameters);
  parts.engine.step({}, {.device = parts.counts.view().device, .averages = {&sampling, 1}}, parts.execution);
}

std::int64_t Average::samples() const { return parts_->count(1); }

void Average::copy_to(std::string_view name, const TensorRef& out) {
  Parts& parts = *parts_;
  parts.check_sampled();
  api::naming(name, [&] {
    const auto found = parts.index.find(name);
    if (found == parts.index.end()) {
      refuse("the average has no such weights");
    }
    const Parts::Entry& entry = parts.entries[found->second];
    entry.weight.check_matches(out, "output");
    api::assign(parts.engine, api::Borrowed(out, entry.weight).view(), entry.accumulator.view(),
                parts.execution);
  });
}

void Average::applied(const std::function<void()>& use) {
  Parts& parts = *parts_;
  parts.check_not_applied("apply it again");
  parts.check_sampled();
  const auto assign = [&](const TensorView& to, const TensorView& from) {
    api::assign(parts.engine, to, from, parts.execution);
  };
  std::vector<api::Owned> originals;
  for (const Parts::Entry& entry : parts.entries) {
    const TensorView weight = entry.weight_view();
    if (weight.read_only) {
      refuse("parameter \"", entry.name, "\" is read-only; use copy_to() for it");
    }
    assign(originals.emplace_back(weight, weight.dtype, parts.execution, parts.residence).view(), weight);
  }
  parts.is_applied = true;
  api::use_then_restore(
      [&] {
        for (const Parts::Entry& entry : parts.entries) {
          assign(entry.weight.view(), entry.accumulator.view());
        }
        use();
      },
      [&] {
        parts.is_applied = false;
        for (std::size_t i = 0; i < originals.size(); ++i) {
          assign(parts.entries[i].weight.view(), originals[i].view());
        }
      });
}

void Average::save(const std::filesystem::path& path) const {
  std::vector<api::Record> records;
  parts_->list_records("", records);
  api::write_state_file(path, records, parts_->execution);
}

void Average::load(const std::filesystem::path& path) {
  parts_->check_not_applied("load it");
  std::vector<api::Record> records;
  parts_->list_records("", records);
  api::restore(records, api::read_state_file(path, records), parts_->execution);
}

}  // namespace thalweg
