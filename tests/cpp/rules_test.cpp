#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "devices.hpp"
#include "rule_table.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

using testing::HasSubstr;

/// Calls `visit` under each instruction set that this processor has.
template <class Visit>
void for_each_instruction_set(const Visit& visit) {
  const std::string before = instruction_set();
  for (const std::string& name : instruction_sets()) {
    SCOPED_TRACE(name);
    set_instruction_set(name);
    visit();
  }
  set_instruction_set(before);
}

template <class T>
void expect_known_values(const Form& form, Device device, double tolerance) {
  constexpr std::size_t size = 45;  // Whole vectors and a tail.
  Array<T> theta(std::vector<T>(size, 1), device);
  Array<T> grad(std::vector<T>(size), device);
  Optimizer optimizer(form.rule);
  optimizer.add("theta", theta.view(), grad.view());
  for (std::size_t i = 0; i < 3; ++i) {
    while (optimizer.steps() < std::array{1, 3, 20}[i]) {
      optimizer.step([&] { grad.set(std::vector<T>(size, 2 * theta.get()[0])); });
    }
    for (const double value : theta.get()) {
      EXPECT_NEAR(value, (*form.known)[i], tolerance) << form.name;
    }
  }
}

THALWEG_ON_DEVICES(Rules);

TEST_P(Rules, ScheduleFreeLendsItsAverageAndRestoresTheWeights) {
  Array<double> theta({1}, device());
  Array<double> grad({0}, device());
  Optimizer optimizer(AdamWScheduleFree{.lr = 0.1, .eps = 0.01, .warmup_steps = 2});
  optimizer.add("theta", theta.view(), grad.view());
  optimizer.evaluate([&] { EXPECT_EQ(theta.get()[0], 1); });
  while (optimizer.steps() < 20) {
    optimizer.step([&] { grad.set({2 * theta.get()[0]}); });
  }
  const std::vector<double> before = theta.get();
  optimizer.evaluate([&] { EXPECT_NEAR(theta.get()[0], 0.204203235, 1e-9); });
  EXPECT_THAT(error_of([&] { optimizer.evaluate([&] { optimizer.step(); }); }), HasSubstr("cannot step"));
  EXPECT_EQ(theta.get(), before);
  EXPECT_EQ(optimizer.state("theta", "k")[0], 20);
}

TEST_P(Rules, ProdigysGroupsShareOneEstimateBesideOtherRules) {
  Array<double> theta({1, 1, 1}, device());
  Array<double> grad({0, 0, 0}, device());
  const Prodigy rule{.eps = 0.01, .d0 = 0.002, .growth_rate = 1.2};
  Optimizer optimizer(Adafactor{.lr = 0.1});
  optimizer.add("other", theta.view(0, 1), grad.view(0, 1));
  optimizer.add("a", theta.view(1, 1), grad.view(1, 1), optimizer.add_group(rule));
  optimizer.add("b", theta.view(2, 1), grad.view(2, 1), optimizer.add_group(rule));
  while (optimizer.steps() < 20) {
    const std::vector<double> at = theta.get();
    grad.set({2 * at[0], 2 * at[1], 2 * at[2]});
    optimizer.step();
  }
  EXPECT_NEAR(theta.get()[0], 0.221697355, 1e-9);
  EXPECT_NEAR(optimizer.state("b", "d")[0], 0.072515248, 1e-9);
  EXPECT_THAT(error_of([&] { optimizer.set_rule(Prodigy{.slice_p = 2}, 1); }), HasSubstr("other state"));
}

TEST_P(Rules, EightBitStateIsEncodedWithoutBiasUnlessSkipped) {
  std::vector<float> values(2000, 1.003F);
  values[7] = -64;
  const Array<float> plain(values, device());
  const core::Owned codes(core::vector_of(2000, device()), DType::int8, {});
  const Array<float> scales(std::vector<float>(16), device());
  const Array<double> numbers({5, 0, 1}, device());
  const Encoded state{Format::signed8, codes.view(), scales.view()};
  Engine engine;
  const auto after_encoding = [&](const double* skip) {
    const Array<float> decoded(values, device());
    engine.encode(plain.view(), state, {.step = numbers.data(), .skip = skip});
    engine.decode(state, decoded.view());
    return decoded.get();
  };
  EXPECT_THAT(after_encoding(numbers.data() + 2), testing::Each(0));
  const std::vector<float> decoded = after_encoding(numbers.data() + 1);
  EXPECT_EQ(decoded[7], -64);
  EXPECT_NEAR(std::reduce(decoded.begin() + 128, decoded.end(), 0.0) / 1872, 1.003, 5e-4);
}

TEST_P(Rules, ReachTheirKnownValues) {
  const auto check = [&] {
    for (const Form& form : forms()) {
      if (form.known) {
        expect_known_values<double>(form, device(), 1e-9);
        expect_known_values<float>(form, device(), 2e-6);
      }
    }
  };
  device().is_cuda() ? check() : for_each_instruction_set(check);
}

TEST(RuleTable, HasEveryRule) {
  std::set<std::size_t> met;
  for (const Form& form : forms()) {
    met.insert(form.rule.index());
  }
  EXPECT_EQ(met.size(), std::variant_size_v<Rule>);
}

TEST(RuleOptions, AreRefusedWithFieldValueAndRange) {
  EXPECT_EQ(error_of([] { validate(Adam{.lr = -1}); }), "Adam: lr is -1; it must be in [0, inf)");
  EXPECT_THAT(error_of([] {
                validate(Adam{.betas = {0.9, 1}});
              }),
              HasSubstr("betas[1] is 1; it must be in [0, 1)"));
  EXPECT_THAT(error_of([] { validate(Adadelta{.rho = NAN}); }), HasSubstr("rho is nan"));
  EXPECT_THAT(error_of([] { validate(Nadam{.momentum_decay = -1}); }), HasSubstr("momentum_decay is -1"));
  EXPECT_THAT(error_of([] { validate(Sgd{.momentum = 0.9, .dampening = 0.1, .nesterov = true}); }),
              HasSubstr("dampening"));
  EXPECT_THAT(error_of([] { set_instruction_set("mmx"); }), HasSubstr("one of: baseline"));
}

}  // namespace
}  // namespace thalweg::test
