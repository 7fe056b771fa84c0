#include <gmock/gmock.h>

#include <numeric>

#include "devices.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Doubles = std::vector<double>;

double value_of(Average& average, Device device) {
  const Array out(Doubles(1), device);
  average.copy_to("w", out.view());
  return out.get()[0];
}

THALWEG_ON_DEVICES(Averages);

TEST_P(Averages, AgreeInThePassAndByHand) {
  const auto weights = array(Doubles{0});
  const auto grads = array(Doubles{-1});
  Optimizer optimizer(Sgd{.lr = 1});
  optimizer.add("w", weights.view(), grads.view());
  Average& swa = optimizer.follow(Swa{.start = 2, .every = 3, .on_cpu = true});
  Average& ema = optimizer.follow(Ema{.decay = 0.5, .every = 4, .warmup = false});
  Average by_hand(Swa{.start = 2, .every = 3});
  by_hand.add("w", weights.view());
  ema.update();
  while (optimizer.steps() < 12) {
    optimizer.step();
    by_hand.update();
  }
  EXPECT_EQ(value_of(swa, device()), (5 + 8 + 11) / 3);
  EXPECT_EQ(value_of(by_hand, device()), (5 + 8 + 11) / 3);
  EXPECT_EQ(value_of(ema, device()), 0.0 / 8 + 4.0 / 8 + 8.0 / 4 + 12.0 / 2);
  EXPECT_EQ(ema.samples(), 4);
}

TEST_P(Averages, WarmUpOrFollowThePowerProfile) {
  const auto weights = array(Doubles{0});
  const auto grads = array(Doubles{-1});
  Optimizer optimizer(Sgd{.lr = 1});
  optimizer.add("w", weights.view(), grads.view());
  Average& warm = optimizer.follow(Ema{.decay = 0.3});
  Average& power = optimizer.follow(Ema{.sigma_rel = 0.1});
  double expected = 0;
  double by_power = 0;
  for (const double decay : {0.0, 2.0 / 11, 3.0 / 12, 0.3, 0.3}) {
    optimizer.step();
    const auto step = static_cast<double>(optimizer.steps());
    expected = decay * expected + (1 - decay) * step;
    by_power += step * (std::pow(step / 5, 7.9372) - std::pow((step - 1) / 5, 7.9372));
  }
  EXPECT_NEAR(value_of(warm, device()), expected, 1e-12);
  EXPECT_NEAR(value_of(power, device()), by_power, 1e-4);
}

TEST(PowerProfile, HasThePapersExponents) {
  EXPECT_NEAR(power_exponent(0.05), 16.97, 0.005);
  EXPECT_NEAR(power_exponent(0.10), 6.94, 0.005);
  EXPECT_EQ(power_exponent(0.2887), 0);
  EXPECT_THAT(error_of([] { return Average(Ema{.sigma_rel = 0.3}); }), HasSubstr("sigma_rel is 0.3"));
  EXPECT_THAT(error_of([] { return Average(Ema{.decay = 0.9, .sigma_rel = 0.1}); }),
              HasSubstr("one of them"));
}

TEST(PowerProfile, IsRebuiltFromSnapshotsOfOtherLengthsEvenWithARepeat) {
  std::array weight{0.0};
  const std::array widths{0.05, 0.10, 0.15};
  std::vector<Average> averages;
  for (const double width : widths) {
    averages.emplace_back(Ema{.sigma_rel = width}).add("w", std::span(weight));
  }
  std::vector<Snapshot> snapshots;
  Doubles values;
  for (int step = 1; step <= 2000; ++step) {
    weight[0] = std::sqrt(step) + std::sin(step / 100.0);
    for (std::size_t i = 0; i < widths.size(); ++i) {
      averages[i].update();
      if (step % 100 == 0 && i < 2) {
        snapshots.push_back({static_cast<double>(step), widths[i]});
        values.push_back(value_of(averages[i], {}));
      }
    }
  }
  snapshots.push_back(snapshots[30]);
  values.push_back(values[30]);
  const PostHoc fit = post_hoc(snapshots, 0.15);
  const double wanted = value_of(averages[2], {});
  EXPECT_NEAR(std::inner_product(values.begin(), values.end(), fit.coefficients.begin(), 0.0), wanted,
              0.005 * std::abs(wanted - value_of(averages[1], {})));
  EXPECT_LT(fit.error, 0.02);
  EXPECT_GT(post_hoc(std::span(snapshots).first(1), 0.15).error, 0.5);
}

TEST_P(Averages, OfSixteenBitWeightsMove) {
  Tensor weights({1}, DType::bfloat16, device());
  Average ema(Ema{.decay = 0.999, .warmup = false});
  ema.add("w", weights.view());
  ema.update();
  weights.set({2});
  const int updates = device().is_cuda() ? 50 : 1000;
  for (int i = 0; i < updates; ++i) {
    ema.update();
  }
  EXPECT_NEAR(value_of(ema, device()), 2 - std::pow(0.999, updates), 1e-5);
}

TEST_P(Averages, TakeTheFullPrecisionWeightAlsoWhenItSitsOut) {
  const Tensor weights({1}, DType::bfloat16, device());
  const Tensor grads({1}, DType::float32, device());
  Optimizer optimizer(Sgd{.lr = 0x1p-12});
  optimizer.add("w", weights.view(), grads.view());
  Average& swa = optimizer.follow(Swa{});
  optimizer.step();
  optimizer.set_grad("w", {});
  optimizer.step();
  swa.update();
  EXPECT_THAT(weights.get(), ElementsAre(1));
  EXPECT_EQ(value_of(swa, device()), 1 - 0x1p-12);
}

TEST_P(Averages, StayOnLowPointsAfterASkippedStep) {
  auto weights = array(Doubles{0});
  auto grads = array(Doubles{0});
  const Sawtooth schedule{0.1, 0.01, 3};
  Optimizer optimizer(Sgd{}, {.max_grad_norm = 1.0, .schedule = schedule});
  optimizer.add("w", weights.view(), grads.view());
  Average& swa = optimizer.follow(Swa{.at = schedule});
  for (int step = 1; step <= 10; ++step) {
    weights.set({static_cast<double>(step * step)});
    grads.set({step == 2 || step == 6 ? NAN : 0});
    optimizer.step();
  }
  EXPECT_EQ(value_of(swa, device()), (3 * 3 + 9 * 9) / 2);
}

TEST_P(Averages, AreAppliedAndThenUndoneEvenByAnException) {
  const auto weights = array(Doubles{0});
  const auto grads = array(Doubles{-1});
  Optimizer optimizer(Sgd{.lr = 1});
  optimizer.add("w", weights.view(), grads.view());
  Average& swa = optimizer.follow(Swa{});
  EXPECT_THAT(error_of([&] { swa.applied([] {}); }), HasSubstr("no sample"));
  optimizer.step();
  optimizer.step();
  const auto step_inside = [&] {
    EXPECT_THAT(weights.get(), ElementsAre(1.5));
    optimizer.step();
  };
  EXPECT_THAT(error_of([&] { swa.applied(step_inside); }), HasSubstr("while an average is applied"));
  EXPECT_THAT(weights.get(), ElementsAre(2));
}

TEST(AverageOptions, AreChecked) {
  EXPECT_THAT(error_of([] { return Average(Ema{.decay = NAN}); }), HasSubstr("decay is nan"));
  EXPECT_THAT(error_of([] { return Average(Swa{.every = 0}); }), HasSubstr("every is 0"));
  EXPECT_THAT(error_of([] {
                return Average(Swa{.every = 2, .at = Sawtooth{1, 0, 3}});
              }),
              HasSubstr("every is 2"));
}

}  // namespace
}  // namespace thalweg::test
