#include "reader.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "plan/message.hpp"
#include "slots.hpp"

namespace thalweg::python {
namespace {

nb::handle find_by_id(nb::handle dict, nb::handle object) {
  return PyDict_Size(dict.ptr()) == 0 ? nb::handle()
                                      : find(dict, nb::steal(PyLong_FromVoidPtr(object.ptr())));
}

template <class Type>
Type field(nb::handle object, const char* name) {
  return nb::cast<Type>(object.attr(key_for(name)));
}

bool is_aligned(const TensorView& view) {
  return (reinterpret_cast<std::uintptr_t>(view.data) & static_cast<unsigned>(size_of(view.dtype) - 1)) == 0;
}

bool names_scales(nb::handle key) {
  return PyUnicode_Check(key.ptr()) &&
         PyUnicode_Tailmatch(key.ptr(), key_for(traits_of(Format::scales).suffix).ptr(), 0, PY_SSIZE_T_MAX,
                             1) == 1;
}

/// Names a parameter in any error.
template <class Work>
auto blaming(const Parameter& parameter, const Work& work) {
  try {
    return work();
  } catch (const std::invalid_argument& error) {
    throw ParameterError(parameter.id, error.what());
  }
}

}  // namespace

void Reader::start(nb::handle step) {
  viewer.release();
  groups.clear();
  parameters.clear();
  slots_.clear();
  averages_.clear();
  rule_.reset();
  found_ = {};
  state_position_ = 0;
  state_ = field<nb::dict>(step, "state");
  shards_ = field<nb::dict>(step, "shards");
  gradients_ = field<nb::dict>(step, "gradients");
  squares_ = field<nb::dict>(step, "squares");
  groups_ = field<nb::list>(step, "groups");
  rules_ = field<nb::list>(step, "rules");
  for (const nb::handle average : field<nb::list>(step, "averages")) {
    averages_.push_back({field<nb::list>(average, "params"), field<nb::list>(average, "accumulators")});
  }
}

void Reader::release() {
  ++attempt_;
  viewer.release();
  averages_.clear();
  rule_.reset();
  state_ = shards_ = gradients_ = groups_ = rules_ = squares_ = nb::object();
}

Found Reader::read(nb::handle step, bool with_gradients) {
  start(step);
  sources.clear();
  group_ends_.clear();
  by_object_.clear();
  for (const nb::handle group : groups_) {
    for (const nb::handle param : group[key_for("params")]) {
      sources.push_back(nb::borrow(param));
    }
    group_ends_.push_back(sources.size());
  }
  listed = sources.size();
  known_forms_.resize(listed);
  find_places();
  parameters.resize(sources.size());
  slots_.reserve(sources.size() * max_slots);
  for (std::size_t id = 0; id < parameters.size(); ++id) {
    parameters[id].id = static_cast<std::uint32_t>(id);
  }

  max_grad_norm.reset();
  std::size_t id = 0;
  for (std::size_t number = 0; number < group_ends_.size(); ++number) {
    OpenGroup group = open_group(number);
    if (number > 0 && group.shared.max_grad_norm != max_grad_norm) {
      refuse("max_grad_norm differs between groups 0 and ", number,
             "; it bounds the norm of all groups together");
    }
    max_grad_norm = group.shared.max_grad_norm;
    for (; with_gradients && id < group_ends_[number]; ++id) {
      Parameter parameter = parameters[id];
      if (add_parameter(group, {}, parameter)) {
        parameters[id] = parameter;
      }
    }
    if (!group.read_for && !scalars_of(rule_->kind).empty()) {  // They advance although there is no gradient.
      const auto lr = viewer.try_view(nb::object(group.options[key_for("lr")]));
      read_options(group, lr ? lr->view.device : Device{});
    }
  }
  if (found_.is_ready()) {
    add_averages();
  }
  const auto on_gpu =
      std::ranges::find_if(parameters, [](const auto& one) { return one.weight.device.is_cuda(); });
  found_.gpu = on_gpu != parameters.end() ? on_gpu->weight.device.index : -1;
  found_.clips = max_grad_norm.has_value();
  return std::move(found_);
}

Found Reader::read_piece(nb::handle step, const nb::list& params, nb::handle updates) {
  start(step);
  if (by_object_.empty()) {
    for (std::uint32_t id = 0; id < listed; ++id) {
      by_object_.emplace_back(sources[id].ptr(), id);
    }
    std::ranges::sort(by_object_);
  }
  std::vector<std::pair<std::uint32_t, std::size_t>> chosen;  // The id, and the place in `params`.
  for (std::size_t i = 0; i < params.size(); ++i) {
    auto same = std::ranges::lower_bound(by_object_, std::pair(params[i].ptr(), std::uint32_t{0}));
    for (; same != by_object_.end() && same->first == params[i].ptr(); ++same) {
      chosen.emplace_back(same->second, i);
    }
  }
  std::ranges::sort(chosen);
  slots_.reserve(chosen.size() * max_slots);
  accumulators_.assign(chosen.size() * averages_.size(), TensorView());

  std::optional<OpenGroup> group;
  for (const auto& [id, i] : chosen) {
    if (!group || id >= group_ends_[group->number]) {
      group = open_group(std::ranges::upper_bound(group_ends_, id) - group_ends_.begin());
    }
    Parameter parameter;
    parameter.id = id;
    if (!add_parameter(*group, updates.is_none() ? nb::object() : nb::object(updates[i]), parameter)) {
      continue;
    }
    for (std::size_t a = 0; a < averages_.size(); ++a) {
      if (const std::int64_t index = indices_[id * averages_.size() + a]; index >= 0) {
        add_accumulator(a, index, parameter, parameters.size());
      }
    }
    parameters.push_back(parameter);
  }
  return std::move(found_);
}

Reader::OpenGroup Reader::open_group(std::size_t number) {
  if (const nb::object rule = rules_[number]; !rule_ || !rule_->source.is(rule)) {
    rule_.emplace(rule);
  }
  const nb::object options = groups_[number];
  return {number, options, read_shared_options(options)};
}

void Reader::read_options(OpenGroup& group, Device device) {
  group.read_for = device;
  group.form = form_of(groups.emplace_back(read_group(*rule_, group.options, device, viewer)).rule);
  groups.back().scalars = slice_of(rule_->kind) > 0 ? 0 : group.number;
}

/// Fills in all but the averages. False if the engine is not to step it, or not yet.
bool Reader::add_parameter(OpenGroup& group, nb::handle update, Parameter& parameter) {
  static const nb::handle grad_key = interned("grad");
  const nb::handle param = sources[parameter.id];
  const nb::object grad = update.is_valid() ? nb::borrow(update) : nb::getattr(param, grad_key);
  if (grad.is_none()) {
    return false;
  }
  const auto list_in = [&](nb::list& list) {
    list.append(nb::make_tuple(group.number, param));
    return false;
  };
  const bool sharded = viewer.kind_of(param) == Kind::sharded;
  const nb::object local = sharded ? local_of(param) : nb::borrow(param);
  Digest form;
  const std::optional<Viewed> weight = viewer.try_view(local, &form);
  if (group.shared.differentiable || !weight || !is_floating(weight->view.dtype) ||
      has_lazy_sign(local, weight->complex)) {
    return list_in(found_.fallen_back);
  }
  parameter.weight = weight->view;
  if (update.is_valid()) {
    parameter.grad = blaming(parameter, [&] {
      return viewer.view(has_lazy_sign(update, false) ? update.attr("resolve_neg")() : nb::borrow(update),
                         "update");
    });
  } else if (const Served served = view_gradient(param, grad, sharded, parameter); served != Served::yes) {
    return list_in(served == Served::no ? found_.fallen_back : found_.without_gradient);
  }

  parameter.master_weights = group.shared.master_weights;
  parameter.seed = group.shared.seed;
  parameter.quantized =
      group.shared.eight_bits && (sharded || (!weight->complex && worth_quantizing(weight->view)));
  if (group.read_for != parameter.weight.device) {
    read_options(group, parameter.weight.device);
  }
  if (!is_aligned(parameter.weight) || (sharded && !read_shard(param, parameter)) ||
      !view_state(group, form, parameter)) {
    known_forms_[parameter.id] = attempt_;
    return list_in(found_.unconverted);
  }
  parameter.group = static_cast<int>(groups.size() - 1);
  if (const Device device = parameter.weight.device; PyDict_Size(squares_.ptr()) > 0) {
    const nb::object table = squares_[nb::int_(device.index)];
    parameter.squares = viewer.numbers(table, "record", 3 * static_cast<std::int64_t>(listed), device) +
                        3 * std::size_t{parameter.id};
  }
  if (rule_->is_tensor_code && !update.is_valid()) {
    list_in(found_.waiting);
  } else {
    found_.written.append(param);
    if (sharded) {
      found_.written.append(local);
    }
  }
  return true;
}

Reader::Served Reader::view_gradient(nb::handle param, nb::handle grad, bool sharded, Parameter& parameter) {
  const nb::handle substitute = find_by_id(gradients_, param);
  nb::object local = nb::borrow(substitute.is_valid() ? substitute : grad);
  if (sharded && !substitute.is_valid()) {
    const nb::handle placements = key_for("placements");
    if (!nb::getattr(spec_of(grad), placements).equal(nb::getattr(spec_of(param), placements))) {
      return Served::later;
    }
    local = local_of(grad);
  }
  const std::optional<Viewed> found = viewer.try_view(local);
  if (!found && view_stored_gradient(local, parameter)) {
    return Served::yes;
  }
  if (!found || has_lazy_sign(local, found->complex)) {
    return (found || sharded) && !substitute.is_valid() ? Served::later : Served::no;
  }
  parameter.grad = found->view;
  return Served::yes;
}

/// See `StoredGradient` in _engine/stored_gradient.py.
bool Reader::view_stored_gradient(nb::handle grad, Parameter& parameter) {
  const nb::object stored = nb::getattr(grad, key_for("thalweg_tensors"), nb::none());
  if (stored.is_none()) {
    return false;
  }
  const auto view = [&](const nb::object& tensor) {
    TensorView found = tensor.is_none() ? TensorView() : viewer.view(tensor, "gradient");
    if (found.present()) {
      reach(found, tensor, parameter.weight.device);
    }
    return found;
  };
  parameter.grad = view(stored[0]);
  parameter.grad_scales = view(stored[1]);
  return true;
}

/// False if Python has yet to say where a DTensor's shard lies.
bool Reader::read_shard(nb::handle param, Parameter& parameter) const {
  const nb::handle shard = find_by_id(shards_, param);
  if (!shard.is_valid() || !spec_of(param).is(nb::object(shard[0]))) {
    return false;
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
  return true;
}

/// False if the state is not known to be as Python converted it. `form` holds the weight's so far.
bool Reader::view_state(const OpenGroup& group, Digest form, Parameter& parameter) {
  const Layout& layout = layout_of(group, storage_of(parameter));
  if (layout.keys.empty() && !group.shared.other_version) {
    return true;
  }
  form.add(&layout);
  form.add(std::int64_t{group.shared.other_version});
  const std::size_t first = slots_.size();
  slots_.resize(first + layout.keys.size());
  std::size_t viewed = 0;
  const nb::handle state = state_of(sources[parameter.id]);
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t next = 0; state.is_valid() && PyDict_Next(state.ptr(), &next, &key, &value) != 0;) {
    const Py_hash_t hash = PyObject_Hash(key);
    form.add(hash);
    std::optional<Viewed> found = viewer.try_view(value, &form);
    if (found && found->view.device != parameter.weight.device) {
      reach(found->view, value, parameter.weight.device);
      form.add(std::int64_t{found->view.device.index});
    }
    if (const auto slot = std::ranges::find(layout.keys, hash); found && slot != layout.keys.end()) {
      slots_[first + (slot - layout.keys.begin())] = found->view;
      ++viewed;
    }
    if (found && parameter.quantized && names_scales(key)) {
      form.add(found->view.data);  // Blocks that have been replaced may be of an old version.
    }
  }
  parameter.slots = std::span(slots_).subspan(first);
  const std::uint64_t known = std::exchange(known_forms_[parameter.id], form.value());
  return viewed == layout.keys.size() && (known == form.value() || known == attempt_);
}

/// state[param]. Hashing a tensor runs Python code, so first try the entry after the last one found.
nb::handle Reader::state_of(nb::handle param) {
  Py_ssize_t next = state_position_;
  PyObject* key = nullptr;
  PyObject* entry = nullptr;
  if (PyDict_Next(state_.ptr(), &next, &key, &entry) != 0 && key == param.ptr()) {
    state_position_ = next;
    return entry;
  }
  return find(state_, param);
}

const Reader::Layout& Reader::layout_of(const OpenGroup& group, Storage storage) {
  const Rule& rule = groups.back().rule;
  const std::int64_t slice = slice_of(rule);
  for (const Layout& layout : layouts_) {
    if (layout.form == group.form && layout.storage == storage && layout.slice == slice &&
        layout.is_tensor_code == rule_->is_tensor_code) {
      return layout;
    }
  }
  Layout& layout = layouts_.emplace_back(Layout{group.form, slice, rule_->is_tensor_code, storage, {}});
  for (const Slot& slot : held_slots(rule, layout.is_tensor_code, storage)) {
    layout.keys.push_back(PyObject_Hash(nb::str(slot.key().c_str()).ptr()));
  }
  return layout;
}

/// Finds the ids of the averages' parameters. One that the optimizer does not have is added to `sources`.
void Reader::find_places() {
  order_.clear();
  for (std::size_t id = 0; id < listed && !averages_.empty(); ++id) {
    order_.push_back(sources[id].ptr());
  }
  for (const Averaged& average : averages_) {
    order_.push_back(nullptr);
    for (const nb::handle param : average.params) {
      order_.push_back(param.ptr());
    }
  }
  if (order_ != last_order_) {
    std::unordered_map<PyObject*, std::size_t> known;
    for (std::size_t id = 0; id < listed; ++id) {
      known.emplace(sources[id].ptr(), id);
    }
    std::size_t count = listed;
    ids_.clear();
    indices_.assign(listed * averages_.size(), -1);
    for (std::size_t a = 0; a < averages_.size(); ++a) {
      for (std::size_t index = 0; index < averages_[a].params.size(); ++index) {
        const auto [place, is_new] = known.emplace(averages_[a].params[index].ptr(), count);
        count += is_new ? 1 : 0;
        if (ids_.emplace_back(place->second) < listed) {
          indices_[ids_.back() * averages_.size() + a] = static_cast<std::int64_t>(index);
        }
      }
    }
    last_order_ = order_;
  }
  auto id = ids_.begin();
  for (const Averaged& average : averages_) {
    for (const nb::handle param : average.params) {
      if (*id++ == sources.size()) {
        sources.push_back(nb::borrow(param));
      }
    }
  }
}

void Reader::add_averages() {
  accumulators_.assign(parameters.size() * averages_.size(), TensorView());
  auto id = ids_.begin();
  for (std::size_t a = 0; a < averages_.size(); ++a) {
    for (std::size_t index = 0; index < averages_[a].params.size(); ++index) {
      Parameter& parameter = parameters[*id++];
      if (parameter.group == Parameter::no_group && parameter.averages.empty() &&
          !view_averaged_only(parameter)) {
        found_.unfit_averages.append(nb::make_tuple(a, index));
      }
      add_accumulator(a, index, parameter, parameter.id);
    }
  }
}

/// `row` is the parameter's place in `parameters`.
void Reader::add_accumulator(std::size_t average, std::size_t index, Parameter& parameter, std::size_t row) {
  const auto& [params, accumulators] = averages_[average];
  if (index >= params.size() || !params[index].is(sources[parameter.id])) {
    throw ParameterError(parameter.id, "an average's parameters have changed in the middle of a step");
  }
  const std::span<TensorView> own =
      std::span(accumulators_).subspan(row * averages_.size(), averages_.size());
  parameter.averages = own;
  const TensorView& weight = parameter.weight;
  const nb::handle tensor = accumulators[index];
  std::optional<Viewed> found = viewer.try_view(tensor);
  if (found) {
    reach(found->view, tensor, weight.device);
  }
  if (found && found->view.dtype == working_dtype(weight.dtype) && found->view.device == weight.device &&
      std::ranges::equal(found->view.shape, weight.shape)) {
    own[average] = found->view;
  } else {
    found_.unfit_averages.append(nb::make_tuple(average, index));
  }
}

/// For a weight that this step does not change, or that PyTorch steps. False if it is not aligned.
bool Reader::view_averaged_only(Parameter& parameter) {
  const nb::handle param = sources[parameter.id];
  parameter.weight = blaming(parameter, [&] { return viewer.view(param, "weight"); });
  const nb::handle state = is_16_bit_float(parameter.weight.dtype) ? find(state_, param) : nb::handle();
  const nb::handle tensor = state.is_valid() ? find(state, key_for("remainder")) : nb::handle();
  std::optional<Viewed> found = tensor.is_valid() ? viewer.try_view(tensor) : std::nullopt;
  if (found) {
    reach(found->view, tensor, parameter.weight.device);
  }
  if (found && !is_floating(found->view.dtype) && found->view.device == parameter.weight.device &&
      std::ranges::equal(found->view.shape, parameter.weight.shape)) {
    parameter.slots = {&slots_.emplace_back(found->view), 1};
  }
  return is_aligned(parameter.weight);
}

}  // namespace thalweg::python
