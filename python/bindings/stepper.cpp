#include "stepper.hpp"

#include <nanobind/stl/optional.h>

#include <algorithm>

#include "reader.hpp"

namespace thalweg::python {
namespace {

/// Python's exception types, whose arguments are a message and a parameter. They are never freed.
nb::handle parameter_error;
nb::handle stalled_error;

/// Hands what a `Reader` finds to an engine. `_core.pyi` documents it.
class Stepper {
 public:
  nb::tuple prepare(nb::handle work) {
    try {
      reader_.read(work);
      if (reader_.repairs.empty()) {
        engine_.prepare(reader_.groups, reader_.parameters);
      } else {
        reader_.viewer.release();  // So that each tensor that a repair replaces is freed at once.
      }
    } catch (const ParameterError& error) {
      raise(parameter_error, error.what(), error.index());
    }
    const auto on_gpu = std::ranges::find_if(
        reader_.parameters, [](const Parameter& parameter) { return parameter.weight.device.is_cuda(); });
    return nb::make_tuple(reader_.repairs, reader_.handed_over, reader_.written,
                          on_gpu != reader_.parameters.end() ? on_gpu->weight.device.index : -1,
                          reader_.max_grad_norm.has_value());
  }

  void step(nb::handle given) {
    Viewer& viewer = reader_.viewer;
    const auto field = [&](const char* name) -> nb::object { return given.attr(key_for(name)); };
    const nb::object report = field("report");
    const Device home = viewer.view(report, "report").device;
    const auto numbers = [&](const char* name) {
      const nb::object tensor = field(name);
      const std::int64_t size = tensor.is_none() ? 0 : viewer.view(tensor, name).size;
      return std::span(size > 0 ? viewer.numbers(tensor, name, size, home) : nullptr, size);
    };
    samplings_.clear();
    for (const nb::handle average : field("averages")) {
      samplings_.push_back(
          {nb::cast<std::optional<double>>(average.attr("decay")),
           nb::cast<std::int64_t>(average.attr("start")), nb::cast<std::int64_t>(average.attr("every")),
           nb::cast<bool>(average.attr("due")), nb::cast<bool>(average.attr("forced")),
           viewer.numbers(average.attr("counts"), "counts of an average", 2, home),
           nb::cast<bool>(average.attr("warmup")), nb::cast<std::optional<double>>(average.attr("power"))});
    }
    const bool decided = nb::cast<bool>(field("decided"));
    Control control{.device = home,
                    .max_grad_norm = decided ? std::nullopt : reader_.max_grad_norm,
                    .grad_scale = viewer.scalar(field("grad_scale"), "grad_scale"),
                    .found_inf = viewer.scalar(field("found_inf"), "found_inf"),
                    .report = decided ? nullptr : viewer.numbers(report, "report", 2, home),
                    .averages = samplings_,
                    .norm_parts = numbers("norm_parts"),
                    .scalars = numbers("scalars"),
                    .advances_scalars = nb::cast<bool>(field("advances_scalars")),
                    .outcome = numbers("outcome").data()};
    control.measures_norm = !control.norm_parts.empty();
    // The engine may keep a copy of these, and drop it with no GIL, so they own nothing.
    const nb::object exchange = field("exchange");
    const nb::object exchange_sums = field("exchange_sums");
    if (!exchange.is_none()) {
      control.exchange = [call = nb::handle(exchange)] {
        const nb::gil_scoped_acquire gil;
        call();
      };
    }
    if (!exchange_sums.is_none()) {
      control.exchange_sums = [call = nb::handle(exchange_sums)](const TensorView& sums, int mesh) {
        const nb::gil_scoped_acquire gil;
        call(borrowed_vector(sums), mesh);
      };
    }
    const Execution execution = torch_execution();
    try {
      const nb::gil_scoped_release unlocked;
      engine_.step(reader_.groups, control, execution);
    } catch (const StalledError& error) {
      raise(stalled_error, error.what(), error.index());
    }
  }

  void release() { reader_.release(); }

 private:
  [[noreturn]] void raise(nb::handle type, const char* what, std::optional<std::size_t> index) const {
    PyErr_SetObject(type.ptr(), nb::make_tuple(what, index ? reader_.sources[*index] : nb::none()).ptr());
    throw nb::python_error();
  }

  Engine engine_;
  Reader reader_;
  std::vector<Sampling> samplings_;
};

}  // namespace

void bind_stepper(nb::module_& module) {
  module.attr("ParameterError") = parameter_error =
      PyErr_NewException("thalweg._core.ParameterError", PyExc_ValueError, nullptr);
  module.attr("StalledError") = stalled_error =
      PyErr_NewException("thalweg._core.StalledError", PyExc_RuntimeError, nullptr);
  nb::enum_<Kind>(module, "Kind")
      .value("plain", Kind::plain)
      .value("sharded", Kind::sharded)
      .value("foreign", Kind::foreign);
  module.def("kind_of", [](const nb::type_object& type) { return kind_of_type(type); });
  nb::enum_<Repair>(module, "Repair")
      .value("version", Repair::version)
      .value("shard", Repair::shard)
      .value("gradient", Repair::gradient)
      .value("state", Repair::state)
      .value("blocks", Repair::blocks)
      .value("average", Repair::average)
      .value("address", Repair::address);
  nb::class_<Stepper>(module, "Stepper")
      .def(nb::init<>())
      .def("prepare", &Stepper::prepare)
      .def("step", &Stepper::step)
      .def("release", &Stepper::release);
}

}  // namespace thalweg::python
