#include "stepper.hpp"

#include <nanobind/stl/optional.h>

#include <algorithm>
#include <unordered_map>

#include "core/message.hpp"

namespace thalweg::python {
namespace {

/// The keys and dtypes of a parameter's state. A null key stands for none.
struct Layout {
  struct State {
    nb::handle values;
    nb::handle scales;
    DType dtype{};
  };

  DType weight;
  bool narrow;
  std::optional<DType> remainder;
  nb::handle product;
  std::array<State, max_states> states;

  Layout(const Rule& rule, DType weight, bool narrow)
      : weight(weight), narrow(narrow), remainder(remainder_dtype(weight, narrow)) {
    if (const char* name = product_name_of(rule)) {
      product = key_for(name);
    }
    const auto all = state_of(rule);
    for (std::size_t s = 0; s < max_states; ++s) {
      if (all[s].narrowest != rules::Narrowest::unused) {
        const DType dtype = state_dtype(all[s].narrowest, weight, narrow);
        states[s] = {key_for(all[s].name, dtype == working_dtype(weight) ? "" : "_codes"),
                     has_scales(dtype) ? key_for(all[s].name, "_scales") : nb::handle(), dtype};
      }
    }
  }
};

}  // namespace

/// One pass over the Python objects, which fills the stepper's arrays.
struct Stepper::Walk {
  Stepper& out;
  nb::handle state;
  nb::handle host;
  nb::list handed_over{};
  nb::list written{};
  std::uint32_t next_id = 0;
  Py_ssize_t state_position = 0;

  [[noreturn]] void blame(nb::handle param, const char* what) const {
    refuse(nb::str(host.attr("describe")(param)).c_str(), ": ", what);
  }

  /// The view of state[key], if it is there in just this form.
  bool fetch(nb::handle entry, nb::handle key, DType dtype, Device device, TensorView& view) {
    const nb::handle tensor = find(entry, key);
    const std::optional<Viewed> found = tensor.is_valid() ? out.viewer_.try_view(tensor) : std::nullopt;
    if (!found || found->view.dtype != dtype || found->view.device != device) {
      return false;
    }
    view = found->view;
    return true;
  }

  bool fetch_counter(nb::handle entry, nb::handle key, Device device, double*& counter) {
    TensorView view;
    const bool found = fetch(entry, key, DType::float64, device, view) && view.size == 1;
    counter = static_cast<double*>(view.data);
    return found;
  }

  /// state[param]. Hashing a tensor runs Python code, so first try the entry after the last one found.
  nb::handle entry_of(nb::handle param) {
    Py_ssize_t next = state_position;
    PyObject* key = nullptr;
    PyObject* entry = nullptr;
    if (PyDict_Next(state.ptr(), &next, &key, &entry) != 0 && key == param.ptr()) {
      state_position = next;
      return entry;
    }
    return find(state, param);
  }

  /// False if any of the state is missing or in another form.
  bool fetch_state(nb::handle param, const Layout& layout, Parameter& parameter) {
    static const nb::handle step = interned("step");
    const nb::handle entry = entry_of(param);
    const Device device = parameter.weight.device;
    if (!entry.is_valid() || !fetch_counter(entry, step, device, parameter.step) ||
        (layout.product && !fetch_counter(entry, layout.product, device, parameter.product)) ||
        (layout.remainder &&
         !fetch(entry, key_for("remainder"), *layout.remainder, device, parameter.remainder))) {
      return false;
    }
    for (std::size_t s = 0; s < max_states; ++s) {
      const Layout::State& form = layout.states[s];
      auto& [values, scales] = parameter.state[s];
      if ((form.values && !fetch(entry, form.values, form.dtype, device, values)) ||
          (form.scales && !fetch(entry, form.scales, DType::float32, device, scales))) {
        return false;
      }
    }
    return true;
  }

  /// Fills in the weight and the gradient. False if the engine cannot serve them.
  bool fetch_tensors(nb::handle param, nb::object grad, bool& narrow, Parameter& parameter) {
    const std::optional<Viewed> weight = out.viewer_.try_view(param);
    if (!weight || !is_floating(weight->view.dtype)) {
      return false;
    }
    parameter.weight = weight->view;
    nb::object local = nb::borrow(param);
    if (out.viewer_.kind_of(param) == Kind::sharded) {
      const auto shard = nb::cast<nb::tuple>(host.attr(key_for("shard"))(param, grad));
      grad = shard[0];
      parameter.norm_part = nb::cast<int>(shard[1]);
      parameter.first_element = nb::cast<std::int64_t>(shard[2]);
      narrow = narrow && nb::cast<bool>(shard[3]);
      local = local_of(param);
    } else {
      narrow = narrow && !weight->complex && narrows(weight->view);
    }
    const std::optional<Viewed> found = out.viewer_.try_view(grad);
    if (!found || has_lazy_sign(local, weight->complex)) {
      return false;
    }
    parameter.grad = has_lazy_sign(grad, found->complex)
                         ? out.viewer_.view(grad.attr("resolve_conj")().attr("resolve_neg")(), "gradient")
                         : found->view;
    if (!local.is(param)) {
      written.append(local);
    }
    return true;
  }

  void add_group(const Rule& kind, nb::handle group, const SharedOptions& shared) {
    static const nb::handle grad_key = interned("grad");
    std::optional<Layout> layout;
    std::optional<Device> read_for;  // Which tensor options stay on the GPU depends on the device.
    for (const nb::handle param : group[key_for("params")]) {
      Parameter parameter;
      parameter.id = next_id++;
      const nb::object grad = nb::getattr(param, grad_key);
      if (grad.is_none()) {
        continue;
      }
      bool narrow = shared.narrow;
      if (shared.differentiable || !fetch_tensors(param, grad, narrow, parameter)) {
        handed_over.append(nb::make_tuple(group, param));
        continue;
      }
      if (read_for != parameter.weight.device) {
        read_for = parameter.weight.device;
        out.groups_.push_back(read_group(kind, group, *read_for, out.viewer_));
      }
      if (!layout || layout->weight != parameter.weight.dtype || layout->narrow != narrow) {
        layout.emplace(out.groups_.back().rule, parameter.weight.dtype, narrow);
      }
      if (!fetch_state(param, *layout, parameter)) {
        host.attr("conform")(group, param);
        if (!fetch_state(param, *layout, parameter)) {
          blame(param, "its state is not dense tensors on its own device");
        }
      }
      parameter.group = static_cast<int>(out.groups_.size() - 1);
      out.parameters_.push_back(parameter);
      out.sources_.push_back(nb::borrow(param));
      written.append(param);
    }
  }

  /// Adds a weight that this step does not change, or that PyTorch steps.
  void add_averaged_only(nb::handle param) {
    Parameter parameter;
    try {
      parameter.weight = out.viewer_.view(param, "weight");
    } catch (const std::invalid_argument& error) {
      blame(param, error.what());
    }
    if (const nb::handle entry = find(state, param); entry.is_valid()) {
      const Device device = parameter.weight.device;
      if (!fetch(entry, key_for("remainder"), DType::int16, device, parameter.remainder)) {
        fetch(entry, key_for("remainder"), DType::int8, device, parameter.remainder);
      }
    }
    out.parameters_.push_back(parameter);
    out.sources_.push_back(nb::borrow(param));
  }

  void add_averages(const nb::list& averages) {
    const std::size_t count = averages.size();
    std::unordered_map<PyObject*, std::size_t> places(2 * out.sources_.size());
    for (std::size_t i = 0; i < out.sources_.size(); ++i) {
      places.emplace(out.sources_[i].ptr(), i);
    }
    for (std::size_t a = 0; a < count; ++a) {
      const auto params = nb::cast<nb::list>(averages[a].attr("params"));
      const auto accumulators = nb::cast<nb::list>(averages[a].attr("accumulators"));
      for (std::size_t i = 0; i < params.size(); ++i) {
        const auto [place, is_new] = places.emplace(params[i].ptr(), out.sources_.size());
        if (is_new) {
          add_averaged_only(params[i]);
        }
        const TensorView& weight = out.parameters_[place->second].weight;
        std::optional<TensorView> view = view_accumulator(accumulators[i], weight);
        if (!view) {
          view = view_accumulator(averages[a].attr("fit")(i), weight);
        }
        if (!view) {
          blame(params[i], "its average cannot be placed beside it");
        }
        out.accumulators_.resize(out.parameters_.size() * count);
        out.accumulators_[place->second * count + a] = *view;
      }
    }
    out.accumulators_.resize(out.parameters_.size() * count);
    for (std::size_t i = 0; i < out.parameters_.size(); ++i) {
      out.parameters_[i].averages = std::span(out.accumulators_).subspan(i * count, count);
    }
  }

  /// Nothing unless the tensor can hold this weight's average.
  std::optional<TensorView> view_accumulator(nb::handle tensor, const TensorView& weight) {
    std::optional<Viewed> found = out.viewer_.try_view(tensor);
    if (!found || found->view.dtype != working_dtype(weight.dtype)) {
      return std::nullopt;
    }
    TensorView& view = found->view;
    if (weight.device.is_cuda() && !view.device.is_cuda() &&
        (view.size == 0 || tensor.attr("is_pinned")().is(Py_True))) {
      view.device = weight.device;  // Kernels reach pinned memory at the same address.
    }
    return view.device == weight.device ? std::optional(view) : std::nullopt;
  }
};

nb::tuple Stepper::prepare(std::string_view rule, const nb::list& groups, const nb::dict& state,
                           const nb::list& averages, nb::handle host) {
  release();
  Walk walk{*this, state, host};
  for (std::size_t g = 0; g < groups.size(); ++g) {
    const SharedOptions shared = read_shared_options(groups[g]);
    if (g > 0 && shared.max_grad_norm != max_grad_norm_) {
      refuse("max_grad_norm differs between groups 0 and ", g, "; it bounds the norm of all groups together");
    }
    max_grad_norm_ = shared.max_grad_norm;
    walk.add_group(rule_named(rule), groups[g], shared);
  }
  if (nb::len(averages) > 0) {
    walk.add_averages(averages);
  }
  try {
    engine_.prepare(groups_, parameters_);
  } catch (const ParameterError& error) {
    walk.blame(sources_[error.index()], error.what());
  }
  const auto on_gpu = std::find_if(parameters_.begin(), parameters_.end(), [](const Parameter& parameter) {
    return parameter.weight.device.is_cuda();
  });
  return nb::make_tuple(walk.handed_over, walk.written,
                        on_gpu != parameters_.end() ? on_gpu->weight.device.index : -1,
                        max_grad_norm_.has_value());
}

void Stepper::step(nb::handle report, nb::handle grad_scale, nb::handle found_inf, const nb::list& averages,
                   nb::handle norm_parts, nb::handle exchange) {
  const Device home = viewer_.view(report, "report").device;
  for (const nb::handle average : averages) {
    samplings_.push_back({nb::cast<std::optional<double>>(average.attr("decay")),
                          nb::cast<std::int64_t>(average.attr("start")),
                          nb::cast<std::int64_t>(average.attr("every")), nb::cast<bool>(average.attr("due")),
                          nb::cast<bool>(average.attr("forced")),
                          viewer_.numbers(average.attr("counts"), "counts of an average", 2, home)});
  }
  Control control{.device = home,
                  .max_grad_norm = max_grad_norm_,
                  .grad_scale = viewer_.scalar(grad_scale, "grad_scale"),
                  .found_inf = viewer_.scalar(found_inf, "found_inf"),
                  .report = viewer_.numbers(report, "report", 2, home),
                  .averages = samplings_};
  if (!norm_parts.is_none()) {
    const std::size_t size = nb::len(norm_parts);
    control.norm_parts = {viewer_.numbers(norm_parts, "norm parts", static_cast<std::int64_t>(size), home),
                          size};
    control.exchange = [exchange] {
      const nb::gil_scoped_acquire gil;
      exchange();
    };
  }
  const Execution execution = torch_execution();
  const nb::gil_scoped_release unlocked;
  engine_.step(groups_, control, execution);
}

void Stepper::release() {
  viewer_.release();
  groups_.clear();
  parameters_.clear();
  sources_.clear();
  accumulators_.clear();
  samplings_.clear();
  max_grad_norm_.reset();
}

}  // namespace thalweg::python
