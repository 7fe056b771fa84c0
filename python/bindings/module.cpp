// The module thalweg._core. `_core.pyi` documents it.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "plane.hpp"
#include "stepper.hpp"
#include "thalweg/info.hpp"
#include "thalweg/schedule.hpp"

namespace thalweg::python {
namespace {

std::vector<TensorView> views(Viewer& viewer, const std::vector<nb::object>& tensors, const char* name) {
  std::vector<TensorView> result;
  result.reserve(tensors.size());
  for (const nb::object& tensor : tensors) {
    result.push_back(viewer.view(tensor, name));
  }
  return result;
}

void combine(Engine& engine, const std::vector<nb::object>& inputs, const std::vector<double>& coefficients,
             nb::handle out) {
  Viewer viewer;
  const auto input_views = views(viewer, inputs, "input");
  const TensorView out_view = viewer.view(out, "output");
  const Execution execution = torch_execution();
  const nb::gil_scoped_release unlocked;
  engine.combine(input_views, coefficients, out_view, execution);
}

void gram(Engine& engine, nb::handle origin, const std::vector<nb::object>& points, nb::handle sums) {
  Viewer viewer;
  const TensorView origin_view = viewer.view(origin, "origin");
  const auto point_views = views(viewer, points, "point");
  const TensorView sums_view = viewer.view(sums, "Gram matrix");
  const Execution execution = torch_execution();
  const nb::gil_scoped_release unlocked;
  engine.gram(origin_view, point_views, sums_view, execution);
}

/// Reads a group as it would be read for this parameter, so that options on its GPU cause no wait.
Rule checked_rule(std::string_view rule, const nb::dict& group, int device) {
  Viewer viewer;
  static_cast<void>(read_shared_options(group));
  return read_group(rule_named(rule), group, Device{device}, viewer).rule;
}

nb::tuple layout(std::string_view rule_name, const nb::dict& group, int device, std::string_view weight_dtype,
                 bool narrow) {
  const Rule rule = checked_rule(rule_name, group, device);
  DType weight = DType::float32;
  for (const DType dtype : {DType::float64, DType::bfloat16, DType::float16}) {
    weight = weight_dtype == name_of(dtype) ? dtype : weight;
  }
  nb::list states;
  for (const auto& [name, narrowest, initial] : state_of(rule)) {
    if (name != nullptr) {
      const bool used = narrowest != rules::Narrowest::unused;
      states.append(
          nb::make_tuple(name, used ? name_of(state_dtype(narrowest, weight, narrow)) : nullptr, initial));
    }
  }
  const std::optional<DType> remainder = remainder_dtype(weight, narrow);
  return nb::make_tuple(states, product_name_of(rule), remainder ? name_of(*remainder) : nullptr);
}

void recode_state(nb::handle from, nb::handle from_scales, nb::handle to, nb::handle to_scales,
                  std::uint32_t id) {
  Viewer viewer;
  const auto state = [&](nb::handle values, nb::handle scales) {
    return StateView{viewer.view(values, "state"),
                     scales.is_none() ? TensorView() : viewer.view(scales, "scales")};
  };
  recode(state(from, from_scales), state(to, to_scales), id);
}

}  // namespace
}  // namespace thalweg::python

NB_MODULE(_core, m) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature
  using namespace thalweg;
  using namespace thalweg::python;
  const auto or_none = [](const char* name) { return nb::arg(name).none(); };

  nb::set_leak_warnings(false);  // Optimizers often outlive the interpreter's last collection.

  m.def("version", &version);
  m.def("instruction_set", &instruction_set);
  m.def("instruction_sets", &instruction_sets);
  m.def("set_instruction_set", &set_instruction_set);
  m.def("cuda_architectures", &cuda_architectures);
  m.def("cuda_device_count", &cuda_device_count);

  m.def("check_group", [](std::string_view rule, const nb::dict& group) { checked_rule(rule, group, -1); });
  m.def(
      "check_sampling",
      [](std::optional<double> decay, std::int64_t start, std::int64_t every) {
        validate(Sampling{.decay = decay, .start = start, .every = every});
      },
      or_none("decay"), nb::arg("start"), nb::arg("every"));
  m.def("layout", &layout);
  m.def("narrows",
        [](const std::vector<std::int64_t>& shape) { return narrows(TensorView().with_shape(shape)); });
  m.def("blocks", [](const std::vector<std::int64_t>& shape) {
    const Blocks blocks = blocks_of(TensorView().with_shape(shape));
    return nb::make_tuple(blocks.rows, blocks.per_row);
  });
  m.attr("BLOCK_SIZE") = block_size;
  m.def("recode", &recode_state, nb::arg("source"), or_none("source_scales"), nb::arg("target"),
        or_none("target_scales"), nb::arg("seed"));
  m.def("sawtooth", [](double high, double low, std::int64_t cycle, std::int64_t step) {
    return Sawtooth{high, low, cycle}(step);
  });

  bind_plane(m);
  nb::class_<Engine>(m, "Engine").def(nb::init<>()).def("combine", &combine).def("gram", &gram);
  nb::class_<Stepper>(m, "Stepper")
      .def(nb::init<>())
      .def("prepare", &Stepper::prepare)
      .def("step", &Stepper::step, nb::arg("report"), or_none("grad_scale"), or_none("found_inf"),
           nb::arg("averages"), or_none("norm_parts"), or_none("exchange"))
      .def("release", &Stepper::release);
}
