#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "api/tensors.hpp"
#include "core/message.hpp"
#include "thalweg/basis.hpp"

namespace thalweg {
namespace {

/// For d = w − w₁: ⟨d, w₂ − w₁⟩, ⟨d, w₃ − w₁⟩ and ⟨d, d⟩.
struct Products {
  double second = 0;
  double third = 0;
  double own = 0;

  void operator+=(const Products& other) {
    second += other.second;
    third += other.third;
    own += other.own;
  }
};

constexpr std::size_t max_points = Engine::max_gram_points;

/// A triangle flatter than this loses more than six digits of y to cancellation in float64.
constexpr double least_height = 1e-5;

/// The error of an anchor as a share of its norm. For 16-bit weights it is one rounding at its worst, since
/// real checkpoints can lie little farther apart than that. Wider ones can afford to allow for several.
double rounding_of(DType dtype) {
  switch (dtype) {
    case DType::bfloat16:
      return 0x1p-8;
    case DType::float16:
      return 0x1p-11;
    case DType::float32:
      return 0x1p-22;
    default:
      return 0x1p-51;
  }
}

double square(double value) { return value * value; }

/// The squared sides of the anchors' triangle, shortest first.
std::array<double, 3> sides_of(const Products& w2, const Products& w3) {
  std::array sides{w2.own, w3.own, std::max(0.0, w2.own + w3.own - 2 * w2.third)};
  std::ranges::sort(sides);
  return sides;
}

std::vector<double> spaced(double middle, double length, int count) {
  std::vector<double> values(count);
  for (int i = 0; i < count; ++i) {
    values[i] = middle + length * (static_cast<double>(i) / (count - 1) - 0.5);
  }
  return values;
}

}  // namespace

std::array<double, 3> Basis::coefficients(double x, double y) const {
  if (!std::isfinite(x) || !std::isfinite(y)) {
    refuse("the point is (", x, ", ", y, "); its coordinates must be finite");
  }
  const double third = y / y3;
  const double second = (x - third * x3) / x2;
  return {1 - second - third, second, third};
}

struct Projector::Parts {
  /// Memory on one device: a zero, and a Gram matrix.
  struct Scratch {
    api::Owned zero;
    api::Owned sums;
  };

  std::vector<std::string> names;
  std::vector<Products> totals;  ///< In the order of the names.
  double squared_rounding = 0;
  bool mixed_dtypes = false;
  Engine engine{};
  std::map<int, Scratch> scratch{};

  /// The products of each tensor. The first, whose own are all 0, gets those of the zero vector instead.
  std::vector<Products> measure(std::span<const TensorView> tensors, const Execution& execution) {
    const TensorView& origin = tensors[0];
    std::array<double, max_points * gram_columns> sums{};
    Scratch& memory = scratch[origin.device.index];
    if (!memory.sums.present()) {
      memory = {{api::vector_of(1, origin.device), DType::float64, execution},
                {sums, origin.device, execution}};
    }
    const auto shaped = std::ranges::find_if(tensors, [](const auto& view) { return !view.shape.empty(); });
    const auto shape = shaped == tensors.end() ? std::span(&origin.size, 1) : shaped->shape;
    const std::vector<std::int64_t> no_strides(shape.size());
    // The CPU reads a broadcast value one element at a time, so slices get real zeros. Being never written,
    // these all lie in one physical page.
    static std::array<float, 1 << 18> zeros{};
    const TensorView zero = !origin.device.is_cuda() && std::cmp_less_equal(origin.size, zeros.size())
                                ? TensorView(std::span(zeros)).with_shape(shape)
                                : memory.zero.view().with_shape(shape, no_strides);

    std::vector<Products> products(tensors.size());
    for (std::size_t first = 3; first <= tensors.size(); first += max_points - 2) {
      std::vector<std::size_t> chosen{1, 2};
      std::vector<TensorView> views{tensors[1], tensors[2]};
      for (std::size_t i = first; i <= tensors.size() && views.size() < max_points; ++i) {
        chosen.push_back(i % tensors.size());
        views.push_back(i < tensors.size() ? tensors[i] : zero);
      }
      const std::size_t rows = views.size();
      sums.fill(0);
      memory.sums.write(sums.data(), execution);
      engine.gram(origin, views, {std::span(memory.sums.numbers(), rows * gram_columns), origin.device},
                  execution);
      memory.sums.read(sums.data(), execution);
      for (std::size_t i = 0; i < rows; ++i) {
        products[chosen[i]] = {sums[i * gram_columns], sums[i * gram_columns + 1],
                               sums[i * gram_columns + 2]};
      }
    }
    return products;
  }
};

Projector::Projector(std::vector<std::string> names) {
  if (names.size() < 3) {
    refuse("a plane needs three anchors; got ", names.size());
  }
  std::vector<Products> totals(names.size());
  parts_ = std::make_unique<Parts>(Parts{std::move(names), std::move(totals)});
}

Projector::Projector(Projector&&) noexcept = default;
Projector& Projector::operator=(Projector&&) noexcept = default;
Projector::~Projector() = default;

void Projector::add(std::string_view name, std::span<const TensorView> tensors, const Execution& execution) {
  Parts& parts = *parts_;
  if (tensors.size() != parts.names.size()) {
    refuse("there are ", parts.names.size(), " sets of weights, but ", tensors.size(), " tensors for ", name);
  }
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    if (tensors[i].size != tensors[0].size) {
      refuse(name, " has ", tensors[i].size, " elements in ", parts.names[i], " but ", tensors[0].size,
             " in ", parts.names[0]);
    }
  }
  if (tensors[0].size == 0) {
    return;
  }
  const std::vector<Products> products = parts.measure(tensors, execution);
  for (std::size_t i = 0; i < products.size(); ++i) {
    if (!std::isfinite(products[i].own)) {
      refuse(parts.names[i], ": ", name, " holds a NaN or an infinity");
    }
  }
  for (std::size_t i = 1; i < products.size(); ++i) {
    parts.totals[i] += products[i];
  }

  double rounding = 0;
  for (const TensorView& anchor : tensors.first(3)) {
    const double squared_norm = std::max({products[0].own,  // That of w₁, and from it the other two.
                                          products[0].own + products[1].own - 2 * products[0].second,
                                          products[0].own + products[2].own - 2 * products[0].third});
    rounding = std::max(rounding, square(rounding_of(anchor.dtype)) * squared_norm);
    parts.mixed_dtypes = parts.mixed_dtypes || anchor.dtype != tensors[0].dtype;
  }
  // Rounding accounts for no more than the anchors differ by, so a frozen tensor adds nothing.
  parts.squared_rounding += std::min(rounding, sides_of(products[1], products[2])[2]);
}

void Projector::merge(const Projector& other) {
  Parts& parts = *parts_;
  if (other.parts_->names != parts.names) {
    refuse("projectors of different weights cannot be merged");
  }
  for (std::size_t i = 0; i < parts.totals.size(); ++i) {
    parts.totals[i] += other.parts_->totals[i];
  }
  parts.squared_rounding += other.parts_->squared_rounding;
  parts.mixed_dtypes = parts.mixed_dtypes || other.parts_->mixed_dtypes;
}

Basis Projector::basis() const {
  const Parts& parts = *parts_;
  const Products& w2 = parts.totals[1];
  const Products& w3 = parts.totals[2];
  const std::array sides = sides_of(w2, w3);
  const double squared_height = sides[0] > 0 ? (w2.own * w3.own - square(w2.third)) / sides[2] : 0;
  // Rounding to one dtype keeps the order of each element's three values, so it leaves the middle of three
  // points on a line at an angle of 90° or more. An acute triangle is real, however small.
  const bool acute = !parts.mixed_dtypes && sides[0] + sides[1] > 1.01 * sides[2];
  if (squared_height <= square(least_height) * sides[2] ||
      (squared_height <= parts.squared_rounding && !acute)) {
    refuse(parts.names[0], ", ", parts.names[1], " and ", parts.names[2],
           " lie on a line, to within rounding, so they fix no plane: ",
           sides[0] > 0 ? "one may be an average of the other two" : "two of them are the same weights");
  }
  const double x2 = std::sqrt(w2.own);
  const double x3 = w2.third / x2;
  return {x2, x3, std::sqrt(w3.own - square(x3))};
}

std::vector<Position> Projector::positions() const {
  const Basis axes = basis();
  // What cancellation leaves of a squared distance of 0, as a share of the squared distance from w₁.
  const double residue = 1e-14 * (1 + square(axes.x3 / axes.y3));
  std::vector<Position> result;
  for (const Products& point : std::span(parts_->totals).subspan(3)) {
    const double x = point.second / axes.x2;
    const double y = (point.third - x * axes.x3) / axes.y3;
    const double rest = point.own - square(x) - square(y);
    result.push_back({x, y, rest > residue * point.own ? std::sqrt(rest) : 0});
  }
  return result;
}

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
