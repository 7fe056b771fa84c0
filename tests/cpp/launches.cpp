// What the CUDA back end asks of the driver, which only the mock driver can show.

#include <gmock/gmock.h>

#include "devices.hpp"
#include "mock_driver.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

using testing::Each;
using testing::FloatNear;
using Floats = std::vector<float>;

using namespace mock_driver;

constexpr Device gpu = Device::cuda();

/// Captures a step, and returns the call that replays it.
auto capture(Optimizer& optimizer) {
  const std::int64_t first = mock_driver_captured();
  mock_driver_begin_capture();
  optimizer.step();
  mock_driver_end_capture();
  return [first, end = mock_driver_captured()] { EXPECT_STREQ(mock_driver_replay(first, end), nullptr); };
}

class MockDriver : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda_device_count() == 0) {
      ASSERT_EQ(std::getenv("CI"), nullptr) << "there is no NVRTC, so every CUDA test would be skipped";
      GTEST_SKIP() << "no NVRTC";
    }
  }
  void TearDown() override { mock_driver_order(Order::warps_together); }
};

TEST_F(MockDriver, LaunchesDoNotDependOnGroupsAndAWarmStepNeitherWaitsNorAllocates) {
  std::vector<std::int64_t> launches;
  for (const bool apart : {false, true}) {
    const Array weights(Floats(465), gpu);
    const Array grads(Floats(465, 1), gpu);
    Optimizer optimizer(AdamW{.lr = 1}, {.max_grad_norm = 100.0});
    for (std::size_t i = 0; i < 465; ++i) {
      const std::size_t group = apart ? optimizer.add_group(AdamW{.lr = 1, .amsgrad = i % 2 == 0}) : 0;
      optimizer.add(std::to_string(i), weights.view(i, 1), grads.view(i, 1), group);
    }
    optimizer.follow(Ema{});
    optimizer.step();
    mock_driver_counts();
    optimizer.step();
    const Counts counts = mock_driver_counts();
    launches.push_back(counts.launches);
    EXPECT_EQ(std::tuple(counts.passes, counts.waits, counts.allocations), std::tuple(apart ? 2 : 1, 0, 0));
    EXPECT_THAT(weights.get(), Each(FloatNear(-1.99F, 1e-5F)));
  }
  EXPECT_EQ(launches[0] + 1, launches[1]);  // AMSGrad has a pass of its own.
  EXPECT_LE(launches[0], 11);
}

TEST_F(MockDriver, TheOrderOfBlocksAndThreadsChangesNothing) {
  for (const Precision storage : {Precision{DType::float32, 32}, Precision{DType::bfloat16, 8}}) {
    const auto expected = trial(Nadam{}, storage, {});
    for (const Order order : {Order::one_by_one, Order::one_by_one_backwards}) {
      mock_driver_order(order);
      EXPECT_TRUE(same_bits(trial(Nadam{}, storage, gpu), expected));
    }
  }
}

TEST_F(MockDriver, TheOrderOfBlocksAndThreadsChangesNoSum) {
  for (const Rule& rule : {Rule(Adafactor{}), Rule(Prodigy{})}) {
    const auto run = [&](Order order) {
      mock_driver_order(order);
      return trial(rule, {DType::float32, 32}, gpu, 0, false);
    };
    EXPECT_TRUE(same_bits(run(Order::one_by_one_backwards), run(Order::warps_together)));
  }
}

TEST_F(MockDriver, SeesAnAccessPastTheEndAndOneToAnotherDevice) {
  const auto error = [](std::int64_t size, Device grad_device) {
    const Array weights(Floats(100), gpu);
    const Array grads(Floats(200), grad_device);
    Optimizer optimizer(Sgd{});
    optimizer.add("w", weights.view(0, size), TensorView(std::span(grads.data(), size), gpu));
    return error_of<std::runtime_error>([&] { optimizer.step(); });
  };
  EXPECT_EQ(error(100, gpu), "(nothing was thrown)");
  EXPECT_THAT(error(101, gpu), testing::HasSubstr("out of bounds"));
  EXPECT_THAT(error(100, Device::cuda(1)), testing::HasSubstr("to another device"));
}

TEST_F(MockDriver, AStepTakesTheCallersStreamAndAllocator) {
  int stream = 0;
  std::int64_t alive = 0;
  const auto allocate = [&](int device, std::size_t bytes) {
    auto* memory = new Array(std::vector<std::uint8_t>(bytes), Device::cuda(device));
    ++alive;
    return std::shared_ptr<void>(memory->data(), [&alive, memory](void*) { delete memory, --alive; });
  };
  {
    const Array weights(Floats(100), gpu);
    Optimizer optimizer(Sgd{}, {.execution = {.stream = [&](int) { return &stream; }, .allocate = allocate}});
    optimizer.add("w", weights.view(), weights.view());
    optimizer.step();
    EXPECT_EQ(mock_driver_counts().last_stream, &stream);
    EXPECT_GT(alive, 0);
  }
  EXPECT_EQ(alive, 0);
}

TEST_F(MockDriver, AKernelThatIsNewInACaptureIsCompiledThere) {
  const Array weights(Floats(100), gpu);
  const Array grads(Floats(101, 1), gpu);
  Optimizer optimizer(Adadelta{.lr = 0.5, .rho = 0, .eps = 1e30});
  optimizer.add("w", weights.view(), grads.view(0, 100));
  optimizer.step();
  optimizer.set_grad("w", grads.view(1, 100));  // Unaligned.
  const auto replay = capture(optimizer);
  EXPECT_THAT(weights.get(), Each(-0.5));
  replay();
  EXPECT_THAT(weights.get(), Each(-1));
}

TEST_F(MockDriver, AReplayedGraphEqualsEagerSteps) {
  const auto run = [](bool captured) {
    const Tensor weights(normal<double>(5000, 0), DType::bfloat16, gpu);
    Array lr(Floats{0.1F}, gpu);
    Array warm_up(normal(5000, 1), gpu);
    Array grads(Floats(5000), gpu);
    Optimizer optimizer(Nadam{},
                        {.max_grad_norm = 1.0, .state_bits = 8, .lr = {lr.data(), DType::float32, gpu}});
    optimizer.add("w", weights.view().with_shape(Dims{50, 100}), warm_up.view());
    Average& average = optimizer.follow(Swa{.every = 2});
    optimizer.step();
    optimizer.set_grad("w", grads.view());
    std::function<void()> take_step = [&] { optimizer.step(); };
    if (captured) {
      take_step = capture(optimizer);
      optimizer.set_grad("w", warm_up.view());  // The graph must not depend on what the host holds now.
    }
    for (unsigned step = 0; step < 4; ++step) {
      lr.set({0.1F / static_cast<float>(step + 2)});
      grads.set(step == 1 ? Floats(5000, NAN) : normal(5000, step + 2));
      take_step();
    }
    average.copy_to("w", grads.view());
    return std::tuple(weights.get(), grads.get(), optimizer.state("w", "exp_avg_sq"),
                      optimizer.skipped_steps());
  };
  EXPECT_TRUE(run(true) == run(false));
}

TEST_F(MockDriver, OneOptimizerSpansDevices) {
  for (const auto& devices : {std::vector{gpu, Device::cuda(1)}, std::vector{Device::cuda(1), Device{}, gpu},
                              std::vector{Device{}, gpu}}) {
    std::deque<Array<float>> weights;
    std::deque<Array<float>> grads;
    Optimizer optimizer(Sgd{.lr = 1}, {.max_grad_norm = 1.0});
    for (const Device device : devices) {
      optimizer.add(std::to_string(device.index), weights.emplace_back(Floats{0}, device).view(),
                    grads.emplace_back(Floats{3}, device).view());
    }
    mock_driver_counts();
    optimizer.step();
    EXPECT_EQ(mock_driver_counts().waits > 0, std::count(devices.begin(), devices.end(), Device{}) > 0);
    grads.back().set({NAN});
    optimizer.step();
    for (const Array<float>& weight : weights) {
      EXPECT_NEAR(weight.get()[0], -1 / std::sqrt(devices.size()), 1e-6);
    }
  }
}

}  // namespace
}  // namespace thalweg::test
