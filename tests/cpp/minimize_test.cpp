#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "devices.hpp"
#include "each_rule.hpp"

namespace thalweg::test {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::UnorderedElementsAreArray;

using In = std::span<const double>;
using Out = std::span<double>;

double square(In x, Out gradient) {
  gradient[0] = 2 * x[0];
  return x[0] * x[0];
}

const auto rosenbrock = [](auto x, auto gradient) {
  const auto bend = x[1] - x[0] * x[0];
  gradient[0] = -400 * x[0] * bend - 2 * (1 - x[0]);
  gradient[1] = 200 * bend;
  return 100 * bend * bend + (1 - x[0]) * (1 - x[0]);
};

/// The mean of (x − target)² over a batch. It adds to the gradient, so it needs one that starts at zero.
auto distance_to(std::vector<double> targets) {
  return [targets = std::move(targets)](In x, Out gradient, Batch batch) {
    const auto count = static_cast<double>(batch.size());
    double value = 0;
    for (const std::size_t i : batch) {
      value += (x[0] - targets[i]) * (x[0] - targets[i]) / count;
      gradient[0] += 2 * (x[0] - targets[i]) / count;
    }
    return value;
  };
}

template <class T>
void expect_every_rule_to_find_a_bowl() {
  for (Rule rule : each_rule()) {
    SCOPED_TRACE(name_of(rule));
    const double lr = std::holds_alternative<Adadelta>(rule)  ? 5
                      : std::holds_alternative<Adagrad>(rule) ? 1
                                                              : 0.1;
    std::array<T, 2> x{3, -2};
    const auto bowl = [](std::span<const T> at, std::span<T> gradient) {
      gradient[0] = at[0] - 1;
      gradient[1] = at[1] / 2;
      return (at[0] - 1) * (at[0] - 1) / 2 + at[1] * at[1] / 4;
    };
    const Summary summary =
        minimize(bowl, std::span(x), rule,
                 {.grad_tolerance = 1e-3, .optimizer = {.schedule = Cosine{.from = lr, .steps = 4000}}});
    EXPECT_EQ(summary.stop, Stop::converged);
    EXPECT_EQ(summary.evaluations, summary.steps + 1);
    std::array<T, 2> gradient{};
    EXPECT_EQ(summary.value, bowl(x, gradient));
    EXPECT_NEAR(summary.grad_norm, std::hypot(gradient[0], gradient[1]), 1e-9);
    EXPECT_LE(summary.grad_norm, 1e-3);
  }
}

TEST(Minimize, EveryRuleConvergesInDouble) { expect_every_rule_to_find_a_bowl<double>(); }
TEST(Minimize, EveryRuleConvergesInFloat) { expect_every_rule_to_find_a_bowl<float>(); }

TEST(Minimize, StopsAtTheStepLimitWithThePublishedIterates) {
  const auto after_20 = [](const Rule& rule) {
    std::array x{1.0};
    const Summary summary = minimize(square, std::span(x), rule, {.max_steps = 20});
    EXPECT_EQ(summary.stop, Stop::max_steps);
    EXPECT_EQ(summary.steps, 20);
    EXPECT_EQ(summary.value, x[0] * x[0]);
    return x[0];
  };
  EXPECT_NEAR(after_20(Sgd{.lr = 0.1}), 0.011529215, 1e-9);
  EXPECT_NEAR(after_20(Nag{.lr = 0.1}), -0.035818408, 1e-9);
  EXPECT_NEAR(after_20(Adam{.lr = 0.1, .eps = 0.01}), -0.269705999, 1e-9);
}

TEST(Minimize, FollowsRosenbrocksValley) {
  std::array x{-1.2, 1.0};
  EXPECT_EQ(minimize(rosenbrock, std::span(x), Nag{.lr = 5e-4, .momentum = 0.97}).stop, Stop::converged);
  EXPECT_THAT(x, Each(DoubleNear(1, 1e-5)));
}

TEST(Minimize, TakesNoStepFromAMinimumOrWithNoneAllowed) {
  std::array x{0.0};
  EXPECT_EQ(minimize(square, std::span(x), Adam{}).evaluations, 1);
  x = {3};
  EXPECT_EQ(minimize(square, std::span(x), Adam{}, {.max_steps = 0}).value, 9);
  EXPECT_EQ(x[0], 3);
  EXPECT_EQ(minimize([](In, Out) { return 1.0; }, Out(), Adam{}).stop, Stop::converged);
}

TEST(Minimize, ACallbackStopsAtThePointItSaw) {
  for (const Rule& rule : {Rule(Sgd{.lr = 0.1}), Rule(Nag{.lr = 0.1})}) {
    std::array x{1.0};
    std::vector<std::int64_t> steps;
    double seen = 0;
    const auto callback = [&](const Progress& now) {
      steps.push_back(now.steps);
      seen = x[0];
      EXPECT_EQ(now.value, seen * seen);
      return now.steps == 2;
    };
    const Summary summary = minimize(square, std::span(x), rule, {.callback = callback});
    EXPECT_STREQ(name_of(summary.stop), "callback");
    EXPECT_THAT(steps, ElementsAre(0, 1, 2));
    EXPECT_EQ(x[0], seen);
    EXPECT_EQ(summary.value, seen * seen);
  }
}

TEST(Minimize, DivergenceLeavesTheBestPoint) {
  const auto too_fast_later = [](std::int64_t step) { return step <= 2 ? 0.25 : 100.0; };
  for (const double sign : {1.0, -1.0}) {
    std::array x{1.0};
    const auto objective = [&](In at, Out gradient) {
      gradient[0] = sign * 2 * at[0];
      return sign * at[0] * at[0];
    };
    const Summary summary = minimize(objective, std::span(x), Sgd{.maximize = sign < 0},
                                     {.optimizer = {.schedule = too_fast_later}});
    EXPECT_EQ(summary.stop, Stop::diverged);
    EXPECT_EQ(x[0], 0.25);
    EXPECT_EQ(summary.value, sign * 0.0625);
    EXPECT_EQ(summary.grad_norm, 0.5);
  }
}

TEST(Minimize, AnythingNotFiniteIsDivergence) {
  std::array x{1.0};
  const auto no_gradient = [](In, Out gradient) { return gradient[0] = NAN, 1.0; };
  EXPECT_EQ(minimize(no_gradient, std::span(x), Adam{}, {.optimizer = {.max_grad_norm = 1}}).stop,
            Stop::diverged);
  EXPECT_EQ(minimize([](In, Out) { return INFINITY; }, std::span(x), Adam{}).stop, Stop::diverged);
  const auto blind = [](In, Out gradient) { return gradient[0] = 1e10, 1.0; };
  EXPECT_EQ(minimize(blind, std::span(x), Sgd{.lr = 1e300}).stop, Stop::diverged);
  EXPECT_EQ(x[0], 1);
}

TEST(Minimize, AnExceptionLeavesTheLastIterate) {
  std::array x{1.0};
  int calls = 0;
  const auto failing = [&](In at, Out gradient) {
    return ++calls == 2 ? throw std::domain_error("mine") : square(at, gradient);
  };
  EXPECT_EQ(error_of<std::domain_error>([&] { minimize(failing, std::span(x), Nag{.lr = 0.1}); }), "mine");
  EXPECT_EQ(x[0], 0.8);
}

TEST(Minimize, NamesABadOption) {
  std::array x{1.0};
  const auto error = [&](const auto& objective, const MinimizeOptions& options) {
    return error_of([&] { minimize(objective, std::span(x), Adam{}, options); });
  };
  EXPECT_THAT(error(square, {.max_steps = -1}), HasSubstr("max_steps is -1"));
  EXPECT_THAT(error(square, {.grad_tolerance = NAN}), HasSubstr("grad_tolerance is nan"));
  EXPECT_THAT(error(square, {.batches = Batches{4}}), HasSubstr("must take a batch"));
  EXPECT_THAT(error(distance_to({}), {}), HasSubstr("`batches` must be set"));
  EXPECT_THAT(error(distance_to({}), {.batches = Batches{0}}), HasSubstr("batches.samples is 0"));
  EXPECT_THAT(error(distance_to({}), {.batches = Batches{4, 0}}), HasSubstr("batches.size is 0"));
  EXPECT_EQ(x[0], 1);
}

TEST(MinimizeByMinibatch, EachEpochVisitsEverySampleOnceInASeededOrder) {
  const auto visits = [](const Batches& batches) {
    std::vector<std::size_t> seen;
    std::array x{0.0};
    const auto objective = [&](In, Out gradient, Batch batch) {
      EXPECT_EQ(batch.size(), seen.size() % 10 == 8 ? 2 : 4);
      seen.insert(seen.end(), batch.begin(), batch.end());
      return gradient[0] = 1;
    };
    const Summary summary =
        minimize(objective, std::span(x), Sgd{.lr = 1}, {.max_steps = 6, .batches = batches});
    EXPECT_EQ(summary.evaluations, 6 + 3);
    EXPECT_EQ(x[0], -6);
    return std::array{std::vector(&seen[0], &seen[10]), std::vector(&seen[10], &seen[20])};
  };
  std::vector<std::size_t> all(10);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_THAT(visits({10, 4, false}), Each(all));
  const auto shuffled = visits({10, 4});
  EXPECT_THAT(shuffled, Each(UnorderedElementsAreArray(all)));
  EXPECT_NE(shuffled[0], shuffled[1]);
  EXPECT_EQ(shuffled, visits({10, 4}));
  EXPECT_NE(shuffled, visits({10, 4, true, 1}));
}

TEST(MinimizeByMinibatch, ConvergesToTheMeanAndReportsAllSamples) {
  for (const Rule& rule : {Rule(Sgd{}), Rule(Nag{.momentum = 0.5}), Rule(Adam{})}) {
    std::array x{0.0};
    const Summary summary = minimize(distance_to({1, 2, 3, 4, 5, 9}), std::span(x), rule,
                                     {.grad_tolerance = 1e-3,
                                      .batches = Batches{.samples = 6, .size = 3},
                                      .optimizer = {.schedule = Cosine{.from = 0.1, .steps = 4000}}});
    EXPECT_EQ(summary.stop, Stop::converged);
    EXPECT_NEAR(x[0], 4, 5e-4);
    EXPECT_NEAR(summary.value, 40.0 / 6, 1e-6);
  }
}

TEST(MinimizeByMinibatch, NeitherAFlatBatchNorACycleIsConvergence) {
  std::array x{1.0};  // It hops between the targets, and the first batch has no gradient.
  const Summary summary = minimize(distance_to({1, -1, 1}), std::span(x), Sgd{.lr = 0.5},
                                   {.max_steps = 30, .batches = Batches{3, 1, false}});
  EXPECT_EQ(summary.stop, Stop::max_steps);
  EXPECT_NEAR(summary.grad_norm, 4.0 / 3, 1e-15);
  EXPECT_NEAR(summary.value, 4.0 / 3, 1e-15);
}

TEST(MinimizeByMinibatch, DivergenceLeavesTheStartOfTheBestEpoch) {
  std::array x{1.0};
  const auto too_fast_later = [](std::int64_t step) { return step <= 4 ? 0.25 : 100.0; };
  const Summary summary = minimize(distance_to({0, 0}), std::span(x), Sgd{},
                                   {.batches = Batches{2, 1}, .optimizer = {.schedule = too_fast_later}});
  EXPECT_EQ(summary.stop, Stop::diverged);
  EXPECT_EQ(x[0], 0.25);
  EXPECT_EQ(summary.value, 0.0625);
}

TEST(MinimizeByMinibatch, ACallbackStopsMidEpoch) {
  std::array x{1.0};
  const Summary summary =
      minimize(distance_to({0, 0}), std::span(x), Sgd{.lr = 0.25},
               {.batches = Batches{2, 1}, .callback = [](const Progress& now) { return now.steps == 3; }});
  EXPECT_EQ(summary.stop, Stop::callback);
  EXPECT_EQ(x[0], 0.125);
}

template <class T>
void expect_the_checker_to_tell_right_from_wrong(T error) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::vector<T> x = seed == 0 ? std::vector<T>{1, 1} : normal<T>(2, seed, seed % 2 == 0 ? 1 : 100);
    const std::vector<T> before = x;
    EXPECT_TRUE(check_gradient(rosenbrock, std::span(x)).ok) << x[0] << ", " << x[1];
    EXPECT_TRUE(same_bits(x, before));
  }
  std::array<T, 2> x{T(-1.2), 1};
  const auto wrong = [&](auto at, auto gradient) {
    const T value = rosenbrock(at, gradient);
    gradient[1] *= 1 + error;
    return value;
  };
  const GradientCheck check = check_gradient(wrong, std::span(x));
  EXPECT_FALSE(check.ok);
  EXPECT_EQ(check.index, 1);
  EXPECT_NEAR(check.numeric, -88, 88 * error / 10);
  EXPECT_NEAR(check.analytic, -88 * (1 + error), 1e-4);
}

TEST(CheckGradient, FindsAnErrorOfOneIn10000InDouble) { expect_the_checker_to_tell_right_from_wrong(1e-4); }
TEST(CheckGradient, FindsAnErrorOfOnePercentInFloat) { expect_the_checker_to_tell_right_from_wrong(1e-2F); }

TEST(CheckGradient, FailsOnNanAndRestoresAfterAnException) {
  std::array x{1.0};
  EXPECT_FALSE(check_gradient([](In, Out gradient) { return gradient[0] = NAN, 1.0; }, std::span(x)).ok);
  EXPECT_FALSE(check_gradient([](In, Out) { return NAN; }, std::span(x)).ok);
  EXPECT_TRUE(check_gradient([](In, Out) { return 0.0; }, std::span(x)).ok);
  const auto failing = [](In at, Out) { return at[0] != 1 ? throw std::domain_error("mine") : 0.0; };
  EXPECT_EQ(error_of<std::domain_error>([&] { return check_gradient(failing, std::span(x)); }), "mine");
  EXPECT_EQ(x[0], 1);
}

}  // namespace
}  // namespace thalweg::test
