#include <gmock/gmock.h>

#include "devices.hpp"

namespace thalweg::test {
namespace {

using testing::DoubleNear;
using testing::HasSubstr;
using testing::Pointwise;

void expect_rates(const Schedule& schedule, const std::vector<double>& expected) {
  std::vector<double> rates;
  for (std::size_t step = 1; step <= expected.size(); ++step) {
    rates.push_back(schedule(static_cast<std::int64_t>(step)));
  }
  EXPECT_THAT(rates, Pointwise(DoubleNear(1e-15), expected));
}

TEST(Schedules, GiveTheirRates) {
  expect_rates(Constant{0.5}, {0.5, 0.5});
  expect_rates(Linear{.from = 1, .to = 0.2, .steps = 4}, {1, 0.8, 0.6, 0.4, 0.2, 0.2});
  expect_rates(Cosine{.from = 1, .steps = 3}, {1, 0.75, 0.25, 0, 0});
  expect_rates(WarmUp{2, Linear{.from = 1, .steps = 2}}, {0.5, 1, 1, 0.5, 0});
  expect_rates(Sawtooth{.high = 0.1, .low = 0.01, .cycle = 3}, {0.07, 0.04, 0.01, 0.07});
}

TEST(Schedules, NameABadField) {
  EXPECT_THAT(error_of([] { Sawtooth{0.1, 0.01, 0}(1); }), HasSubstr("cycle is 0"));
  EXPECT_THAT(error_of([] { Sawtooth{0.01, 0.1, 3}(1); }), HasSubstr("low is 0.1"));
  EXPECT_THAT(error_of([] { Linear{NAN, 0, 3}(1); }), HasSubstr("from is nan"));
  EXPECT_THAT(error_of([] { WarmUp{3, {}}(1); }), HasSubstr("`then` is empty"));
}

}  // namespace
}  // namespace thalweg::test
