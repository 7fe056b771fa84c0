#include "thalweg/plane.hpp"

#include <algorithm>
#include <set>

#include "engine/tensors.hpp"
#include "plan/message.hpp"
#include "plan/order.hpp"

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

struct Plane::Impl {
  /// Tensors of our own.
  struct Copy {
    std::vector<core::Owned> memory;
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
      core::assign(engine, to[i], from[i], execution);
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
    : impl_(new Impl{std::move(execution)}) {
  Impl& impl = *impl_;
  impl.anchors[0] = impl.copy_of(w1);
  impl.check_fits(w2, "w2");
  impl.check_fits(w3, "w3");
  impl.anchors[1] = impl.copy_of(w2);
  impl.anchors[2] = impl.copy_of(w3);
  impl.basis = impl.project({}).basis();
}

Plane::Plane(Plane&&) noexcept = default;
Plane& Plane::operator=(Plane&&) noexcept = default;
Plane::~Plane() = default;

const Basis& Plane::basis() const { return impl_->basis; }

Position Plane::project(const Weights& weights) {
  return impl_->project({{"the point", weights}}).positions()[0];
}

void Plane::point(double x, double y, const Weights& out) {
  Impl& impl = *impl_;
  impl.check_writable(out, "the output");
  const std::array coefficients = impl.basis.coefficients(x, y);
  for (std::size_t i = 0; i < out.size(); ++i) {
    const std::array inputs{impl.anchors[0].views[i], impl.anchors[1].views[i], impl.anchors[2].views[i]};
    impl.engine.combine(inputs, coefficients, out[i], impl.execution, Dither{static_cast<std::uint32_t>(i)});
  }
}

Surface Plane::evaluate(const Weights& model, const std::function<Metrics()>& measure,
                        const SurfaceOptions& options) {
  Impl& impl = *impl_;
  impl.check_writable(model, "the model");
  Surface surface;
  std::vector<const Weights*> marked;
  std::vector<Position> positions;
  for (std::size_t i = 0; i < 3; ++i) {
    positions.push_back(impl.basis.anchors()[i]);
    surface.markers.push_back({.label = options.labels[i], .anchor = true, .position = positions.back()});
    marked.push_back(&impl.anchors[i].views);
  }
  const std::vector<Position> projected = impl.project(options.points).positions();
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
  const Impl::Copy original = impl.copy_of(model);
  const auto restore = [&] { impl.assign(model, original.views); };
  core::use_then_restore(
      [&] {
        for (std::size_t i = 0; i < marked.size(); ++i) {
          Marker& marker = surface.markers[i];
          restore();  // A further point may be the model's own memory.
          impl.assign(model, *marked[i]);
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
