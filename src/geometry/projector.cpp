#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "engine/tensors.hpp"
#include "plan/message.hpp"
#include "thalweg/basis.hpp"

namespace thalweg {

/// For d = w − w₁: ⟨d, w₂ − w₁⟩, ⟨d, w₃ − w₁⟩ and ⟨d, d⟩.
struct AnchorProducts {
  double second = 0;
  double third = 0;
  double own = 0;

  void operator+=(const AnchorProducts& other) {
    second += other.second;
    third += other.third;
    own += other.own;
  }
};

namespace {

constexpr std::size_t max_points = Engine::max_gram_points;

/// A triangle flatter than this loses more than six digits of y to cancellation in float64.
constexpr double least_height = 1e-5;

/// A triangle that is higher than this share of its longest side is a plane even if rounding could account
/// for it. Nearby 16-bit checkpoints differ by no more than rounding.
constexpr double thin = 0.1;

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
std::array<double, 3> sides_of(const AnchorProducts& w2, const AnchorProducts& w3) {
  std::array sides{w2.own, w3.own, std::max(0.0, w2.own + w3.own - 2 * w2.third)};
  std::ranges::sort(sides);
  return sides;
}

}  // namespace

struct Projector::Impl {
  /// Memory on one device: a zero, and a Gram matrix.
  struct Scratch {
    core::Owned zero;
    core::Owned sums;
  };

  std::vector<std::string> names;
  std::vector<AnchorProducts> totals;  ///< In the order of the names.
  double squared_rounding = 0;
  Engine engine{};
  std::map<int, Scratch> scratch{};

  /// The products of each tensor. The first, whose own are all 0, gets those of the zero vector instead.
  std::vector<AnchorProducts> measure(std::span<const TensorView> tensors, const Execution& execution) {
    const TensorView& origin = tensors[0];
    std::array<double, max_points * gram_columns> sums{};
    Scratch& memory = scratch[origin.device.index];
    if (!memory.sums.present()) {
      memory = {{core::vector_of(1, origin.device), DType::float64, execution},
                {sums, origin.device, execution}};
    }
    const auto shaped = std::ranges::find_if(tensors, [](const auto& view) { return !view.shape.empty(); });
    const auto shape = shaped == tensors.end() ? std::span(&origin.size, 1) : shaped->shape;
    const std::vector<std::int64_t> no_strides(shape.size());
    // The CPU reads a broadcast value one element at a time, so slices get real zeros. Being never written,
    // these all lie in one physical page.
    static std::array<float, 1 << 18> zeros{};
    const TensorView zero = !origin.device.is_cuda() && std::cmp_less_equal(origin.size, zeros.size())
                                ? TensorView(std::span(zeros)).with_borrowed_shape(shape)
                                : memory.zero.view().with_borrowed_shape(shape, no_strides);

    std::vector<AnchorProducts> products(tensors.size());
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
  std::vector<AnchorProducts> totals(names.size());
  impl_ = std::make_unique<Impl>(Impl{std::move(names), std::move(totals)});
}

Projector::Projector(Projector&&) noexcept = default;
Projector& Projector::operator=(Projector&&) noexcept = default;
Projector::~Projector() = default;

void Projector::add(std::string_view name, std::span<const TensorView> tensors, const Execution& execution) {
  Impl& impl = *impl_;
  if (tensors.size() != impl.names.size()) {
    refuse("there are ", impl.names.size(), " sets of weights, but ", tensors.size(), " tensors for ", name);
  }
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    if (tensors[i].size != tensors[0].size) {
      refuse(name, " has ", tensors[i].size, " elements in ", impl.names[i], " but ", tensors[0].size, " in ",
             impl.names[0]);
    }
  }
  if (tensors[0].size == 0) {
    return;
  }
  const std::vector<AnchorProducts> products = impl.measure(tensors, execution);
  for (std::size_t i = 0; i < products.size(); ++i) {
    if (!std::isfinite(products[i].own)) {
      refuse(impl.names[i], ": ", name, " holds a NaN or an infinity");
    }
  }
  for (std::size_t i = 1; i < products.size(); ++i) {
    impl.totals[i] += products[i];
  }

  double rounding = 0;
  for (const TensorView& anchor : tensors.first(3)) {
    const double squared_norm = std::max({products[0].own,  // That of w₁, and from it the other two.
                                          products[0].own + products[1].own - 2 * products[0].second,
                                          products[0].own + products[2].own - 2 * products[0].third});
    rounding = std::max(rounding, square(rounding_of(anchor.dtype)) * squared_norm);
  }
  // Rounding accounts for no more than the anchors differ by, so a frozen tensor adds nothing.
  impl.squared_rounding += std::min(rounding, sides_of(products[1], products[2])[2]);
}

void Projector::merge(const Projector& other) {
  Impl& impl = *impl_;
  if (other.impl_->names != impl.names) {
    refuse("projectors of different weights cannot be merged");
  }
  for (std::size_t i = 0; i < impl.totals.size(); ++i) {
    impl.totals[i] += other.impl_->totals[i];
  }
  impl.squared_rounding += other.impl_->squared_rounding;
}

Basis Projector::basis() const {
  const Impl& impl = *impl_;
  const AnchorProducts& w2 = impl.totals[1];
  const AnchorProducts& w3 = impl.totals[2];
  const std::array sides = sides_of(w2, w3);
  const double squared_height = sides[0] > 0 ? (w2.own * w3.own - square(w2.third)) / sides[2] : 0;
  if (squared_height <= square(least_height) * sides[2] ||
      squared_height <= std::min(impl.squared_rounding, square(thin) * sides[2])) {
    refuse(impl.names[0], ", ", impl.names[1], " and ", impl.names[2],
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
  for (const AnchorProducts& point : std::span(impl_->totals).subspan(3)) {
    const double x = point.second / axes.x2;
    const double y = (point.third - x * axes.x3) / axes.y3;
    const double rest = point.own - square(x) - square(y);
    result.push_back({x, y, rest > residue * point.own ? std::sqrt(rest) : 0});
  }
  return result;
}

}  // namespace thalweg
