#include <atomic>
#include <cstdlib>
#include <new>

#include "devices.hpp"
#include "each_rule.hpp"

namespace {

std::atomic<std::int64_t> allocations = 0;

}  // namespace

// These serve the whole test program. The aligned forms are left alone: only `add` uses them. They are
// kept out of line so that the compiler does not see `new` paired with `free`.
__attribute__((noinline)) void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(size == 0 ? 1 : size);
}
__attribute__((noinline)) void* operator new(std::size_t size) {
  void* memory = operator new(size, std::nothrow);
  return memory != nullptr ? memory : throw std::bad_alloc();
}
__attribute__((noinline)) void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { operator delete(memory); }
void operator delete(void* memory, const std::nothrow_t& /*tag*/) noexcept { operator delete(memory); }

namespace thalweg::test {
namespace {

template <class Action>
std::int64_t allocations_in(const Action& action) {
  const std::int64_t before = allocations;
  action();
  return allocations - before;
}

TEST(Allocation, AWarmStepMakesNone) {
  std::vector<float> weight = normal(140'000, 1);  // Enough for threads.
  std::vector<BFloat16> narrow(5000);
  const std::vector<float> grad = normal(140'000, 2);
  const std::function<void()> closure = [] {};
  for (const Rule& rule : each_rule()) {
    Optimizer optimizer(rule, {.max_grad_norm = 1, .schedule = WarmUp{2, Cosine{.from = 0.1, .steps = 9}}});
    optimizer.add("plain", std::span(weight), std::span(grad));
    const std::size_t group = optimizer.add_group(rule, {.state_bits = 8});
    optimizer.add("narrow", TensorView(std::span(narrow)).with_shape(Dims{50, 100}),
                  std::span(grad).first(5000), group);
    optimizer.follow(Ema{});
    optimizer.follow(Swa{.start = 2, .at = Sawtooth{0.1, 0.01, 2}});
    EXPECT_GT(allocations_in([&] { optimizer.step(closure); }), 0) << "the counter does not work";
    const auto train = [&] {
      for (int i = 0; i < 4; ++i) {
        optimizer.set_lr(0.01 * i, group);
        optimizer.set_grad("narrow", std::span(grad).subspan(i, 5000));
        optimizer.step(closure);
      }
    };
    EXPECT_EQ(allocations_in(train), 0) << name_of(rule);
  }
}

TEST(Allocation, NorDoesAWarmUpdateOfAnAverage) {
  std::array weight{1.0, 2.0};
  Average average(Ema{});
  average.add("w", std::span(weight));
  average.update();
  EXPECT_EQ(allocations_in([&] { average.update(); }), 0);
}

TEST(Allocation, MinimizeMakesNoMoreForMoreSteps) {
  const auto slope = [](auto x, auto gradient) { return gradient[0] = 1, x[0]; };
  const auto run = [&](std::int64_t steps) {
    std::array x{0.0};
    return allocations_in([&] { minimize(slope, std::span(x), Adam{}, {.max_steps = steps}); });
  };
  run(1);
  EXPECT_EQ(run(100), run(2));
}

}  // namespace
}  // namespace thalweg::test
