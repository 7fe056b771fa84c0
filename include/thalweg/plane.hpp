#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "thalweg/basis.hpp"
#include "thalweg/surface.hpp"

namespace thalweg {

/// A model's tensors, always in the same order. Leave out batch-norm statistics, and list tied weights once.
using Weights = std::vector<TensorView>;

/// Further weights to show on a surface.
struct Point {
  std::string label;
  Weights weights;
  std::string trajectory{};  ///< See `Marker`.
};

struct SurfaceOptions {
  int grid = 21;        ///< Points along each axis.
  double margin = 0.2;  ///< See `grid_around`.
  std::array<std::string, 3> labels{"w1", "w2", "w3"};
  std::vector<Point> points{};
  /// Called after each evaluation. It may throw to stop the work.
  std::function<void(std::size_t done, std::size_t total)> progress{};
};

/// The plane through three sets of weights; basis.hpp describes its axes. Tensors at one place in the lists
/// share a shape and a device, not a dtype. Use a plane from one thread at a time.
class Plane {
 public:
  /// Copies the anchors. Throws std::invalid_argument if they lie on a line or are not finite.
  Plane(const Weights& w1, const Weights& w2, const Weights& w3, Execution execution = {});
  Plane(Plane&&) noexcept;
  Plane& operator=(Plane&&) noexcept;
  ~Plane();

  [[nodiscard]] const Basis& basis() const;

  [[nodiscard]] Position project(const Weights& weights);

  /// Writes the weights at (x, y) into `out`, rounded once.
  void point(double x, double y, const Weights& out);

  /// Writes each anchor, further point and cell of the grid into `model` and calls `measure`, which returns
  /// the same names every time. If the model has batch norm, `measure` must first recompute its statistics.
  /// Afterwards `model` holds what it did before, also if `measure` throws.
  [[nodiscard]] Surface evaluate(const Weights& model, const std::function<Metrics()>& measure,
                                 const SurfaceOptions& options = {});

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace thalweg
