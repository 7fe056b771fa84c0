#include "plane.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "thalweg/basis.hpp"
#include "torch.hpp"

namespace thalweg::python {
namespace {

using Triple = std::array<double, 3>;

std::vector<Triple> triples(std::span<const Position> positions) {
  std::vector<Triple> result;
  for (const auto& [x, y, distance] : positions) {
    result.push_back({x, y, distance});
  }
  return result;
}

void add(Projector& projector, std::string_view name, const std::vector<nb::object>& tensors) {
  Viewer viewer;
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const nb::object& tensor : tensors) {
    views.push_back(viewer.view(tensor, "weight"));
  }
  Execution execution = torch_execution();
  execution.threads = 1;
  const nb::gil_scoped_release unlocked;
  projector.add(name, views, execution);
}

auto grid(const std::vector<Triple>& around, int columns, int rows, double margin) {
  std::vector<Position> positions;
  positions.reserve(around.size());
  for (const auto& [x, y, distance] : around) {
    positions.push_back({x, y, distance});
  }
  const Grid result = grid_around(positions, columns, rows, margin);
  return std::pair(result.x, result.y);
}

}  // namespace

void bind_plane(nb::module_& module) {
  nb::class_<Basis>(module, "Basis")
      .def("anchors", [](const Basis& basis) { return triples(basis.anchors()); })
      .def("coefficients", &Basis::coefficients);
  nb::class_<Projector>(module, "Projector")
      .def(nb::init<std::vector<std::string>>())
      .def("add", &add)
      .def("merge", &Projector::merge)
      .def("basis", &Projector::basis)
      .def("positions", [](const Projector& projector) { return triples(projector.positions()); });
  module.def("grid_around", &grid);
  module.attr("MAX_GRID") = Grid::max_side;
}

}  // namespace thalweg::python
