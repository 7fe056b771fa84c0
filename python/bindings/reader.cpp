#include "reader.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "plan/message.hpp"
#include "plan/order.hpp"

namespace thalweg::python {
namespace {

nb::handle find_by_id(nb::handle dict, nb::handle object) {
  return PyDict_Size(dict.ptr()) == 0 ? nb::handle()
                                      : find(dict, nb::steal(PyLong_FromVoidPtr(object.ptr())));
}

nb::list list_at(nb::handle object, const char* name) {
  return nb::cast<nb::list>(object.attr(key_for(name)));
}

bool same_shape(const TensorView& a, const TensorView& b) { return std::ranges::equal(a.shape, b.shape); }

bool is_aligned(const TensorView& view) {
  return (reinterpret_cast<std::uintptr_t>(view.data) & static_cast<unsigned>(size_of(view.dtype) - 1)) == 0;
}

}  // namespace

void Reader::read(nb::handle work) {
  repairs = nb::list();
  release();
  state_ = nb::cast<nb::dict>(work.attr(key_for("state")));
  shards_ = nb::cast<nb::dict>(work.attr(key_for("shards")));
  gradients_ = nb::cast<nb::dict>(work.attr(key_for("gradients")));
  chosen_ = nb::object(work.attr(key_for("chosen")));
  const nb::list listed = list_at(work, "groups");
  const nb::list averages = list_at(work, "averages");
  const nb::object rule = work.attr(key_for("rule"));

  std::size_t count = 0;
  for (const nb::handle group : listed) {
    count += nb::len(nb::object(group[key_for("params")]));
  }
  for (const nb::handle average : averages) {
    count += list_at(average, "params").size();
  }
  slots_.reserve(count * max_slots);
  known_scales_.resize(count);

  for (std::size_t g = 0; g < listed.size(); ++g) {
    const SharedOptions shared = read_shared_options(listed[g]);
    if (g > 0 && shared.max_grad_norm != max_grad_norm) {
      refuse("max_grad_norm differs between groups 0 and ", g, "; it bounds the norm of all groups together");
    }
    max_grad_norm = shared.max_grad_norm;
    if (shared.other_version) {
      repairs.append(nb::make_tuple(Repair::version, listed[g], nb::none()));
    } else {
      add_group(rule_of(listed[g], rule), g, listed[g], shared);
    }
  }
  if (!averages.empty() && repairs.empty()) {
    add_averages(averages);
  }
}

void Reader::release() {
  if (!repairs.empty()) {
    known_scales_.clear();  // The step was given up, perhaps before these repairs were made.
  }
  viewer.release();
  groups.clear();
  parameters.clear();
  sources.clear();
  max_grad_norm.reset();
  repairs = nb::list();
  handed_over = nb::list();
  written = nb::list();
  state_position_ = 0;
  slots_.clear();
}

void Reader::add_group(const Rule& kind, std::size_t number, nb::handle group, const SharedOptions& shared) {
  static const nb::handle grad_key = interned("grad");
  std::optional<Device> read_for;  // Which tensor options stay on the GPU depends on the device.
  int form = 0;
  const auto read_options = [&](Device device) {
    read_for = device;
    form = form_of(groups.emplace_back(read_group(kind, group, device, viewer)).rule);
    groups.back().scalars = slice_of(kind) > 0 ? 0 : number;
  };
  for (const nb::handle param : group[key_for("params")]) {
    Parameter parameter;
    parameter.id = static_cast<std::uint32_t>(parameters.size());
    parameter.quantized = shared.eight_bits;
    parameter.master_weights = shared.master_weights;
    parameters.emplace_back();
    sources.push_back(nb::borrow(param));
    if (!chosen_.is_none() && !find_by_id(chosen_, param).is_valid()) {
      continue;
    }
    const nb::object grad = nb::getattr(param, grad_key);
    if (grad.is_none()) {
      continue;
    }
    if (const Served served =
            shared.differentiable ? Served::no : view_tensors(group, param, grad, parameter);
        served != Served::yes) {
      if (served == Served::no) {
        handed_over.append(nb::make_tuple(group, param));
      }
      continue;
    }
    if (read_for != parameter.weight.device) {
      read_options(parameter.weight.device);
    }
    const Layout& layout = layout_of(groups.back().rule, form, storage_of(parameter));
    std::uintptr_t scales = 0;
    std::uintptr_t& known = known_scales_[parameter.id];
    if (!view_state(param, layout, parameter, scales)) {
      repairs.append(nb::make_tuple(Repair::state, group, param));
      known = just_repaired;
    } else if (const std::uintptr_t before = std::exchange(known, scales);
               scales != 0 && scales != before && before != just_repaired) {
      repairs.append(nb::make_tuple(Repair::blocks, group, param));
    }
    parameter.group = static_cast<int>(groups.size() - 1);
    parameters.back() = parameter;
    written.append(param);
  }
  if (!read_for && !scalars_of(kind).empty()) {  // They advance although no parameter has a gradient.
    const auto lr = viewer.try_view(nb::object(group[key_for("lr")]));
    read_options(lr ? lr->view.device : Device{});
  }
}

/// Fills in the weight and the gradient.
Reader::Served Reader::view_tensors(nb::handle group, nb::handle param, nb::handle grad,
                                    Parameter& parameter) {
  const auto ask_for = [&](Repair repair) {
    repairs.append(nb::make_tuple(repair, group, param));
    return Served::after_repair;
  };
  const bool sharded = viewer.kind_of(param) == Kind::sharded;
  const nb::object local = sharded ? local_of(param) : nb::borrow(param);
  const std::optional<Viewed> weight = viewer.try_view(local);
  if (!weight || !is_floating(weight->view.dtype) || has_lazy_sign(local, weight->complex)) {
    return Served::no;
  }
  if (!is_aligned(weight->view)) {
    return ask_for(Repair::address);
  }
  parameter.weight = weight->view;

  const nb::handle substitute = find_by_id(gradients_, param);
  nb::object local_grad = nb::borrow(substitute.is_valid() ? substitute : grad);
  if (sharded) {
    const nb::object spec = spec_of(param);
    const nb::handle shard = find_by_id(shards_, param);
    if (!shard.is_valid() || !spec.is(nb::object(shard[0]))) {
      return ask_for(Repair::shard);
    }
    parameter.norm_part = nb::cast<int>(shard[1]);
    parameter.first_element = nb::cast<std::int64_t>(shard[2]);
    parameter.quantized = parameter.quantized && nb::cast<bool>(shard[3]);
    if (const nb::object box = shard[4]; !box.is_none()) {
      // The mesh, then the whole shape, then the offsets.
      const auto* numbers = reinterpret_cast<const std::int64_t*>(PyBytes_AsString(box.ptr()));
      const std::size_t rank = (nb::len(box) / sizeof *numbers - 1) / 2;
      parameter.shard = {static_cast<int>(numbers[0]), {numbers + 1, rank}, {numbers + 1 + rank, rank}};
    }
    if (!substitute.is_valid()) {
      const nb::handle placements = key_for("placements");
      if (!nb::getattr(spec_of(grad), placements).equal(nb::getattr(spec, placements))) {
        return ask_for(Repair::gradient);
      }
      local_grad = local_of(grad);
    }
  } else {
    parameter.quantized = parameter.quantized && !weight->complex && worth_quantizing(weight->view);
  }

  const std::optional<Viewed> found = viewer.try_view(local_grad);
  if (!found || has_lazy_sign(local_grad, found->complex)) {
    return (found || sharded) && !substitute.is_valid() ? ask_for(Repair::gradient) : Served::no;
  }
  parameter.grad = found->view;
  if (sharded) {
    written.append(local);
  }
  return Served::yes;
}

/// False if any of the state is missing or in another form. Mixes the addresses of any scales into `scales`.
bool Reader::view_state(nb::handle param, const Layout& layout, Parameter& parameter,
                        std::uintptr_t& scales) {
  if (layout.keys.empty()) {
    return true;
  }
  const nb::handle entry = entry_of(param);
  if (!entry.is_valid() || (!parameter.master_weights && find(entry, key_for("remainder")).is_valid())) {
    return false;
  }
  const std::size_t first = slots_.size();
  for (const auto& [slot, key, plain] : layout.keys) {
    const nb::handle tensor = find(entry, key);
    const std::optional<Viewed> found = tensor.is_valid() ? viewer.try_view(tensor) : std::nullopt;
    if (!found || found->view.dtype != slot.dtype() || found->view.device != parameter.weight.device ||
        found->view.size != slot.size_beside(parameter.weight, parameter.shard.whole) ||
        (slot.role == Slot::Role::summary && !core::is_row_major(found->view)) ||
        (slot.role == Slot::Role::remainder && !same_shape(found->view, parameter.weight)) ||
        (plain.is_valid() && find(entry, plain).is_valid())) {
      return false;
    }
    if (slot.role == Slot::Role::scales) {
      scales ^= reinterpret_cast<std::uintptr_t>(found->view.data);
    }
    slots_.push_back(found->view);
  }
  parameter.slots = std::span(slots_).subspan(first);
  return true;
}

/// state[param]. Hashing a tensor runs Python code, so first try the entry after the last one found.
nb::handle Reader::entry_of(nb::handle param) {
  Py_ssize_t next = state_position_;
  PyObject* key = nullptr;
  PyObject* entry = nullptr;
  if (PyDict_Next(state_.ptr(), &next, &key, &entry) != 0 && key == param.ptr()) {
    state_position_ = next;
    return entry;
  }
  return find(state_, param);
}

const Reader::Layout& Reader::layout_of(const Rule& rule, int form, Storage storage) {
  const std::int64_t slice = slice_of(rule);
  for (const Layout& layout : layouts_) {
    if (layout.form == form && layout.storage == storage && layout.slice == slice) {
      return layout;
    }
  }
  Layout& layout = layouts_.emplace_back(Layout{form, slice, storage, {}});
  for (const Slot& slot : slots_of(rule, storage)) {
    const bool encoded = slot.role == Slot::Role::values && slot.key() != slot.name;
    if (slot.needed) {
      layout.keys.push_back(
          {slot, interned(slot.key().c_str()), encoded ? key_for(slot.name) : nb::handle()});
    }
  }
  return layout;
}

/// A parameter that the optimizer does not have gets the next free index.
void Reader::find_places(const nb::list& averages) {
  order_.clear();
  for (const nb::object& source : sources) {
    order_.push_back(source.ptr());
  }
  order_.push_back(nullptr);
  for (const nb::handle average : averages) {
    for (const nb::handle param : list_at(average, "params")) {
      order_.push_back(param.ptr());
    }
  }
  if (order_ == last_order_) {
    return;
  }
  std::unordered_map<PyObject*, std::size_t> known;
  std::size_t count = sources.size();
  for (std::size_t i = 0; i < count; ++i) {
    known.emplace(order_[i], i);
  }
  places_.clear();
  for (PyObject* param : std::span(order_).subspan(count + 1)) {
    const auto [place, is_new] = known.emplace(param, count);
    count += is_new ? 1 : 0;
    places_.push_back(place->second);
  }
  last_order_ = order_;
}

void Reader::add_averages(const nb::list& averages) {
  find_places(averages);
  const std::size_t count = averages.size();
  const std::size_t total = std::max(parameters.size(), places_.empty() ? 0 : std::ranges::max(places_) + 1);
  parameters.resize(total);
  sources.resize(total);
  accumulators_.assign(total * count, TensorView());
  auto next_place = places_.begin();
  for (std::size_t a = 0; a < count; ++a) {
    const nb::list params = list_at(averages[a], "params");
    const nb::list accumulators = list_at(averages[a], "accumulators");
    for (std::size_t i = 0; i < params.size(); ++i) {
      const std::size_t place = *next_place++;
      Parameter& parameter = parameters[place];
      if (parameter.group == Parameter::no_group && parameter.averages.empty()) {
        sources[place] = params[i];
        view_averaged_only(place);
      }
      parameter.averages = std::span(accumulators_).subspan(place * count, count);
      if (const std::optional<TensorView> view = view_accumulator(accumulators[i], parameter.weight)) {
        accumulators_[place * count + a] = *view;
      } else {
        repairs.append(nb::make_tuple(Repair::average, averages[a], i));
      }
    }
  }
}

/// For a weight that this step does not change, or that PyTorch steps.
void Reader::view_averaged_only(std::size_t place) {
  Parameter& parameter = parameters[place];
  try {
    parameter.weight = viewer.view(sources[place], "weight");
  } catch (const std::invalid_argument& error) {
    throw ParameterError(place, error.what());
  }
  if (!is_aligned(parameter.weight)) {
    repairs.append(nb::make_tuple(Repair::address, nb::none(), sources[place]));
  }
  const nb::handle entry =
      is_16_bit_float(parameter.weight.dtype) ? find(state_, sources[place]) : nb::handle();
  const nb::handle tensor = entry.is_valid() ? find(entry, key_for("remainder")) : nb::handle();
  const std::optional<Viewed> found = tensor.is_valid() ? viewer.try_view(tensor) : std::nullopt;
  if (found && !is_floating(found->view.dtype) && found->view.device == parameter.weight.device &&
      same_shape(found->view, parameter.weight)) {
    parameter.slots = {&slots_.emplace_back(found->view), 1};
  }
}

/// Nothing unless the tensor can hold this weight's average.
std::optional<TensorView> Reader::view_accumulator(nb::handle tensor, const TensorView& weight) {
  std::optional<Viewed> found = viewer.try_view(tensor);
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

}  // namespace thalweg::python
