#include <cmath>

#include "plan/message.hpp"
#include "thalweg/basis.hpp"

namespace thalweg {

std::array<double, 3> Basis::coefficients(double x, double y) const {
  if (!std::isfinite(x) || !std::isfinite(y)) {
    refuse("the point is (", x, ", ", y, "); its coordinates must be finite");
  }
  const double third = y / y3;
  const double second = (x - third * x3) / x2;
  return {1 - second - third, second, third};
}

}  // namespace thalweg
