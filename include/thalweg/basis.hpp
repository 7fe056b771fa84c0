#pragma once

// The geometry of the plane through three sets of weights w₁, w₂, w₃, its anchors. The origin is w₁, the x
// axis points at w₂, and w₃ has positive y. Both axes are in units of Euclidean distance between weights.

#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "thalweg/engine.hpp"

namespace thalweg {

/// The nearest point of the plane to some weights, and how far from it they are.
struct Position {
  double x = 0;
  double y = 0;
  double distance = 0;
};

/// Where the anchors are: at (0, 0), (x2, 0) and (x3, y3). That fixes the orthonormal axes, which are never
/// stored.
struct Basis {
  double x2 = 1;
  double x3 = 0;
  double y3 = 1;

  [[nodiscard]] std::array<Position, 3> anchors() const { return {{{0, 0}, {x2, 0}, {x3, y3}}}; }

  /// The point at (x, y) is the sum of the anchors times these. Throws unless x and y are finite.
  [[nodiscard]] std::array<double, 3> coefficients(double x, double y) const;
};

/// Finds the basis, and the positions of further points, in one pass over their tensors. It keeps no tensor,
/// so the weights may be streamed from files of any size.
class Projector {
 public:
  /// The names, for errors, of the three anchors and then of each further point.
  explicit Projector(std::vector<std::string> names);
  Projector(Projector&&) noexcept;
  Projector& operator=(Projector&&) noexcept;
  ~Projector();

  /// Takes one tensor, or one slice of it, from each set of weights, in the order of the names. They share
  /// a shape and a device, for which this waits. Throws std::invalid_argument if a value is not finite.
  void add(std::string_view name, std::span<const TensorView> tensors, const Execution& execution = {});

  /// Takes in all that was added to another projector of the same weights, such as another thread's.
  void merge(const Projector& other);

  /// Throws std::invalid_argument if the anchors lie on a line, to within the rounding of their dtypes.
  [[nodiscard]] Basis basis() const;

  /// Those of the further points. It throws as `basis` does.
  [[nodiscard]] std::vector<Position> positions() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Evenly spaced, rising coordinates.
struct Grid {
  static constexpr int max_side = 1001;

  std::vector<double> x;
  std::vector<double> y;
};

/// A grid over all the positions, with `margin` times their extent added at each side. The shorter side is
/// widened to a third of the longer, so that a picture at equal scale is never a sliver.
[[nodiscard]] Grid grid_around(std::span<const Position> positions, int columns, int rows, double margin);

}  // namespace thalweg
