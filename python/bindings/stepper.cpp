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
  Found prepare(nb::handle step, bool with_gradients) {
    Found found;
    blaming([&] {
      found = reader_.read(step, with_gradients);
      if (engine_.has_begun() &&
          !std::ranges::equal(listed(), begun_with_, {}, &nb::handle::ptr, &nb::handle::ptr)) {
        throw std::invalid_argument("the optimizer's parameters have changed in the middle of a step");
      }
      if (found.is_ready()) {
        groups_ = reader_.groups;
        engine_.prepare(groups_, reader_.parameters);
      }
    });
    return settled(std::move(found));
  }

  Found prepare_piece(nb::handle step, const nb::list& params, nb::handle updates) {
    Found found;
    blaming([&] { found = reader_.read_piece(step, params, updates); });
    return settled(std::move(found));
  }

  void step(nb::handle given) {
    const Control control = read_control(given);
    const Execution execution = torch_execution();
    run([&] { engine_.step(groups_, control, execution); });
  }

  void begin(nb::handle given) {
    const Control control = read_control(given);
    const Execution execution = torch_execution();
    begun_with_.assign(listed().begin(), listed().end());
    run([&] { engine_.begin(groups_, control, execution); });
  }

  void apply(std::optional<double> update_scale) {
    run([&] {
      try {
        update_scale ? engine_.commit(reader_.groups, reader_.parameters, *update_scale)
                     : engine_.apply(reader_.groups, reader_.parameters);
      } catch (const ParameterError& error) {
        throw ParameterError(reader_.parameters[error.index()].id, error.what());
      }
    });
  }

  void end() {
    run([&] { engine_.end(groups_); });
  }

  void abandon() { engine_.abandon(); }

  [[nodiscard]] bool has_begun() const { return engine_.has_begun(); }

  [[nodiscard]] std::optional<std::uint32_t> bad_gradient() const { return engine_.bad_gradient(); }

  [[nodiscard]] nb::list stepped() const {
    nb::list params;
    for (std::size_t id = 0; id < begun_with_.size(); ++id) {
      if (engine_.has_stepped(id)) {
        params.append(begun_with_[id]);
      }
    }
    return params;
  }

  void release() {
    reader_.release();
    if (!engine_.has_begun()) {
      reader_.sources.clear();
      begun_with_.clear();
      control_viewer_.release();
      exchange_ = exchange_sums_ = nb::object();
    }
  }

 private:
  [[nodiscard]] std::span<const nb::object> listed() const {
    return std::span(reader_.sources).first(reader_.listed);
  }

  Found settled(Found found) {
    if (!found.is_ready()) {
      reader_.viewer.release();  // So that each tensor that Python replaces is freed at once.
    }
    return found;
  }

  /// What it points to lasts until a `release` after the step.
  Control read_control(nb::handle given) {
    Viewer& viewer = control_viewer_;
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
    Control control{.device = home,
                    .max_grad_norm = reader_.max_grad_norm,
                    .grad_scale = viewer.scalar(field("grad_scale"), "grad_scale"),
                    .found_inf = viewer.scalar(field("found_inf"), "found_inf"),
                    .report = viewer.numbers(report, "report", 2, home),
                    .averages = samplings_,
                    .norm_parts = numbers("norm_parts"),
                    .late_norm = nb::cast<bool>(field("late_norm")),
                    .scalars = numbers("scalars"),
                    .outcome = numbers("outcome").data()};
    // The engine keeps a copy of these, and may drop it with no GIL, so they own nothing.
    exchange_ = field("exchange");
    exchange_sums_ = field("exchange_sums");
    if (!exchange_.is_none()) {
      control.exchange = [call = nb::handle(exchange_)] {
        const nb::gil_scoped_acquire gil;
        call();
      };
    }
    if (!exchange_sums_.is_none()) {
      control.exchange_sums = [call = nb::handle(exchange_sums_)](const TensorView& sums, int mesh) {
        const nb::gil_scoped_acquire gil;
        call(borrowed_vector(sums), mesh);
      };
    }
    return control;
  }

  template <class Work>
  void run(const Work& work) const {
    blaming([&] {
      const nb::gil_scoped_release unlocked;
      work();
    });
  }

  /// Gives Python the parameter that an error is about.
  template <class Work>
  void blaming(const Work& work) const {
    const auto raise = [&](nb::handle type, const char* what, std::optional<std::size_t> id) {
      PyErr_SetObject(type.ptr(), nb::make_tuple(what, id ? reader_.sources[*id] : nb::none()).ptr());
      throw nb::python_error();
    };
    try {
      work();
    } catch (const ParameterError& error) {
      raise(parameter_error, error.what(), error.index());
    } catch (const StalledError& error) {
      raise(stalled_error, error.what(), error.index());
    }
  }

  Engine engine_;
  Reader reader_;
  std::vector<Group> groups_;  ///< Those of the last `prepare`.
  std::vector<nb::object> begun_with_;
  Viewer control_viewer_;
  std::vector<Sampling> samplings_;
  nb::object exchange_, exchange_sums_;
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
  nb::class_<Found>(module, "Found")
      .def_prop_ro("is_ready", &Found::is_ready)
      .def_ro("unconverted", &Found::unconverted)
      .def_ro("without_gradient", &Found::without_gradient)
      .def_ro("unfit_averages", &Found::unfit_averages)
      .def_ro("fallen_back", &Found::fallen_back)
      .def_ro("waiting", &Found::waiting)
      .def_ro("written", &Found::written)
      .def_ro("gpu", &Found::gpu)
      .def_ro("clips", &Found::clips);
  nb::class_<Stepper>(module, "Stepper")
      .def(nb::init<>())
      .def("prepare", &Stepper::prepare)
      .def("prepare_piece", &Stepper::prepare_piece, nb::arg(), nb::arg(), nb::arg().none())
      .def("step", &Stepper::step)
      .def("begin", &Stepper::begin)
      .def("apply", &Stepper::apply, nb::arg().none())
      .def("end", &Stepper::end)
      .def("abandon", &Stepper::abandon)
      .def_prop_ro("has_begun", &Stepper::has_begun)
      .def("bad_gradient", &Stepper::bad_gradient)
      .def("stepped", &Stepper::stepped)
      .def("release", &Stepper::release);
}

}  // namespace thalweg::python
