// The table of state, the kept plan, and a step in parts.

#include <gmock/gmock.h>

#include "devices.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;
using Doubles = std::vector<double>;

TEST(Slots, ListEachKeyWithItsDtype) {
  const auto listed = [](const Rule& rule, Storage storage) {
    std::string text;
    for (const Slot& slot : slots_of(rule, storage)) {
      text += slot.needed ? slot.key() + " " + name_of(slot.dtype()) + ", " : "";
    }
    return text;
  };
  EXPECT_EQ(listed(Sgd{}, {}), "");
  EXPECT_EQ(listed(Sgd{}, {DType::float16}), "step float64, remainder int16, ");
  EXPECT_EQ(listed(Nadam{}, {DType::bfloat16, true}),
            "step float64, mu_product float64, remainder int8, exp_avg_codes int8, exp_avg_scales float32, "
            "exp_avg_sq_codes uint8, exp_avg_sq_scales float32, ");
}

/// Three parameters of one element each, under gradient descent.
struct Three {
  Array<double> weights, grads, averages, counts;
  std::array<TensorView, 3> accumulators;
  std::array<Parameter, 3> parameters;
  std::array<Group, 2> groups{Group{Sgd{.lr = 1}}, Group{Sgd{.lr = 10}}};
  std::array<Sampling, 1> samplings;
  Control control;
  Engine engine;

  explicit Three(Device device)
      : weights(Doubles(3), device),
        grads({2, 3, 6}, device),
        averages(Doubles(3), device),
        counts(Doubles(2), device) {
    for (std::size_t i = 0; i < 3; ++i) {
      accumulators[i] = averages.view(i, 1);
      parameters[i].id = i;
      parameters[i].group = i == 2 ? 1 : 0;
      parameters[i].weight = weights.view(i, 1);
      parameters[i].grad = grads.view(i, 1);
      parameters[i].averages = {&accumulators[i], 1};
    }
    samplings[0].counts = counts.data();
    control.device = device;
    control.averages = samplings;
  }

  void prepare() { engine.prepare(groups, parameters); }
  void begin() {
    prepare();
    engine.begin(groups, control);
  }
  void apply(std::size_t first, std::size_t count = 1) {
    engine.apply(groups, std::span(parameters).subspan(first, count));
  }
  void step() {
    prepare();
    engine.step(groups, control);
  }
};

THALWEG_ON_DEVICES(Engines);

TEST_P(Engines, AStepInPiecesHasOneNormAndOneSample) {
  Three three(device());
  three.control.max_grad_norm = 3.5;
  three.begin();
  three.apply(2);
  EXPECT_THAT(three.weights.get(), Pointwise(DoubleNear(1e-5), {0, 0, -30}));
  EXPECT_TRUE(three.engine.has_stepped(2) && !three.engine.has_stepped(0));
  EXPECT_THAT(error_of([&] { three.apply(0, 3); }), HasSubstr("stepped already"));
  three.apply(0);
  EXPECT_THAT(three.counts.get(), ElementsAre(0, 0));
  three.engine.end(three.groups);
  EXPECT_THAT(three.weights.get(), Pointwise(DoubleNear(1e-5), {-1.0, -1.5, -30.0}));
  EXPECT_EQ(three.averages.get(), three.weights.get());
  EXPECT_THAT(three.counts.get(), ElementsAre(1, 1));
  EXPECT_THAT(error_of([&] { three.engine.end(three.groups); }), HasSubstr("no step has begun"));
  three.step();
  EXPECT_THAT(three.weights.get(), Pointwise(DoubleNear(1e-4), {-2, -3, -60}));
}

TEST_P(Engines, TheNormOfLateGradientsIsSummedAsTheyCome) {
  Three three(device());
  const auto report = array(Doubles(2));
  three.control.report = static_cast<double*>(report.view().data);
  three.control.late_norm = true;
  for (int step = 1; step <= 2; ++step) {
    three.engine.prepare({}, std::vector<Parameter>(3));
    three.engine.begin({}, three.control);
    three.apply(2);
    three.apply(0);
    three.prepare();
    three.engine.end(three.groups);
    EXPECT_THAT(three.weights.get(), ElementsAre(-2 * step, -3 * step, -60 * step));
    EXPECT_THAT(report.get(), ElementsAre(0, 7));
  }
}

TEST_P(Engines, ACommittedUpdateIsNotClippedAndAMissingOneIsNotStepped) {
  Three three(device());
  const auto update = array(Doubles{5});
  three.groups[0].takes_updates = true;
  three.control.max_grad_norm = 3.5;
  three.begin();
  three.apply(0, 3);
  EXPECT_THAT(three.weights.get(), Pointwise(DoubleNear(1e-5), {0, 0, -30}));
  three.parameters[1].grad = update.view();
  three.engine.commit(three.groups, std::span(three.parameters).subspan(1, 1), 2);
  three.engine.end(three.groups);
  EXPECT_THAT(three.weights.get(), Pointwise(DoubleNear(1e-5), {0, -10, -30}));
  EXPECT_EQ(three.averages.get(), three.weights.get());
}

TEST_P(Engines, AnAliasedWeightIsAveragedAfterAllItsPieces) {
  Three three(device());
  three.parameters[1].weight = three.parameters[0].weight;
  three.begin();
  three.apply(0);
  three.apply(1);
  three.engine.end(three.groups);
  EXPECT_THAT(three.averages.get(), ElementsAre(-5, -5, -60));
}

TEST_P(Engines, AnAbandonedStepIsNotCounted) {
  Three three(device());
  three.begin();
  three.apply(0);
  three.engine.abandon();
  EXPECT_THAT(error_of([&] { three.apply(1); }), HasSubstr("no step has begun"));
  three.step();
  EXPECT_THAT(three.averages.get(), ElementsAre(-4, -3, -60));
  EXPECT_THAT(three.counts.get(), ElementsAre(1, 1));
}

TEST_P(Engines, TheKeptPlanSeesAGradientMoveAndComeToOverlap) {
  Three three(device());
  three.step();
  three.parameters[0].grad = three.grads.view(2, 1);
  three.step();
  EXPECT_THAT(three.weights.get(), ElementsAre(-8, -6, -120));
  three.parameters[1].grad = three.weights.view(0, 1);  // It must now wait for parameter 0.
  three.step();
  EXPECT_THAT(three.weights.get(), ElementsAre(-14, 8, -180));
  three.parameters[2].grad.data = nullptr;
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(error_of([&] { three.prepare(); }), HasSubstr("no memory"));
  }
  EXPECT_THAT(error_of([&] { three.engine.step(three.groups, three.control); }), HasSubstr("not prepared"));
}

TEST_P(Engines, AHundredSkippedStepsInARowNameTheParameter) {
  const auto weights = array(Doubles(2));
  const auto grads = array(Doubles{1, INFINITY});
  Optimizer optimizer(Sgd{}, {.max_grad_norm = 1});
  optimizer.add("good", weights.view(0, 1), grads.view(0, 1));
  optimizer.add("bad", weights.view(1, 1), grads.view(1, 1));
  const auto train = [&](int steps) {
    for (int i = 0; i < steps; ++i) {
      optimizer.step();
      static_cast<void>(weights.get());  // A GPU's count is read with no wait.
    }
  };
  train(StalledError::limit - 1);
  EXPECT_THAT(error_of<std::runtime_error>([&] { train(2); }),
              HasSubstr("\"bad\": its gradient is not finite"));
}

}  // namespace
}  // namespace thalweg::test
