// What the CUDA back end asks of the driver, which only the stand-in can show.

#include <gmock/gmock.h>

#include "stand_in.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

using testing::Each;
using testing::FloatNear;
using Floats = std::vector<float>;

using namespace stand_in;

constexpr Device gpu = Device::cuda();

class StandIn : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda_device_count() == 0) {
      GTEST_SKIP() << "no NVRTC";
    }
  }
  void TearDown() override { stand_in_order(Order::warps_together); }
};

TEST_F(StandIn, LaunchesDoNotDependOnGroupsAndAWarmStepNeitherWaitsNorAllocates) {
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
    stand_in_counts();
    optimizer.step();
    const Counts counts = stand_in_counts();
    launches.push_back(counts.launches);
    EXPECT_EQ(std::tuple(counts.passes, counts.waits, counts.allocations), std::tuple(apart ? 2 : 1, 0, 0));
    EXPECT_THAT(weights.get(), Each(FloatNear(-1.99F, 1e-5F)));
  }
  EXPECT_EQ(launches[0] + 1, launches[1]);  // AMSGrad has a pass of its own.
  EXPECT_LE(launches[0], 11);
}

TEST_F(StandIn, TheOrderOfBlocksAndThreadsChangesNothing) {
  for (const Precision storage : {Precision{DType::float32, 32}, Precision{DType::bfloat16, 8}}) {
    const auto expected = trial(Nadam{}, storage, {});
    for (const Order order : {Order::one_by_one, Order::one_by_one_backwards}) {
      stand_in_order(order);
      EXPECT_TRUE(same_bits(trial(Nadam{}, storage, gpu), expected));
    }
  }
}

TEST_F(StandIn, SeesAnAccessPastTheEndAndOneToAnotherDevice) {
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

TEST_F(StandIn, AStepTakesTheCallersStreamAndAllocator) {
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
    EXPECT_EQ(stand_in_counts().last_stream, &stream);
    EXPECT_GT(alive, 0);
  }
  EXPECT_EQ(alive, 0);
}

TEST_F(StandIn, AKernelThatIsNewInACaptureIsCompiledThere) {
  const Array weights(Floats(100), gpu);
  const Array grads(Floats(101, 1), gpu);
  Optimizer optimizer(Adadelta{.lr = 0.5, .rho = 0, .eps = 1e30});
  optimizer.add("w", weights.view(), grads.view(0, 100));
  optimizer.step();
  optimizer.set_grad("w", grads.view(1, 100));  // Unaligned.
  stand_in_begin_capture();
  optimizer.step();
  stand_in_end_capture();
  EXPECT_THAT(weights.get(), Each(-0.5));
  EXPECT_STREQ(stand_in_replay(), nullptr);
  EXPECT_THAT(weights.get(), Each(-1));
}

TEST_F(StandIn, AReplayedGraphEqualsEagerSteps) {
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
    if (captured) {
      stand_in_begin_capture();
      optimizer.step();
      stand_in_end_capture();
      optimizer.set_grad("w", warm_up.view());  // The graph must not depend on what the host holds now.
    }
    for (unsigned step = 0; step < 4; ++step) {
      lr.set({0.1F / static_cast<float>(step + 2)});
      grads.set(step == 1 ? Floats(5000, NAN) : normal(5000, step + 2));
      if (captured) {
        EXPECT_STREQ(stand_in_replay(), nullptr);
      } else {
        optimizer.step();
      }
    }
    average.copy_to("w", grads.view());
    return std::tuple(weights.get(), grads.get(), optimizer.state("w", "exp_avg_sq"),
                      optimizer.skipped_steps());
  };
  EXPECT_TRUE(run(true) == run(false));
}

TEST_F(StandIn, OneOptimizerSpansDevices) {
  for (const auto& devices : {std::vector{gpu, Device::cuda(1)}, std::vector{Device::cuda(1), Device{}, gpu},
                              std::vector{Device{}, gpu}}) {
    std::deque<Array<float>> weights;
    std::deque<Array<float>> grads;
    Optimizer optimizer(Sgd{.lr = 1}, {.max_grad_norm = 1.0});
    for (const Device device : devices) {
      optimizer.add(std::to_string(device.index), weights.emplace_back(Floats{0}, device).view(),
                    grads.emplace_back(Floats{3}, device).view());
    }
    stand_in_counts();
    optimizer.step();
    EXPECT_EQ(stand_in_counts().waits > 0, std::count(devices.begin(), devices.end(), Device{}) > 0);
    grads.back().set({NAN});
    optimizer.step();
    for (const Array<float>& weight : weights) {
      EXPECT_NEAR(weight.get()[0], -1 / std::sqrt(devices.size()), 1e-6);
    }
  }
}

}  // namespace
}  // namespace thalweg::test
