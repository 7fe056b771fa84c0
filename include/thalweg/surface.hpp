#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "thalweg/basis.hpp"

namespace thalweg {

/// Named numbers, such as {{"loss", 0.3}, {"error", 0.1}}. Pictures show them in this order.
using Metrics = std::vector<std::pair<std::string, double>>;

/// Weights that are shown on a surface.
struct Marker {
  std::string label;
  bool anchor = false;
  std::string trajectory{};  ///< Markers that share this name are joined in order. Empty: a lone point.
  Position position{};
  std::vector<double> values{};        ///< Each metric at the weights themselves ...
  std::vector<double> plane_values{};  ///< ... and at the nearest point of the plane.
};

/// Metrics over a grid on a plane. All text is UTF-8.
struct Surface {
  Grid grid;
  std::vector<std::string> metrics;
  std::vector<std::vector<double>> values;  ///< For each metric, row after row. Rows follow y.
  std::vector<Marker> markers;              ///< The anchors, then the further points.

  /// Throws std::invalid_argument if there is no such metric or cell.
  [[nodiscard]] double at(std::string_view metric, std::size_t row, std::size_t column) const;

  /// Writes the JSON that `thalweg plot` draws, so `path` must end in .json. After a failure, which throws,
  /// `path` is as it was.
  void save(const std::filesystem::path& path) const;
};

}  // namespace thalweg
