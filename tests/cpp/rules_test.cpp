#include <gmock/gmock.h>

#include <set>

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

TEST_P(Rules, ReachTheirKnownValues) {
  for_each_instruction_set([&] {
    for (const Form& form : forms()) {
      if (form.known) {
        expect_known_values<double>(form, device(), 1e-9);
        expect_known_values<float>(form, device(), 2e-6);
      }
    }
  });
}

TEST_P(Rules, GiveTheBaselinesBitsInEveryStorage) {
  const std::string before = instruction_set();
  for (std::size_t f = 0; f < forms().size(); ++f) {
    for (std::size_t s = 0; s < storages.size(); ++s) {
      // Layouts know nothing of rules, and each has a kernel to compile. A few pairs try them all.
      const bool every_layout = (f + s) % 8 == 0;
      set_instruction_set("baseline");
      const auto expected = trial(forms()[f].rule, storages[s], {}, 1, every_layout);
      set_instruction_set(before);
      const auto actual = trial(forms()[f].rule, storages[s], device(), 3, every_layout);
      SCOPED_TRACE(testing::Message() << forms()[f].name << ", storage " << s);
      EXPECT_TRUE(same_bits(actual, expected))
          << "from " << std::ranges::mismatch(actual, expected).in1 - actual.begin();
    }
  }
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
