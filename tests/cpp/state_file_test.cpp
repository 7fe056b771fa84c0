#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>

#include "devices.hpp"
#include "each_rule.hpp"
#include "temporary_folder.hpp"
#include "version_1.hpp"

namespace thalweg::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::Pointwise;
using testing::StartsWith;

constexpr auto with_weights = Optimizer::Contents::state_and_weights;
const std::filesystem::path fixtures = THALWEG_FIXTURES;

/// A run with all that a file has to carry: a schedule, clipping, a skipped step and two averages.
struct Training {
  static constexpr std::int64_t size = 4100;

  core::Owned weight;
  Array<float> grad;
  Optimizer optimizer;

  Training(const Rule& rule, DType dtype, int bits, Device device)
      : weight(core::vector_of(size, device), dtype, {}),
        grad(std::vector<float>(size), device),
        optimizer(rule, {.max_grad_norm = 50, .state_bits = bits, .schedule = Sawtooth{0.1, 0.01, 2}}) {
    optimizer.add("w", weight.view().with_shape(Dims{41, 100}), grad.view());
    optimizer.follow(Swa{.at = Sawtooth{0.1, 0.01, 2}});
    optimizer.follow(Ema{.decay = 0.9, .every = 2});
  }

  void train_to(std::int64_t steps) {
    while (optimizer.steps() < steps) {
      std::vector<float> values = normal(size, optimizer.steps());
      values[0] = optimizer.steps() == 0 ? NAN : values[0];
      optimizer.step([&] { grad.set(values); });
    }
  }

  /// What the run has produced, read without going through a file.
  std::vector<double> outcome() {
    const Array<double> wide(std::vector<double>(size), weight.view().device);
    Engine engine;
    core::assign(engine, wide.view(), weight.view(), {});
    std::vector<double> result = wide.get();
    result.push_back(static_cast<double>(optimizer.skipped_steps()));
    return result;
  }
};

/// One matrix under each rule that keeps sums or scalars.
struct WithScalars {
  std::array<std::array<double, 6>, 3> weights{};
  std::array<double, 6> grad{1, -2, 3, 4, 5, -6};
  Optimizer optimizer{Adafactor{}};

  WithScalars() {
    optimizer.add_group(AdamWScheduleFree{.warmup_steps = 4});
    optimizer.add_group(Prodigy{.d0 = 0.01});
    for (std::size_t g = 0; g < weights.size(); ++g) {
      optimizer.add(std::to_string(g), TensorView(std::span(weights[g])).with_shape(Dims{2, 3}),
                    std::span(grad), g);
    }
  }

  void train_to(std::int64_t steps) {
    while (optimizer.steps() < steps) {
      optimizer.step();
    }
  }
};

TEST(StoredScalars, StillOpen) {
  WithScalars whole;
  WithScalars resumed;
  resumed.optimizer.load(fixtures / "optimizer-scalars-v2.thalweg", with_weights);
  EXPECT_THAT(resumed.optimizer.state("1", "k"), ElementsAre(3));
  whole.train_to(5);
  resumed.train_to(5);
  for (std::size_t g = 0; g < whole.weights.size(); ++g) {
    EXPECT_THAT(resumed.weights[g], Pointwise(DoubleNear(1e-12), whole.weights[g]));
  }
}

THALWEG_ON_DEVICES(Resuming);

TEST_P(Resuming, IsBitIdenticalForEveryRuleAndFormat) {
  const TemporaryFolder folder;
  const std::vector<std::pair<DType, int>> formats{
      {DType::float64, 32}, {DType::float32, 32}, {DType::float32, 8}, {DType::bfloat16, 32},
      {DType::bfloat16, 8}, {DType::float16, 32}, {DType::float16, 8}};
  std::size_t turn = 0;
  for (const Rule& rule : each_rule()) {
    // What is saved is the same on each device, and a GPU has a kernel to compile for each pair.
    const auto own = std::span(formats).subspan(turn++ % formats.size(), 1);
    for (const auto& [dtype, bits] : device().is_cuda() ? own : std::span(formats)) {
      SCOPED_TRACE(testing::Message() << name_of(rule) << " " << name_of(dtype) << " " << bits);
      Training whole(rule, dtype, bits, device());
      whole.train_to(4);
      whole.optimizer.save(folder / "middle", with_weights);
      whole.train_to(6);
      whole.optimizer.save(folder / "whole", with_weights);

      Training resumed(rule, dtype, bits, device());
      resumed.optimizer.load(folder / "middle", with_weights);
      resumed.train_to(6);
      resumed.optimizer.save(folder / "resumed", with_weights);
      EXPECT_TRUE(same_bits(resumed.outcome(), whole.outcome()));
      EXPECT_TRUE(bytes_of(folder / "resumed") == bytes_of(folder / "whole"));
    }
  }
}

TEST_P(Resuming, AnAverageKeepsItsSamplesAndItsPhase) {
  const TemporaryFolder folder;
  auto weight = array<float>({0});
  const auto feed = [&](Average& average, const std::vector<float>& values) {
    for (const float value : values) {
      weight.set({value});
      average.update();
    }
  };
  Average first(Swa{.every = 2});
  Average second(Swa{.every = 2});
  first.add("w", weight.view());
  second.add("w", weight.view());
  feed(first, {99, 1, 99, 2, 99});
  first.save(folder / "swa");
  second.load(folder / "swa");
  feed(second, {6});
  second.copy_to("w", weight.view());
  EXPECT_THAT(weight.get(), ElementsAre(3));

  Average ema(Ema{});
  ema.add("w", weight.view());
  EXPECT_THAT(error_of<std::runtime_error>([&] { ema.load(folder / "swa"); }), HasSubstr("SWA/counts"));
}

TEST_P(Resuming, AFileFromOneDeviceLoadsOnTheCpu) {
  const TemporaryFolder folder;
  Training there(Adam{}, DType::bfloat16, 8, device());
  Training here(Adam{}, DType::bfloat16, 8, {});
  there.train_to(3);
  there.optimizer.save(folder / "state");
  here.optimizer.load(folder / "state");
  EXPECT_EQ(here.optimizer.state("w", "exp_avg_sq"), there.optimizer.state("w", "exp_avg_sq"));
  EXPECT_THAT(here.optimizer.state("w", "step"), ElementsAre(2));
}

class StateFile : public testing::Test {
 protected:
  void SetUp() override {
    run.train(1);
    before = saved();
  }

  void TearDown() override { EXPECT_TRUE(saved() == before) << "a refused call changed the optimizer"; }

  std::string saved() {
    run.optimizer.save(folder / "saved", with_weights);
    return bytes_of(folder / "saved");
  }

  std::string refusal(std::string_view bytes) {
    return error_of<std::runtime_error>(
        [&] { run.optimizer.load(folder.write("bad", bytes), with_weights); });
  }

  /// The good file with one piece of its list changed, and a checksum to match.
  [[nodiscard]] std::string with_text(std::string_view from, std::string_view to) const {
    return repaired(std::string(good).replace(good.find(from), from.size(), to));
  }

  /// Likewise, for one of the numbers that its contents begin with.
  [[nodiscard]] std::string with_number(std::size_t index, double value) const {
    std::string file = good;
    std::memcpy(&file[good.find("\nend\n") + 5 + index * sizeof value], &value, sizeof value);
    return repaired(file);
  }

  const TemporaryFolder folder;
  const std::string good = bytes_of(fixtures / "optimizer-v1.thalweg");
  SavedRun run;
  std::string before;
};

TEST_F(StateFile, EveryTruncationIsRefused) {
  ASSERT_GT(good.size(), 1000);
  for (std::size_t length = 0; length < good.size(); ++length) {
    ASSERT_THAT(refusal(good.substr(0, length)), HasSubstr("cut short")) << length;
  }
}

TEST_F(StateFile, EveryAlteredByteIsRefused) {
  for (std::size_t i = 0; i < good.size(); ++i) {
    std::string altered = good;
    altered[i] = static_cast<char>(altered[i] ^ (1 << i % 8));
    ASSERT_THAT(refusal(altered), StartsWith("cannot load")) << i;
  }
  EXPECT_THAT(refusal(good + "\n"), HasSubstr("damaged"));
}

TEST_F(StateFile, AMismatchIsShown) {
  EXPECT_THAT(refusal(with_text("state 1\n", "state 4\n")),
              HasSubstr("version 4 and this release reads up to version 3"));
  EXPECT_THAT(refusal("PK"), HasSubstr("not a Thalweg state file"));
  EXPECT_THAT(refusal(with_text("sum float64 (2)", "sum float64 (999999999999999)")),
              HasSubstr("(999999999999999)\" where \"state/2/Adagrad/sum float64 (2)\" should be"));
  EXPECT_THAT(refusal(with_text("sum float64", "sum float32")), HasSubstr("sum float32"));
  EXPECT_THAT(refusal(with_text("groups/0/SGD", "groups/0/Adam")), HasSubstr("groups/0/Adam/lr"));
  EXPECT_THAT(refusal(with_text("steps", "\x1b[2J")), HasSubstr("\\x1b[2J"));
  EXPECT_LT(refusal(with_text("steps", std::string(1 << 20, 'a'))).size(), 500);
  const auto load = [&](const std::filesystem::path& path) {
    return error_of<std::runtime_error>([&] { run.optimizer.load(path); });
  };
  EXPECT_THAT(load(folder / "saved"), HasSubstr("the Contents that it was saved with"));
  EXPECT_THAT(load(folder / "absent"), HasSubstr("No such file"));
  EXPECT_THAT(load(folder / "."), HasSubstr("Is a directory"));
}

TEST_F(StateFile, ImpossibleNumbersAreRefusedDespiteTheirChecksum) {
  for (const double steps : {-1.0, 0.5, 1e300, double{NAN}}) {
    EXPECT_THAT(refusal(with_number(0, steps)), HasSubstr("\"steps\" holds the impossible count"));
  }
  EXPECT_THAT(refusal(with_number(1, -1)), HasSubstr("lr is -1"));
  EXPECT_THAT(refusal(with_number(2, 0)), HasSubstr("keeps other state"));
}

TEST_F(StateFile, AFailedWriteLeavesTheOldFileAndNothingElse) {
  const auto save = [&](const char* name) {
    return error_of<std::runtime_error>([&] { run.optimizer.save(folder / name); });
  };
  EXPECT_THAT(save("absent/state"), HasSubstr("No such file"));
  std::filesystem::create_directory(folder / "taken");
  EXPECT_THAT(save("taken"), HasSubstr("Is a directory"));

  rlimit limit{};  // A limit on this process's files stands in for a full disk.
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit small{100, limit.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string error = save("saved");
  setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(error, HasSubstr("File too large"));
  EXPECT_TRUE(bytes_of(folder / "saved") == before);
  EXPECT_EQ(folder.entries(), 2);
}

TEST_F(StateFile, IsNotWrittenWhileTheWeightsHoldAnAverage) {
  run.swa.applied([&] { EXPECT_THAT(error_of([&] { saved(); }), HasSubstr("while an average is applied")); });
}

TEST_F(StateFile, EndsInZlibsChecksum) {
  EXPECT_EQ(plain_crc32("123456789"), 0xcbf43926U);
  EXPECT_TRUE(repaired(before) == before);
}

TEST(StateFiles, KeepOptionsAndAnyName) {
  const TemporaryFolder folder;
  std::array weight{1.0};
  Optimizer first(Nadam{.lr = 0.25, .momentum_decay = std::nullopt, .maximize = true});
  Optimizer second(Nadam{});
  first.add("θ\nend\n", std::span(weight), {});
  second.add("θ\nend\n", std::span(weight), {});
  first.save(folder / "state");
  second.load(folder / "state");
  const auto& rule = std::get<Nadam>(second.rule());
  EXPECT_TRUE(rule.lr == 0.25 && !rule.momentum_decay && rule.maximize);
  EXPECT_THAT(bytes_of(folder / "state"), Not(HasSubstr("θ")));
}

class EachVersion : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, EachVersion, testing::Values("v1", "v2"));

TEST_P(EachVersion, Resumes) {
  SavedRun loaded(GetParam() == "v1");  // It is the file that says whether the EMA warms up.
  SavedRun whole(GetParam() != "v1");
  loaded.optimizer.load(fixtures / ("optimizer-" + GetParam() + ".thalweg"), with_weights);
  EXPECT_THAT(loaded.optimizer.state("SGD", "momentum_buffer"), Pointwise(DoubleNear(1e-12), {2.71, -5.42}));
  loaded.train(2);
  whole.train(5);
  EXPECT_THAT(loaded.weights, Pointwise(DoubleNear(1e-12), whole.weights));
  std::array<double, 2> a{};
  std::array<double, 2> b{};
  for (const auto& [from, to] : {std::pair(&loaded.swa, &whole.swa), {&loaded.ema, &whole.ema}}) {
    from->copy_to("NAdam", std::span(a));
    to->copy_to("NAdam", std::span(b));
    EXPECT_THAT(a, Pointwise(DoubleNear(1e-12), b));
  }
}

TEST_P(EachVersion, OfAnEmaGoesOnAsItWas) {
  std::array weight{12.0};
  Average ema(Ema{.decay = 0.75});
  ema.add("w", std::span(weight));
  ema.load(fixtures / ("average-" + GetParam() + ".thalweg"));  // It has two samples, and stands at 4.
  ema.update();
  ema.copy_to("w", std::span(weight));
  EXPECT_EQ(weight[0], GetParam() == "v1" ? 6 : 10);
}

/// The fixture holds one step of Adam on bfloat16 weights, with the gradient below.
void expect_first_step(const std::string& name, const Dims& shape) {
  std::vector<BFloat16> weight(4096);
  Optimizer optimizer(Adam{}, {.state_bits = 8});
  optimizer.add("w", TensorView(std::span(weight)).with_shape(shape), {});
  optimizer.load(fixtures / name);
  const std::vector<double> first = optimizer.state("w", "exp_avg");
  const std::vector<double> second = optimizer.state("w", "exp_avg_sq");
  std::vector<float> grad(weight.size());
  for (std::size_t i = 0; i < weight.size(); ++i) {
    grad[i] = static_cast<float>(i % 16) - 7.5F;
    ASSERT_NEAR(first[i] / (0.1 * grad[i]), 1, 0.13);
    ASSERT_NEAR(second[i] / (0.001 * grad[i] * grad[i]), 1, 0.13);
  }
  optimizer.set_grad("w", std::span(grad));
  optimizer.step();  // Only today's blocks can be stepped.
  EXPECT_NEAR(optimizer.state("w", "exp_avg")[4095] / (0.19 * 7.5), 1, 0.13);
  EXPECT_NEAR(optimizer.state("w", "exp_avg_sq")[4095] / (0.002 * 7.5 * 7.5), 1, 0.13);
}

TEST_P(EachVersion, KeepsEightBitState) {
  expect_first_step("optimizer-8-bit-matrix-" + GetParam() + ".thalweg", {32, 128});
}

/// Adam with 8-bit state, on bfloat16 weights that are their own gradients.
struct Noisy {
  std::vector<BFloat16> weight = std::vector(4096, BFloat16(1.5F));
  std::vector<BFloat16> grad = weight;
  Optimizer optimizer{Adam{}, {.state_bits = 8}};

  Noisy() { optimizer.add("w", TensorView(std::span(weight)).with_shape(Dims{32, 128}), std::span(grad)); }

  std::vector<double> train_to(std::int64_t steps) {
    while (optimizer.steps() < steps) {
      optimizer.step([&] { std::ranges::copy(weight, grad.begin()); });
    }
    return optimizer.state("w", "exp_avg");
  }
};

TEST(StateFiles, OfVersion3KeepTheSeed) {
  Noisy resumed;
  resumed.optimizer.load(fixtures / "optimizer-seed-v3.thalweg", with_weights);
  EXPECT_EQ(resumed.train_to(5), Noisy().train_to(5));
}

TEST(RoundingNoise, DoesNotRepeatWhenTheOptimizerIsMadeAgain) {
  std::vector weight(4096, BFloat16(1.5F));
  std::vector grad(weight.size(), 1.0F);
  for (int round = 0; round < 400; ++round) {
    Optimizer optimizer(Sgd{.lr = 5e-4}, {.master_weights = false});
    optimizer.add("w", std::span(weight), std::span(grad));
    optimizer.step();
  }
  for (const BFloat16 value : weight) {
    ASSERT_NEAR(static_cast<float>(value), 1.3, 0.19);
  }
}

TEST(StateFiles, OfVersion1WidenTheStateOfAShortVector) {
  expect_first_step("optimizer-8-bit-v1.thalweg", {4096});
}

}  // namespace
}  // namespace thalweg::test
