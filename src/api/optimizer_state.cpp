// An optimizer's state as others see it: decoded, and in files.

#include <cstring>
#include <limits>

#include "api/optimizer_parts.hpp"
#include "core/message.hpp"

namespace thalweg {
namespace {

/// Calls visit(name, number) for each of a rule's options, and keeps what it leaves in `number`.
/// An absent optional is NaN.
template <class Visit>
struct AsNumbers {
  const Visit& visit;

  void operator()(const char* name, double& value, rules::Range /*range*/) const { visit(name, value); }
  void operator()(const char* name, std::array<double, 2>& pair, rules::Range /*range*/) const {
    visit(message(name, "[0]"), pair[0]);
    visit(message(name, "[1]"), pair[1]);
  }
  void operator()(const char* name, std::optional<double>& value, rules::Range /*range*/) const {
    double number = value.value_or(std::numeric_limits<double>::quiet_NaN());
    visit(name, number);
    value = std::isnan(number) ? std::nullopt : std::optional(number);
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
void for_each_option(Rule& rule, const Visit& visit) {
  const AsNumbers<Visit> numbers{visit};
  std::visit([&](auto& options) { options.options(numbers); }, rule);
}

double number_in(const std::vector<char>& bytes) {
  double number = 0;
  std::memcpy(&number, bytes.data(), sizeof number);
  return number;
}

}  // namespace

/// All that is saved: the step count, each group's options, the state, the averages, and last any weights.
struct Optimizer::Parts::Listing {
  std::deque<api::Owned> copies;  ///< Of what the optimizer does not hold as a tensor of its own.
  std::vector<api::Record> records;

  Listing(Parts& parts, Contents contents) {
    parts.check_not_in_closure("save or load the optimizer");
    const Execution& execution = parts.options.execution;
    const auto add_number = [&](std::string name, double value, std::size_t counts) {
      records.push_back(
          {std::move(name), &copies.emplace_back(std::array{value}, Device{}, execution), counts});
    };
    const auto add = [&](std::string name, api::Owned& tensor, std::size_t counts, bool transposed = false) {
      if (tensor.present()) {
        records.push_back({std::move(name), &tensor, counts, transposed});
      }
    };
    add_number("steps", static_cast<double>(parts.steps), 1);
    for (std::size_t g = 0; g < parts.groups.size(); ++g) {
      Rule& rule = parts.groups[g].rule;
      for_each_option(rule, [&](const std::string& option, double value) {
        add_number(message("groups/", g, "/", name_of(rule), "/", option), value, 0);
      });
    }
    add("report", parts.report, 1);
    for (Entry& entry : parts.entries) {
      const std::string prefix = message("state/", entry.group, "/", entry.name, "/");
      const auto states = state_of(parts.groups[entry.group].rule);
      add(prefix + "counters", entry.counters, 1);
      add(prefix + "remainder", entry.remainder, 0, entry.weight.transposed());
      for (std::size_t s = 0; s < max_states; ++s) {
        if (entry.values[s].present()) {
          add(prefix + states[s].name, entry.values[s], 0, entry.weight.transposed());
          add(prefix + states[s].name + "_scales", entry.scales[s], 0);
        }
      }
    }
    for (std::size_t a = 0; a < parts.averages.size(); ++a) {
      parts.averages[a].parts_->check_not_applied("save or load the optimizer");
      parts.averages[a].parts_->list_records(message("averages/", a, "/"), records);
    }
    for (std::size_t i = 0; contents == Contents::state_and_weights && i < parts.entries.size(); ++i) {
      const Entry& entry = parts.entries[i];
      const TensorView weight = api::naming(entry.name, [&] { return entry.weight.view(); });
      add("weights/" + entry.name, copies.emplace_back(weight, weight.dtype, execution), 0,
          entry.weight.transposed());
      api::assign(parts.engine, copies.back().view(), weight, execution);
    }
  }
};

std::vector<double> Optimizer::state(std::string_view name, std::string_view key) const {
  const Execution& execution = parts_->options.execution;
  const Parts::Entry& entry = parts_->entry(name);
  const Rule& rule = parts_->groups[entry.group].rule;
  const char* product = product_name_of(rule);
  if (key == "step" || (product != nullptr && key == product)) {
    return {entry.counters.number(key == "step" ? 0 : 1, execution)};
  }
  const auto states = state_of(rule);
  for (std::size_t s = 0; s < max_states; ++s) {
    if (entry.values[s].present() && key == states[s].name) {
      const api::Owned values = entry.values[s].on_cpu(execution);
      const api::Owned scales = entry.scales[s].on_cpu(execution);
      std::vector<double> decoded(values.view().size);
      TensorView target = std::span(decoded);
      const auto shape = values.view().shape;
      const std::array<std::int64_t, 2> by_column{1, shape.empty() ? 0 : shape[0]};
      if (entry.weight.transposed()) {
        target = target.with_shape(shape, by_column);
      }
      recode({values.view(), scales.view()}, {target, {}});
      return decoded;
    }
  }
  refuse("parameter \"", name, "\" has no state \"", key, "\"");
}

void Optimizer::save(const std::filesystem::path& path, Contents contents) const {
  api::write_state_file(path, Parts::Listing(*parts_, contents).records, parts_->options.execution);
}

void Optimizer::load(const std::filesystem::path& path, Contents contents) {
  Parts& parts = *parts_;
  const Parts::Listing listing(parts, contents);
  const auto bytes = api::read_state_file(path, listing.records);

  std::vector<Group> groups = parts.groups;
  std::size_t next = 1;
  for (std::size_t g = 0; g < groups.size(); ++g) {
    for_each_option(groups[g].rule,
                    [&](const std::string&, double& value) { value = number_in(bytes[next++]); });
    try {
      parts.check_rule(groups[g].rule, g);
    } catch (const std::invalid_argument& error) {
      throw std::runtime_error(message("cannot load ", path, ": ", error.what()));
    }
  }

  api::restore(listing.records, bytes, parts.options.execution);
  parts.steps = static_cast<std::int64_t>(number_in(bytes[0]));
  parts.groups = groups;
  parts.prepared = false;
  for (std::size_t i = 0; contents == Contents::state_and_weights && i < parts.entries.size(); ++i) {
    const api::Owned& saved = listing.copies[listing.copies.size() - parts.entries.size() + i];
    api::assign(parts.engine, parts.entries[i].weight.view(), saved.view(), parts.options.execution);
  }
}

}  // namespace thalweg
