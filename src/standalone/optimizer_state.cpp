// An optimizer's state as others see it: decoded, and in files.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "plan/message.hpp"
#include "standalone/optimizer_impl.hpp"
#include "standalone/version_1.hpp"

namespace thalweg {
namespace {

constexpr int optimizer_file_version = 3;

/// Calls visit(name, number) for each of a rule's options, and keeps what it leaves in `number`.
/// An absent optional is NaN.
template <class Visit>
struct AsNumbers {
  const Visit& visit;

  void operator()(const char* name, double& value, rules::Range /*range*/) const { visit(name, value); }
  template <std::size_t N>
  void operator()(const char* name, std::array<double, N>& values, rules::Range /*range*/) const {
    for (std::size_t i = 0; i < N; ++i) {
      visit(message(name, "[", i, "]"), values[i]);
    }
  }
  void operator()(const char* name, std::optional<double>& value, rules::Range /*range*/) const {
    double number = value.value_or(std::numeric_limits<double>::quiet_NaN());
    visit(name, number);
    value = std::isnan(number) ? std::nullopt : std::optional(number);
  }
  void operator()(const char* name, std::optional<double>& first, double& second, rules::Range range) const {
    (*this)(message(name, "[0]").c_str(), first, range);
    visit(message(name, "[1]"), second);
  }
  void operator()(const char* name, bool& flag) const {
    double number = flag ? 1 : 0;
    visit(name, number);
    flag = number != 0;
  }
  template <class Enum, std::size_t N>
  void operator()(const char* name, Enum& value, const std::array<const char*, N>& /*choices*/) const {
    auto number = static_cast<double>(value);
    visit(name, number);
    value = static_cast<Enum>(number >= 0 && number < N ? static_cast<std::size_t>(number) : N);
  }
};

template <class Visit>
void for_each_option(Rule& rule, int version, const Visit& visit) {
  const AsNumbers<Visit> numbers{visit};
  std::visit([&](auto& options) { options.options(numbers); }, rule);
  if (bool* const cautious = cautious_weight_decay_of(rule); cautious != nullptr && version >= 3) {
    numbers("cautious_weight_decay", *cautious);
  }
}

double number_in(const std::vector<char>& bytes) {
  double number = 0;
  std::memcpy(&number, bytes.data(), sizeof number);
  return number;
}

}  // namespace

/// All that is saved: the step count, each group's options, the seed, the state, the averages, and last any
/// weights.
struct Optimizer::Impl::Listing {
  std::deque<core::Owned> copies;  ///< Of what the optimizer does not hold as a tensor of its own.
  std::deque<standalone::Version1State> old_states;  ///< For a file of version 1: one for each parameter.
  std::vector<standalone::Record> records;

  Listing(Impl& impl, Contents contents, int version) {
    impl.check_not_in_closure("save or load the optimizer");
    const Execution& execution = impl.options.execution;
    const auto add_number = [&](std::string name, double value, std::size_t counts) {
      records.push_back(
          {std::move(name), &copies.emplace_back(std::array{value}, Device{}, execution), counts});
    };
    const auto add = [&](std::string name, core::Owned& tensor, std::size_t counts, bool transposed = false) {
      if (tensor.present()) {
        records.push_back({std::move(name), &tensor, counts, transposed});
      }
    };
    add_number("steps", static_cast<double>(impl.steps), 1);
    for (std::size_t g = 0; g < impl.groups.size(); ++g) {
      Rule& rule = impl.groups[g].rule;
      for_each_option(rule, version, [&](const std::string& option, double value) {
        add_number(message("groups/", g, "/", name_of(rule), "/", option), value, 0);
      });
    }
    if (version >= 3) {
      add_number("seed", impl.seed, 1);
    }
    add("report", impl.report, 1);
    impl.place_scalars();
    add("scalars", impl.scalars, 0);
    for (Trained& entry : impl.entries) {
      const std::string prefix = message("state/", entry.group, "/", entry.name, "/");
      if (version == 1) {
        const bool narrow = impl.group_options[entry.group].state_bits == 8;
        old_states.emplace_back(impl.groups[entry.group].rule, entry.weight, narrow)
            .list_records(prefix, records);
        continue;
      }
      for (std::size_t s = 0; s < entry.slots.size(); ++s) {
        const Slot& slot = entry.slots[s];
        add(prefix + slot.key(), entry.tensors[s], slot.role == Slot::Role::step ? 1 : 0,
            slot.extent == Slot::Extent::element && entry.weight.transposed());
      }
    }
    for (std::size_t a = 0; a < impl.averages.size(); ++a) {
      impl.averages[a].impl_->check_not_applied("save or load the optimizer");
      impl.averages[a].impl_->list_records(message("averages/", a, "/"), version, records);
    }
    for (std::size_t i = 0; contents == Contents::state_and_weights && i < impl.entries.size(); ++i) {
      const Trained& entry = impl.entries[i];
      const TensorView weight = core::naming(entry.name, [&] { return entry.weight.view(); });
      add("weights/" + entry.name, copies.emplace_back(weight, weight.dtype, execution), 0,
          entry.weight.transposed());
      core::assign(impl.engine, copies.back().view(), weight, execution);
    }
  }
};

std::vector<double> Optimizer::state(std::string_view name, std::string_view key) const {
  const Execution& execution = impl_->options.execution;
  const Impl::Trained& entry = impl_->entry(name);
  const auto scalars = scalars_of(impl_->groups[entry.group].rule);
  if (const auto found = std::ranges::find(scalars, key); found != scalars.end()) {
    impl_->place_scalars();
    return {impl_->scalars.number(
        impl_->groups[entry.group].scalars * rules::max_scalars + (found - scalars.begin()), execution)};
  }
  if (entry.weight.transposed() && (key == "row_var" || key == "col_var")) {
    key = key == "row_var" ? "col_var" : "row_var";
  }
  for (std::size_t s = 0; s < entry.slots.size(); ++s) {
    const Slot& slot = entry.slots[s];
    if (key != slot.name || slot.role == Slot::Role::remainder) {
      continue;
    }
    const core::Owned values = entry.tensors[s].on_cpu(execution);
    const core::Owned scales =
        traits_of(slot.format).blocked ? entry.tensors[s + 1].on_cpu(execution) : core::Owned();
    std::vector<double> decoded(values.view().size);
    TensorView target = std::span(decoded);
    const auto shape = values.view().shape;
    const std::array<std::int64_t, 2> by_column{1, shape.empty() ? 0 : shape[0]};
    if (entry.weight.transposed() && slot.extent == Slot::Extent::element) {
      target = target.with_shape(shape, by_column);
    }
    recode({slot.format, values.view(), scales.view()}, {Format::float64, target});
    return decoded;
  }
  refuse("parameter \"", name, "\" has no state \"", key, "\"");
}

void Optimizer::save(const std::filesystem::path& path, Contents contents) const {
  standalone::write_state_file(path, optimizer_file_version,
                               Impl::Listing(*impl_, contents, optimizer_file_version).records,
                               impl_->options.execution);
}

void Optimizer::load(const std::filesystem::path& path, Contents contents) {
  Impl& impl = *impl_;
  impl.check_not_in_closure("save or load the optimizer");
  standalone::StateFile file(path, optimizer_file_version);
  const Impl::Listing listing(impl, contents, file.version());
  const auto bytes = file.read(listing.records);

  std::vector<Group> groups = impl.groups;
  std::size_t next = 1;
  for (std::size_t g = 0; g < groups.size(); ++g) {
    for_each_option(groups[g].rule, file.version(),
                    [&](const std::string&, double& value) { value = number_in(bytes[next++]); });
    try {
      impl.check_rule(groups[g].rule, g);
    } catch (const std::invalid_argument& error) {
      throw std::runtime_error(message("cannot load ", path, ": ", error.what()));
    }
  }

  standalone::restore(listing.records, bytes, impl.options.execution);
  for (std::size_t i = 0; i < listing.old_states.size(); ++i) {
    listing.old_states[i].migrate(impl.entries[i].slots, impl.entries[i].tensors, impl.options.execution);
  }
  for (const Average& average : impl.averages) {
    average.impl_->take_loaded_options();
  }
  impl.steps = static_cast<std::int64_t>(number_in(bytes[0]));
  impl.seed = file.version() >= 3 ? static_cast<std::uint32_t>(std::fmod(number_in(bytes[next]), 0x1p32)) : 0;
  impl.groups = groups;
  impl.prepared = false;
  for (std::size_t i = 0; contents == Contents::state_and_weights && i < impl.entries.size(); ++i) {
    const core::Owned& saved = listing.copies[listing.copies.size() - impl.entries.size() + i];
    core::assign(impl.engine, impl.entries[i].weight.view(), saved.view(), impl.options.execution);
  }
}

}  // namespace thalweg
