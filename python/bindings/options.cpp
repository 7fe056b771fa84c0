#include "options.hpp"

#include <nanobind/stl/string_view.h>

#include "plan/message.hpp"

namespace thalweg::python {
namespace {

nb::handle option(nb::handle group, const char* name, nb::handle defaults = {}) {
  nb::handle value = find(group, key_for(name));
  if (!value.is_valid() && defaults.is_valid()) {
    value = find(defaults, key_for(name));
  }
  if (!value.is_valid()) {
    refuse("the group has no option '", name, "'");
  }
  return value;
}

[[noreturn]] void wrong(const char* name, nb::handle value, const char* wanted) {
  PyErr_Clear();
  refuse(name, " is ", nb::repr(value).c_str(), "; it must be ", wanted);
}

double number(const char* name, nb::handle value) {
  const double result = PyFloat_AsDouble(value.ptr());
  if (result == -1 && PyErr_Occurred() != nullptr) {
    wrong(name, value, "a number, or a tensor of one element");
  }
  return result;
}

bool flag(const char* name, nb::handle value) {
  const int truth = PyUnicode_Check(value.ptr()) ? -1 : PyObject_IsTrue(value.ptr());  // "False" is true.
  if (truth < 0) {
    wrong(name, value, "True or False");
  }
  return truth != 0;
}

struct ReadOptions {
  nb::handle group, defaults;
  Device device;
  Viewer& viewer;
  Group& out;

  void read(const char* name, nb::handle value, double& field, ScalarView* live) const {
    if (live != nullptr && device.is_cuda() && !PyFloat_Check(value.ptr())) {
      if (const auto tensor = viewer.try_view(value); tensor && tensor->view.device == device) {
        *live = viewer.scalar(value, name);
        return;
      }
    }
    field = number(name, value);
  }

  void operator()(const char* name, double& field, rules::Range /*range*/) const {
    const bool is_lr = std::string_view(name) == "lr";
    read(name, option(group, name, defaults), field, is_lr ? &out.lr : nullptr);
  }
  template <std::size_t N>
  void operator()(const char* name, std::array<double, N>& field, rules::Range /*range*/) const {
    const nb::handle values = option(group, name, defaults);
    if (PySequence_Size(values.ptr()) != N) {
      wrong(name, values, N == 2 ? "a pair of numbers" : "three numbers");
    }
    for (std::size_t i = 0; i < N; ++i) {
      read(name, nb::object(values[i]), field[i], i < out.betas.size() ? &out.betas[i] : nullptr);
    }
  }
  void operator()(const char* name, std::optional<double>& field, rules::Range /*range*/) const {
    const nb::handle value = option(group, name, defaults);
    field = value.is_none() ? std::nullopt : std::optional(number(name, value));
  }
  void operator()(const char* name, std::optional<double>& first, double& second,
                  rules::Range /*range*/) const {
    const nb::handle pair = option(group, name, defaults);
    if (PySequence_Size(pair.ptr()) != 2) {
      wrong(name, pair, "a pair of numbers, of which the first may be None");
    }
    first = nb::object(pair[0]).is_none() ? std::nullopt : std::optional(number(name, nb::object(pair[0])));
    second = number(name, nb::object(pair[1]));
  }
  void operator()(const char* name, bool& field) const { field = flag(name, option(group, name, defaults)); }
  template <class Enum, std::size_t N>
  void operator()(const char* name, Enum& field, const std::array<const char*, N>& choices) const {
    const nb::handle value = option(group, name, defaults);
    std::string wanted = "one of";
    for (std::size_t i = 0; i < N; ++i) {
      if (value.equal(key_for(choices[i]))) {
        field = static_cast<Enum>(i);
        return;
      }
    }
    for (const char* choice : choices) {
      wanted += message(" '", choice, "'");
    }
    wrong(name, value, wanted.c_str());
  }
};

template <std::size_t I = 0>
Rule find_rule(std::string_view name) {
  if constexpr (I < std::variant_size_v<Rule>) {
    using R = std::variant_alternative_t<I, Rule>;
    return name == R::name ? Rule(R{}) : find_rule<I + 1>(name);
  } else {
    refuse("there is no rule named ", name);
  }
}

}  // namespace

RuleObject::RuleObject(nb::handle object)
    : source(object), defaults(nb::cast<nb::dict>(object.attr(key_for("defaults")))) {
  const nb::object name = object.attr(key_for("name"));
  is_tensor_code = name.is_none();
  if (is_tensor_code) {
    kind = Sgd{};
    decays = nb::cast<bool>(object.attr(key_for("decays")));
  } else {
    kind = find_rule(nb::cast<std::string_view>(name));
  }
}

Group read_group(const RuleObject& rule, nb::handle group, Device device, Viewer& viewer) {
  Group result{.rule = rule.kind, .takes_updates = rule.is_tensor_code};
  const ReadOptions read{group, rule.defaults, device, viewer, result};
  if (rule.is_tensor_code) {
    Sgd& commit = std::get<Sgd>(result.rule);
    read("lr", commit.lr, rules::finite);
    if (rule.decays) {
      read("weight_decay", commit.weight_decay, rules::non_negative);
    }
  } else {
    std::visit([&](auto& options) { options.options(read); }, result.rule);
  }
  const nb::handle cautious = find(group, key_for("cautious_weight_decay"));  // Absent means False.
  if (cautious.is_valid() && (!rule.is_tensor_code || rule.decays) &&
      flag("cautious_weight_decay", cautious)) {
    bool* const field = cautious_weight_decay_of(result.rule);
    if (field == nullptr) {
      refuse(name_of(result.rule), " has no decoupled weight decay, which cautious_weight_decay needs");
    }
    *field = true;
  }
  validate_running(result.rule);
  return result;
}

SharedOptions read_shared_options(nb::handle group) {
  const nb::handle norm = option(group, "max_grad_norm");
  const nb::handle bits = option(group, "state_bits");
  int width = 0;
  if (!nb::try_cast(bits, width) || (width != 32 && width != 8)) {
    wrong("state_bits", bits, "32 or 8");
  }
  if (PyBool_Check(norm.ptr())) {
    wrong("max_grad_norm", norm, "a number or None");
  }
  const nb::handle master = find(group, key_for("master_weights"));  // Absent means True.
  if (master.is_valid() && !PyBool_Check(master.ptr())) {
    wrong("master_weights", master, "True or False");
  }
  const nb::handle format = find(group, key_for("thalweg_format"));
  const bool is_seeded = format.is_valid() && nb::isinstance<nb::tuple>(format) && nb::len(format) == 2 &&
                         nb::object(format[0]).equal(nb::int_(state_format_version + 1));
  const SharedOptions result{
      norm.is_none() ? std::nullopt : std::optional(number("max_grad_norm", norm)),
      width == 8,
      master.ptr() != Py_False,
      flag("differentiable", option(group, "differentiable")),
      is_seeded ? nb::cast<std::uint32_t>(format[1]) : 0,
      format.is_valid() && !is_seeded && format.not_equal(nb::int_(state_format_version))};
  validate(Control{.max_grad_norm = result.max_grad_norm});
  return result;
}

}  // namespace thalweg::python
