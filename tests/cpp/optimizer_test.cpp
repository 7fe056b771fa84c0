#include <gmock/gmock.h>

#include <numeric>

#include "devices.hpp"

namespace thalweg::test {
namespace {

using testing::AllOf;
using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

THALWEG_ON_DEVICES(Optimizers);

TEST_P(Optimizers, GroupsKeepTheirOwnRuleAndSchedule) {
  const auto weight = array<double>({0, 0, 0});
  const auto grad = array<double>({2});
  Optimizer optimizer(Sgd{}, {.schedule = Linear{.from = 1, .steps = 4}});
  optimizer.add("scheduled", weight.view(0, 1), grad.view());
  optimizer.add("adam", weight.view(1, 1), grad.view(), optimizer.add_group(Adam{.lr = 0.1, .eps = 0}));
  optimizer.add("cyclic", weight.view(2, 1), grad.view(),
                optimizer.add_group(Sgd{}, {.schedule = Sawtooth{0.1, 0.01, 3}}));
  optimizer.step();
  optimizer.step();
  optimizer.set_lr(0.5, 1);
  optimizer.step();
  EXPECT_THAT(weight.get(), ElementsAre(-4.5, DoubleNear(-0.7, 1e-12), DoubleNear(-0.24, 1e-12)));
  EXPECT_EQ(optimizer.lr(0), 0.5);
  EXPECT_EQ(optimizer.steps(), 3);
}

TEST_P(Optimizers, ClipsAllGroupsTogetherAndASkippedStepAdvancesTheSchedule) {
  const auto weight = array<double>({0, 0});
  auto grad = array<double>({NAN, 4});
  Optimizer optimizer(Sgd{}, {.max_grad_norm = 1, .schedule = Linear{.from = 1, .steps = 2}});
  optimizer.add("a", weight.view(0, 1), grad.view(0, 1));
  optimizer.add("b", weight.view(1, 1), grad.view(1, 1), optimizer.add_group(Sgd{.lr = 1}));
  optimizer.step();
  grad.set({3, 4});
  optimizer.step();
  EXPECT_THAT(weight.get(), ElementsAre(DoubleNear(-0.3, 1e-6), DoubleNear(-0.8, 1e-6)));
  EXPECT_EQ(optimizer.grad_norm(), 5);
  EXPECT_EQ(optimizer.skipped_steps(), 1);
}

TEST_P(Optimizers, AParameterSitsOutUntilItHasAGradient) {
  const auto weight = array<double>({0, 0});
  const auto grad = array<double>({1});
  Optimizer optimizer(Adam{.lr = 0.1, .eps = 0});
  optimizer.add("a", weight.view(0, 1), grad.view());
  optimizer.add("b", weight.view(1, 1), {});
  optimizer.step();
  optimizer.step();
  optimizer.step([&] { optimizer.set_grad("b", grad.view()); });
  optimizer.set_grad("a", {});
  optimizer.step();
  EXPECT_THAT(weight.get(), ElementsAre(DoubleNear(-0.3, 1e-12), DoubleNear(-0.2, 1e-12)));
  EXPECT_THAT(optimizer.state("b", "step"), ElementsAre(2));
}

TEST_P(Optimizers, StateStartsAtItsInitialValueInEveryFormat) {
  const auto weight = array(std::vector<float>(8192));
  Optimizer optimizer(Adagrad{.initial_accumulator_value = 0.5});
  optimizer.add("plain", weight.view(0, 3), {});
  optimizer.add("empty", weight.view(3, 0), {});
  optimizer.add("narrow", weight.view(4096, 4096).with_shape(Dims{64, 64}), {},
                optimizer.add_group(optimizer.rule(), {.state_bits = 8}));
  EXPECT_THAT(optimizer.state("plain", "sum"), ElementsAre(0.5, 0.5, 0.5));
  EXPECT_THAT(optimizer.state("narrow", "sum"), AllOf(testing::SizeIs(4096), Each(0.5)));
}

TEST_P(Optimizers, LookAheadRestoresEveryBitIfTheClosureThrows) {
  auto weight = array<float>({0, 0, 0});
  const auto grad = array<float>({1, 1, 1});
  Optimizer optimizer(Nag{.lr = 0.5, .momentum = 0.5});
  optimizer.add("w", weight.view(), grad.view());
  optimizer.step([] {});
  const std::vector<float> before{-0.0F, 1e-42F, 1};
  weight.set(before);
  const auto failing = [&] {
    EXPECT_THAT(weight.get(), ElementsAre(-0.25, -0.25, 0.75));
    throw std::domain_error("mine");
  };
  EXPECT_EQ(error_of<std::domain_error>([&] { optimizer.step(failing); }), "mine");
  EXPECT_TRUE(same_bits(weight.get(), before));
  EXPECT_EQ(optimizer.steps(), 1);
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("pass step() a closure"));
}

TEST(OptimizerErrors, NameTheField) {
  EXPECT_THAT(error_of([] { Optimizer(Adam{.betas = {0.9, 1}}); }), HasSubstr("betas[1] is 1"));
  EXPECT_THAT(error_of([] { Optimizer(Sgd{.lr = NAN}); }), HasSubstr("lr is nan"));
  EXPECT_THAT(error_of([] { Optimizer(Sgd{}, {.max_grad_norm = 0}); }), HasSubstr("max_grad_norm is 0"));
  EXPECT_THAT(error_of([] { Optimizer(Sgd{}, {.state_bits = 16}); }), HasSubstr("state_bits is 16"));
  EXPECT_THAT(error_of([] { Optimizer(Sgd{}).follow(Ema{.decay = 2}); }), HasSubstr("decay is 2"));
  EXPECT_THAT(error_of([] { Optimizer(Sgd{}).set_lr(-1); }), HasSubstr("lr is -1"));
  EXPECT_THAT(error_of([] { Optimizer(Sgd{}).set_lr(1, 1); }), HasSubstr("group is 1"));
  EXPECT_THAT(error_of([] { Optimizer(Sgd{}, {.schedule = Constant{1}}).set_lr(1); }), HasSubstr("schedule"));
  EXPECT_THAT(error_of([] { Optimizer(Sgd{}).step(); }), HasSubstr("call add() first"));
}

class RefusedCalls : public testing::Test {
 protected:
  void SetUp() override { optimizer.add("w", std::span(weight), std::span(grad)); }

  /// Whatever was refused, the optimizer still takes its first step.
  void TearDown() override {
    optimizer.step();
    EXPECT_THAT(weight, Each(-1));
    EXPECT_EQ(optimizer.steps(), 1);
  }

  std::array<double, 2> weight{};
  std::array<double, 2> other{};
  const std::array<double, 2> grad{1, 1};
  Optimizer optimizer{Sgd{.lr = 1}};
};

TEST_F(RefusedCalls, NameTheParameter) {
  const auto add = [&](const char* name, const TensorView& w, const TensorView& g, std::size_t group = 0) {
    return error_of([&] { optimizer.add(name, w, g, group); });
  };
  std::array<std::int8_t, 2> bytes{};
  EXPECT_EQ(add("w", std::span(other), std::span(grad)), "parameter \"w\": that name is taken");
  EXPECT_EQ(add("v", std::span(other), std::span(grad).first(1)),
            "parameter \"v\": the gradient has shape () but the weight has (2)");
  EXPECT_EQ(add("v", std::span(grad), std::span(other)), "parameter \"v\": the weight is read-only");
  EXPECT_THAT(add("v", std::span(bytes), std::span(grad)), HasSubstr("\"v\": the weight is int8"));
  EXPECT_THAT(add("v", std::span(other), std::span(grad), 3), HasSubstr("\"v\": group is 3"));
  EXPECT_THAT(error_of([&] { optimizer.set_grad("w", std::span(bytes)); }), HasSubstr("gradient is int8"));
  EXPECT_THAT(error_of([&] { optimizer.set_grad("v", {}); }), HasSubstr("no parameter \"v\""));
  EXPECT_THAT(error_of([&] { return optimizer.state("w", "sum"); }), HasSubstr("no state \"sum\""));
}

TEST_F(RefusedCalls, ARuleCannotChangeItsState) {
  EXPECT_THAT(error_of([&] { optimizer.set_rule(Sgd{.momentum = 0.9}); }), HasSubstr("other state"));
  EXPECT_THAT(error_of([&] { optimizer.set_rule(Adam{}); }), HasSubstr("other state"));
}

TEST_F(RefusedCalls, AClosureCannotReshapeOrSaveItsOptimizer) {
  for (const auto& closure : std::vector<std::function<void()>>{
           [&] { optimizer.add("v", std::span(other), {}); }, [&] { optimizer.set_rule(Sgd{}); },
           [&] { optimizer.step(); }, [&] { optimizer.load("unused"); }}) {
    EXPECT_THAT(error_of([&] { optimizer.step(closure); }), HasSubstr("inside a step's closure"));
  }
}

TEST_F(RefusedCalls, ABadScheduleIsCaughtBeforeTheStep) {
  double rate = NAN;
  optimizer.add_group(Sgd{}, {.schedule = [&](std::int64_t) { return rate; }});
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("group 1 gives lr nan for step 1"));
  optimizer = Optimizer(Sgd{.lr = 1});
  SetUp();
}

THALWEG_ON_DEVICES(Accumulating);

TEST_P(Accumulating, SumsGradientsIn8BitsUntilTheStep) {
  const Dims shape{41, 100};
  const std::vector<float> values = normal(4100, 1);
  const Array<float> grad(values, device());
  for (const int bits : {32, 8}) {
    const Array<float> weight(std::vector<float>(values.size()), device());
    Optimizer optimizer(Sgd{.lr = 0.125}, {.max_grad_norm = 1e9, .grad_bits = bits});
    optimizer.add("w", weight.view().with_shape(shape), {});
    for (int micro_batch = 0; micro_batch < 16; ++micro_batch) {
      optimizer.accumulate("w", grad.view().with_shape(shape));
      if (micro_batch % 8 == 7) {
        optimizer.step();
      }
    }
    optimizer.step();  // It has no gradient now.
    const std::vector<float> moved = weight.get();
    const double along = std::inner_product(moved.begin(), moved.end(), values.begin(), 0.0);
    EXPECT_NEAR(along / std::inner_product(values.begin(), values.end(), values.begin(), 0.0), -2,
                bits == 8 ? 0.01 : 1e-6);
  }
}

}  // namespace
}  // namespace thalweg::test
