#include <algorithm>

#include "plan/message.hpp"
#include "thalweg/basis.hpp"

namespace thalweg {
namespace {

std::vector<double> spaced(double middle, double length, int count) {
  std::vector<double> values(count);
  for (int i = 0; i < count; ++i) {
    values[i] = middle + length * (static_cast<double>(i) / (count - 1) - 0.5);
  }
  return values;
}

}  // namespace

Grid grid_around(std::span<const Position> positions, int columns, int rows, double margin) {
  for (const int side : {columns, rows}) {
    if (side < 2 || side > Grid::max_side) {
      refuse("grid is ", side, "; it must be from 2 to ", Grid::max_side);
    }
  }
  if (!(margin >= 0 && margin <= 1000)) {
    refuse("margin is ", margin, "; it must be from 0 to 1000");
  }
  if (positions.empty()) {
    refuse("a grid needs positions to lie around");
  }
  const auto [left, right] = std::ranges::minmax(positions, {}, &Position::x);
  const auto [bottom, top] = std::ranges::minmax(positions, {}, &Position::y);
  const double width = (right.x - left.x) * (1 + 2 * margin);
  const double height = (top.y - bottom.y) * (1 + 2 * margin);
  Grid grid{spaced((left.x + right.x) / 2, std::max(width, height / 3), columns),
            spaced((bottom.y + top.y) / 2, std::max(height, width / 3), rows)};
  // With no margin, rounding must not leave a position outside.
  grid.x.front() = std::min(grid.x.front(), left.x);
  grid.x.back() = std::max(grid.x.back(), right.x);
  grid.y.front() = std::min(grid.y.front(), bottom.y);
  grid.y.back() = std::max(grid.y.back(), top.y);
  return grid;
}

}  // namespace thalweg
