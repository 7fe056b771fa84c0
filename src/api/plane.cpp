#include "thalweg/plane.hpp"

#include <algorithm>
#include <set>

#include "api/tensors.hpp"
#include "core/message.hpp"
#include "core/walk.hpp"

namespace thalweg {
namespace {

/// The numbers among `metrics`, in the order of `names`, which the first call fills.
std::vector<double> in_order(const Metrics& metrics, std::vector<std::string>& names) {
  if (names.empty()) {
    for (const auto& metric : metrics) {
      names.push_back(metric.first);
    }
    if (names.empty() || std::set(names.begin(), names.end()).size() != names.size()) {
      refuse("measure must return one metric or more, each under a name of its own");
    }
  }
  std::vector<double> values;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(metrics, name, &Metrics::value_type::first);
    if (found == metrics.end() || metrics.size() != names.size()) {
      refuse("measure must return the same metrics at every point");
    }
    values.push_back(found->second);
  }
  return values;
}

}  // namespace

struct Plane::Parts {
  /// Tensors of our own.
  struct Copy {
    std::vector<api::Owned> memory;
    Weights views;
  };

  Execution execution;
  Engine engine{};
  std::array<Copy, 3> anchors{};
  Basis basis{};

  Copy copy_of(const Weights& weights) {
    Copy copy;
    copy.memory.reserve(weights.size());
    for (const TensorView& tensor : weights) {
      copy.views.push_back(copy.memory.emplace_back(tensor, tensor.dtype, execution).view());
    }
    assign(copy.views, weights);
    return copy;
  }

  void assign(const Weights& to, const Weights& from) {
    for (std::size_t i = 0; i < to.size(); ++i) {
      api::assign(engine, to[i], from[i], execution);
    }
  }

  void check_fits(const Weights& weights, std::string_view name) const {
    const Weights& first = anchors[0].views;
    if (weights.size() != first.size()) {
      refuse(name, " has ", weights.size(), " tensors, but w1 has ", first.size());
    }
    for (std::size_t i = 0; i < first.size(); ++i) {
      const TensorView& a = weights[i];
      const TensorView& b = first[i];
      const bool same_shape = a.shape.empty() || b.shape.empty() || std::ranges::equal(a.shape, b.shape);
      if (a.size != b.size || !same_shape || a.device != b.device || !is_floating(a.dtype)) {
        refuse("tensor ", i, " of ", name, " is ", a.dtype, " ", core::shape_text(a), " on ", a.device,
               "; it must be floating-point ", core::shape_text(b), " on ", b.device);
      }
    }
  }

  void check_writable(const Weights& weights, std::string_view name) const {
    check_fits(weights, name);
    if (std::ranges::any_of(weights, &TensorView::read_only)) {
      refuse(name, " has a read-only tensor");
    }
  }

  [[nodiscard]] Projector project(const std::vector<Point>& points) const {
    std::vector<std::string> names{"w1", "w2", "w3"};
    for (const Point& point : points) {
      check_fits(point.weights, point.label);
      names.push_back(point.label);
    }
    Projector projector(std::move(names));
    for (std::size_t i = 0; i < anchors[0].views.size(); ++i) {
      Weights tensors{anchors[0].views[i], anchors[1].views[i], anchors[2].views[i]};
      for (const Point& point : points) {
        tensors.push_back(point.weights[i]);
      }
      projector.add(message("tensor ", i), tensors, execution);
    }
    return projector;
  }
};

Plane::Plane(const Weights& w1, const Weights& w2, const Weights& w3, Execution execution)
    : parts_(new Parts{std::move(execution)}) {
  Parts& parts = *parts_;
  parts.anchors[0] = parts.copy_of(w1);
  parts.check_fits(w2, "w2");
  parts.check_fits(w3, "w3");
  parts.anchors[1] = parts.copy_of(w2);
  parts.anchors[2] = parts.copy_of(w3);
  parts.basis = parts.project({}).basis();
}

Plane::Plane(Plane&&) noexcept = default;
Plane& Plane::operator=(Plane&&) noexcept = default;
Plane::~Plane() = default;

const Basis& Plane::basis() const { return parts_->basis; }

Position Plane::project(const Weights& weights) {
  return parts_->project({{"the point", weights}}).positions()[0];
}

void Plane::point(double x, double y, const Weights& out) {
  Parts& parts = *parts_;
  parts.check_writable(out, "the output");
  const std::array coefficients = parts.basis.coefficients(x, y);
  for (std::size_t i = 0; i < out.size(); ++i) {
    const std::array inputs{parts.anchors[0].views[i], parts.anchors[1].views[i], parts.anchors[2].views[i]};
    parts.engine.combine(inputs, coefficients, out[i], parts.execution);
  }
}

Surface Plane::evaluate(const Weights& model, const std::function<Metrics()>& measure,
                        const SurfaceOptions& options) {
  Parts& parts = *parts_;
  parts.check_writable(model, "the model");
  Surface surface;
  std::vector<const Weights*> marked;
  std::vector<Position> positions;
  for (std::size_t i = 0; i < 3; ++i) {
    positions.push_back(parts.basis.anchors()[i]);
    surface.markers.push_back({.label = options.labels[i], .anchor = true, .position = positions.back()});
    marked.push_back(&parts.anchors[i].views);
  }
  const std::vector<Position> projected = parts.project(options.points).positions();
  for (std::size_t i = 0; i < projected.size(); ++i) {
    const Point& further = options.points[i];
    positions.push_back(projected[i]);
    surface.markers.push_back({further.label, false, further.trajectory, projected[i]});
    marked.push_back(&further.weights);
  }
  surface.grid = grid_around(positions, options.grid, options.grid, options.margin);

  std::size_t done = 0;
  const std::size_t total = 3 + 2 * projected.size() + surface.grid.x.size() * surface.grid.y.size();
  const auto measured = [&] {
    std::vector<double> values = in_order(measure(), surface.metrics);
    if (options.progress) {
      options.progress(++done, total);
    }
    return values;
  };
  const auto measured_at = [&](double x, double y) {
    point(x, y, model);
    return measured();
  };
  const Parts::Copy original = parts.copy_of(model);
  const auto restore = [&] { parts.assign(model, original.views); };
  api::use_then_restore(
      [&] {
        for (std::size_t i = 0; i < marked.size(); ++i) {
          Marker& marker = surface.markers[i];
          restore();  // A further point may be the model's own memory.
          parts.assign(model, *marked[i]);
          marker.values = measured();
          marker.plane_values = marker.anchor ? marker.values : measured_at(positions[i].x, positions[i].y);
        }
        surface.values.resize(surface.metrics.size());
        for (const double y : surface.grid.y) {
          for (const double x : surface.grid.x) {
            const std::vector<double> values = measured_at(x, y);
            for (std::size_t metric = 0; metric < values.size(); ++metric) {
              surface.values[metric].push_back(values[metric]);
            }
          }
        }
      },
      restore);
  return surface;
}

}  // namespace thalweg
