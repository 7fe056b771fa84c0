// Tensors as they really come: any size, layout and overlap.

#include <gmock/gmock.h>

#include <numeric>

#include "devices.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using Floats = std::vector<float>;

THALWEG_ON_DEVICES(Steps);

TEST_P(Steps, MoveEverySizeAtEveryMisalignment) {
  for (const DType dtype : {DType::float64, DType::float32, DType::bfloat16, DType::float16}) {
    constexpr std::int64_t slot = 144;
    const std::int64_t offsets = 16 / size_of(dtype);
    std::vector<double> expected(130 * offsets * slot);
    const Tensor memory(expected, dtype, device());
    const Tensor ones(std::vector<double>(slot, 1), dtype, device());
    const auto part = [&](const Tensor& tensor, std::int64_t first, std::int64_t size) {
      TensorView view = tensor.view();
      view.data = static_cast<char*>(view.data) + first * size_of(dtype);
      view.size = size;
      return view;
    };
    Optimizer optimizer(Sgd{.lr = 0.5});
    for (std::int64_t i = 0; i < 130 * offsets; ++i) {
      const std::int64_t size = i / offsets + 1;
      const std::int64_t first = i * slot + i % offsets;
      optimizer.add(std::to_string(i), part(memory, first, size), part(ones, i % 7, size));
      std::fill_n(expected.begin() + first, size, -0.5);
    }
    optimizer.step();
    EXPECT_EQ(memory.get(), expected) << name_of(dtype);
  }
}

TEST_P(Steps, FollowStridesAndLeaveGapsAlone) {
  const auto weights = array(Floats(12));
  const auto grads = array(Floats{1, 2, 3, 4, 5, 6});
  const auto backwards = array(Floats(3));
  Optimizer optimizer(Sgd{.lr = 1, .momentum = 0.5});
  const Dims shape{2, 3};
  optimizer.add("gaps", weights.view().with_shape(shape, Dims{2, 4}), grads.view());
  optimizer.add("backwards", backwards.view(2, 1).with_shape(Dims{3}, Dims{-1}), grads.view(0, 3));
  optimizer.add("in the gaps", weights.view(1, 1).with_shape(shape, Dims{6, 2}),
                grads.view().with_shape(shape, Dims{1, 0}));
  optimizer.step();
  EXPECT_THAT(weights.get(), ElementsAre(-1, -1, -4, -1, -2, -1, -5, -2, -3, -2, -6, -2));
  EXPECT_THAT(backwards.get(), ElementsAre(-3, -2, -1));
  EXPECT_THAT(optimizer.state("gaps", "momentum_buffer"), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_P(Steps, WithNoMasterWeightsRoundStochasticallyAndWithoutBias) {
  const Tensor weights(std::vector<double>(4000, 1), DType::bfloat16, device());
  const Tensor ones(std::vector<double>(4000, 1), DType::bfloat16, device());
  Optimizer optimizer(Sgd{.lr = 0x1p-10}, {.master_weights = false});
  optimizer.add("w", weights.view(), ones.view());
  for (int step = 0; step < 64; ++step) {
    optimizer.step();
  }
  const std::vector<double> values = weights.get();
  EXPECT_NEAR(std::reduce(values.begin(), values.end()) / 4000, 1 - 0x1p-4, 1e-3);
  EXPECT_NE(std::ranges::min(values), std::ranges::max(values));
}

TEST_P(Steps, CountEachParameterApart) {
  const auto weights = array(Floats(2));
  const auto one = array(Floats{1});
  Optimizer optimizer(Adam{.lr = 0.1});
  optimizer.add("a", weights.view(0, 1), one.view());
  optimizer.add("b", weights.view(1, 1), {});
  optimizer.step();
  optimizer.step();
  optimizer.set_grad("b", one.view());
  optimizer.step();
  EXPECT_THAT(weights.get(), ElementsAre(FloatNear(-0.3F, 1e-6F), FloatNear(-0.1F, 1e-6F)));
}

TEST_P(Steps, TakeOverlappingParametersInTurnAndAverageThemAfterwards) {
  const auto weights = array(Floats(150'000));
  const auto ones = array(Floats(100'000, 1));
  Optimizer optimizer(Sgd{.lr = 0.25});
  optimizer.add("first", weights.view(0, 100'000), ones.view());
  optimizer.add("second", weights.view(50'000, 100'000), ones.view());
  Average& average = optimizer.follow(Swa{});
  optimizer.step();
  Floats expected(150'000, -0.25);
  std::fill_n(expected.begin() + 50'000, 50'000, -0.5);
  EXPECT_EQ(weights.get(), expected);
  average.copy_to("first", ones.view());
  EXPECT_EQ(ones.get(), Floats(expected.begin(), expected.begin() + 100'000));
}

TEST_P(Steps, ReadAGradientThatIsAnEarlierParametersWeight) {
  const auto weights = array(Floats{1, 0});
  Optimizer optimizer(Sgd{.lr = 0.5});
  optimizer.add("its own gradient", weights.view(0, 1), weights.view(0, 1));
  optimizer.add("follower", weights.view(1, 1), weights.view(0, 1));
  optimizer.step();
  EXPECT_THAT(weights.get(), ElementsAre(0.5, -0.25));
}

TEST_P(Steps, ClipAHugeGradientAndSkipABadOne) {
  const auto weights = array(Floats(4));
  auto grads = array(Floats{1, NAN, 1, 1});
  Optimizer optimizer(Sgd{.lr = 1, .momentum = 0.9, .dampening = 0.5}, {.max_grad_norm = 1.0});
  optimizer.add("w", weights.view(), grads.view());
  optimizer.step();
  EXPECT_THAT(weights.get(), Each(0));
  grads.set(Floats(4, 3e38F));
  optimizer.step();
  EXPECT_THAT(weights.get(), Each(FloatNear(-0.5F, 1e-6F)));  // Undampened, since it is still the first step.
  EXPECT_DOUBLE_EQ(optimizer.grad_norm(), 2.0 * 3e38F);
  EXPECT_EQ(optimizer.skipped_steps(), 1);
}

TEST_P(Steps, UnscaleBeforeClippingAndObeyFoundInf) {
  const auto weights = array(Floats(2));
  const auto grads = array(Floats{24, 32});
  auto scalars = array(Floats{8, 1});
  const auto numbers = array(std::vector<double>(3));
  const std::array groups{Group{Sgd{.lr = 1}}};
  Parameter parameter;
  parameter.group = 0;
  parameter.weight = weights.view();
  parameter.grad = grads.view();
  const std::array slots{numbers.view(2, 1)};
  parameter.slots = slots;
  const Control control{.device = device(),
                        .max_grad_norm = 2.5,
                        .grad_scale = {scalars.data(), DType::float32, device()},
                        .found_inf = {scalars.data() + 1, DType::float32, device()},
                        .report = numbers.data()};
  Engine engine;
  engine.prepare(groups, {&parameter, 1});
  engine.step(groups, control);
  scalars.set({8, 0});
  engine.step(groups, control);
  EXPECT_THAT(weights.get(), ElementsAre(FloatNear(-1.5F, 1e-6F), FloatNear(-2, 1e-6F)));
  EXPECT_THAT(numbers.get(), ElementsAre(1, 5, 1));
  EXPECT_THAT(error_of([&] { engine.step(std::array{Group{Sgd{.momentum = 0.9}}}); }),
              HasSubstr("not prepared"));
}

TEST_P(Steps, FlushDecayedMomentsAndLeaveEveryThreadsModeAlone) {
  const auto weights = array(Floats(device().is_cuda() ? 100 : 200'000, 1));
  auto grads = array(weights.get());
  Optimizer optimizer(Adam{.betas = {0.01, 0.01}}, {.execution = {.threads = 2}});
  optimizer.add("w", weights.view(), grads.view());
  optimizer.step();
  grads.set(Floats(grads.view().size));
  for (int i = 0; i < 20; ++i) {
    optimizer.step();
  }
  EXPECT_THAT(optimizer.state("w", "exp_avg"), Each(0));  // Unflushed, it would be 1e-40.
  int flushing = 0;
#pragma omp parallel num_threads(2) reduction(+ : flushing)
  {
    const volatile float small = 1e-30F;
    flushing += small * 1e-10F == 0 ? 1 : 0;
  }
  EXPECT_EQ(flushing, 0);
}

TEST(Engine, RefusesABadTensorByIndexBeforeWriting) {
  Floats weights(6);
  Floats state(6);
  Floats other(7, 1);
  std::array<double, 1> step{};
  std::array<TensorView, 2> slots;
  const Dims shape{2, 3};
  const Dims transposed{3, 2};
  const Dims repeating{0, 1};
  const auto error = [&](const auto& spoil) {
    std::array<Parameter, 2> parameters;
    parameters[0].weight = std::span(other);
    Parameter& p = parameters[1];
    p.group = 0;
    p.weight = TensorView(std::span(weights)).with_shape(shape);
    p.grad = std::span(other).first(6);
    slots = {std::span(step), std::span(state)};
    p.slots = slots;
    spoil(p);
    try {
      Engine().prepare(std::array{Group{Sgd{.momentum = 0.9}}}, parameters);
    } catch (const ParameterError& caught) {
      return std::to_string(caught.index()) + ": " + caught.what();
    }
    return std::string("(nothing was thrown)");
  };
  EXPECT_EQ(error([&](Parameter& p) { p.grad = p.grad.with_shape(transposed); }),
            "1: the gradient has shape (3, 2) but the weight has (2, 3)");
  EXPECT_THAT(error([&](Parameter&) { slots[1] = std::span(other); }),
              HasSubstr("momentum_buffer has shape (7)"));
  EXPECT_THAT(error([&](Parameter&) { slots[1] = std::span(weights); }), HasSubstr("share memory"));
  EXPECT_THAT(error([&](Parameter&) { slots[1].dtype = DType::uint8; }), HasSubstr("it must be float32"));
  EXPECT_THAT(error([&](Parameter& p) { p.quantized = true, slots[1].dtype = DType::int8; }),
              HasSubstr("scales"));
  EXPECT_THAT(error([&](Parameter& p) { p.weight.strides = repeating; }), HasSubstr("one address"));
  EXPECT_THAT(error([](Parameter& p) { p.weight.dtype = DType::bfloat16; }), HasSubstr("remainder"));
  EXPECT_THAT(error([](Parameter& p) { p.weight.read_only = true; }), HasSubstr("read-only"));
  EXPECT_THAT(error([](Parameter& p) { p.weight.dtype = DType::int16; }), HasSubstr("weight is int16"));
  EXPECT_THAT(error([](Parameter& p) { p.grad.data = nullptr; }), HasSubstr("no memory"));
  EXPECT_THAT(error([](Parameter& p) { p.grad.data = static_cast<char*>(p.grad.data) + 1; }),
              HasSubstr("aligned"));
  EXPECT_THAT(error([](Parameter& p) { p.grad.device = Device::cuda(); }), HasSubstr("on cuda:0"));
  EXPECT_THAT(error([&](Parameter&) { slots[0] = {}; }), HasSubstr("step is missing"));
  EXPECT_THAT(error([](Parameter& p) { p.group = 4; }), HasSubstr("group is 4"));
}

}  // namespace
}  // namespace thalweg::test
