#include "slots.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "options.hpp"

namespace thalweg::python {
namespace {

using Shape = std::vector<std::int64_t>;

/// Reads a group as it would be read for a parameter on this device, so that options on a GPU cause no wait.
Rule checked_rule(nb::handle rule, const nb::dict& group, int device) {
  Viewer viewer;
  static_cast<void>(read_shared_options(group));
  return read_group(RuleObject(rule), group, Device{device}, viewer).rule;
}

void recode_state(Format from, nb::handle values, nb::handle scales, Format to, nb::handle new_values,
                  nb::handle new_scales) {
  Viewer viewer;
  const auto view = [&](nb::handle tensor) {
    return tensor.is_none() ? TensorView() : viewer.view(tensor, "state");
  };
  recode({from, view(values), view(scales)}, {to, view(new_values), view(new_scales)});
}

void bind_formats(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (int i = 0; i <= static_cast<int>(DType::uint8); ++i) {
    dtypes.value(name_of(static_cast<DType>(i)), static_cast<DType>(i));
  }
  nb::enum_<Format> formats(module, "Format");
  for (std::size_t i = 0; i < format_table.size(); ++i) {
    formats.value(format_table[i].name, static_cast<Format>(i));
  }
  nb::class_<FormatTraits>(module, "FormatTraits")
      .def_ro("dtype", &FormatTraits::dtype)
      .def_ro("suffix", &FormatTraits::suffix)
      .def_ro("stochastic", &FormatTraits::stochastic)
      .def_ro("blocked", &FormatTraits::blocked);
  module.def("traits_of", [](Format format) { return traits_of(format); });
  module.attr("BLOCK_SIZE") = block_size;
  module.def("blocks", [](const Shape& shape) {
    const Blocks blocks = blocks_of(TensorView().with_shape(shape));
    return nb::make_tuple(blocks.rows, blocks.per_row);
  });
  module.def("recode", &recode_state, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
             nb::arg().none());
}

}  // namespace

std::vector<Slot> held_slots(const Rule& rule, bool is_tensor_code, Storage storage) {
  std::vector<Slot> slots = slots_of(rule, storage);
  std::erase_if(slots, [&](const Slot& slot) { return !slot.needed && !is_tensor_code; });
  return slots;
}

void bind_slots(nb::module_& module) {
  bind_formats(module);
  nb::enum_<Slot::Role>(module, "Role")
      .value("step", Slot::Role::step)
      .value("product", Slot::Role::product)
      .value("remainder", Slot::Role::remainder)
      .value("values", Slot::Role::values)
      .value("scales", Slot::Role::scales)
      .value("summary", Slot::Role::summary);
  nb::enum_<Slot::Extent>(module, "Extent")
      .value("element", Slot::Extent::element)
      .value("block", Slot::Extent::block)
      .value("tensor", Slot::Extent::tensor)
      .value("row", Slot::Extent::row)
      .value("column", Slot::Extent::column)
      .value("sample", Slot::Extent::sample);
  nb::class_<Slot>(module, "Slot")
      .def_ro("name", &Slot::name)
      .def_prop_ro("key", &Slot::key)
      .def_ro("role", &Slot::role)
      .def_ro("extent", &Slot::extent)
      .def_ro("slice", &Slot::slice)
      .def_ro("format", &Slot::format)
      .def_ro("initial", &Slot::initial);
  module.def("slots", [](nb::handle rule, const nb::dict& group, int device, DType weight, bool quantized,
                         bool is_vector) {
    return held_slots(checked_rule(rule, group, device), RuleObject(rule).is_tensor_code,
                      {weight, quantized, read_shared_options(group).master_weights, is_vector});
  });
  module.def("worth_quantizing",
             [](const Shape& shape) { return worth_quantizing(TensorView().with_shape(shape)); });
  module.def("check_group", [](nb::handle rule, const nb::dict& group) { checked_rule(rule, group, -1); });
  module.def("check_defaults",
             [](nb::handle rule, const nb::dict& group) { validate(checked_rule(rule, group, -1)); });
  module.def("scalars_of", [](nb::handle rule) {
    const auto names = scalars_of(RuleObject(rule).kind);
    return std::vector<std::string>(names.begin(), names.end());
  });
  module.attr("MAX_SCALARS") = rules::max_scalars;
  module.attr("FORMAT") = state_format_version;
}

}  // namespace thalweg::python
