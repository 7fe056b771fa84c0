#include "thalweg/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "plan/message.hpp"
#include "thalweg/rules/parts.hpp"

namespace thalweg {
namespace {

double rate(const char* field, double value) {
  if (!rules::non_negative.contains(value)) {
    refuse(field, " is ", value, "; it must be in [0, inf)");
  }
  return value;
}

std::int64_t length(const char* field, std::int64_t value) {
  if (value < 1) {
    refuse(field, " is ", value, "; it must be 1 or more");
  }
  return value;
}

double fraction(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(std::min(part, whole)) / static_cast<double>(whole);
}

double blend(double from, double to, double share) { return (1 - share) * from + share * to; }

}  // namespace

double Constant::operator()(std::int64_t /*step*/) const { return rate("lr", lr); }

double Linear::operator()(std::int64_t step) const {
  return blend(rate("from", from), rate("to", to), fraction(step - 1, length("steps", steps)));
}

double Cosine::operator()(std::int64_t step) const {
  const double angle = std::numbers::pi * fraction(step - 1, length("steps", steps));
  return blend(rate("from", from), rate("to", to), (1 - std::cos(angle)) / 2);
}

double WarmUp::operator()(std::int64_t step) const {
  if (!then) {
    refuse("a warm-up needs a schedule to follow it: `then` is empty");
  }
  return step <= length("steps", steps) ? fraction(step, steps) * then(1) : then(step - steps);
}

double Sawtooth::operator()(std::int64_t step) const {
  if (rate("low", low) > rate("high", high)) {
    refuse("low is ", low, "; it must not be above high, which is ", high);
  }
  const std::int64_t phase = (step - 1) % length("cycle", cycle) + 1;
  return blend(high, low, fraction(phase, cycle));
}

bool Sawtooth::is_low_point(std::int64_t step) const { return step % length("cycle", cycle) == 0; }

}  // namespace thalweg
