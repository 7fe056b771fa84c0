// What the CUDA back end asks of the runtime, which only the emulator can count.

#include <gmock/gmock.h>

#include "emulated_cuda.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

using testing::Each;
using testing::FloatNear;
using Floats = std::vector<float>;

constexpr Device gpu = Device::cuda();

TEST(EmulatedCuda, LaunchesDoNotDependOnGroupsAndAWarmStepNeitherWaitsNorAllocates) {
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
    emulator() = {};
    optimizer.step();
    launches.push_back(emulator().launches);
    EXPECT_EQ(std::tuple(emulator().passes, emulator().waits, emulator().allocations), std::tuple(1, 0, 0));
    EXPECT_THAT(weights.get(), Each(FloatNear(-1.99F, 1e-5F)));
  }
  EXPECT_EQ(launches[0], launches[1]);
  EXPECT_LE(launches[0], 11);
}

TEST(EmulatedCuda, TheOrderOfBlocksAndThreadsChangesNothing) {
  for (const Precision storage : storages) {
    const auto forwards = trial(Nadam{}, storage, gpu);
    emulator().backwards = true;
    const auto backwards = trial(Nadam{}, storage, gpu);
    emulator().backwards = false;
    EXPECT_TRUE(same_bits(forwards, backwards));
  }
}

TEST(EmulatedCuda, AReplayedGraphEqualsEagerSteps) {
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
      Emulator::begin_capture();
      optimizer.step();
      Emulator::end_capture();
      optimizer.set_grad("w", warm_up.view());  // The graph must not depend on what the host holds now.
    }
    for (unsigned step = 0; step < 4; ++step) {
      lr.set({0.1F / static_cast<float>(step + 2)});
      grads.set(step == 1 ? Floats(5000, NAN) : normal(5000, step + 2));
      captured ? Emulator::replay() : optimizer.step();
    }
    average.copy_to("w", grads.view());
    return std::tuple(weights.get(), grads.get(), optimizer.state("w", "exp_avg_sq"),
                      optimizer.skipped_steps());
  };
  EXPECT_TRUE(run(true) == run(false));
}

TEST(EmulatedCuda, OneOptimizerSpansDevices) {
  for (const auto& devices : {std::vector{gpu, Device::cuda(1)}, std::vector{Device::cuda(1), Device{}, gpu},
                              std::vector{Device{}, gpu}}) {
    std::deque<Array<float>> weights;
    std::deque<Array<float>> grads;
    Optimizer optimizer(Sgd{.lr = 1}, {.max_grad_norm = 1.0});
    for (const Device device : devices) {
      optimizer.add(std::to_string(device.index), weights.emplace_back(Floats{0}, device).view(),
                    grads.emplace_back(Floats{3}, device).view());
    }
    emulator() = {};
    optimizer.step();
    EXPECT_EQ(emulator().waits > 0, std::count(devices.begin(), devices.end(), Device{}) > 0);
    grads.back().set({NAN});
    optimizer.step();
    for (const Array<float>& weight : weights) {
      EXPECT_NEAR(weight.get()[0], -1 / std::sqrt(devices.size()), 1e-6);
    }
  }
}

}  // namespace
}  // namespace thalweg::test
