// The storage formats, against values worked out with ldexp.

#include <gmock/gmock.h>

#include <numeric>

#include "devices.hpp"
#include "formats/blocks.hpp"
#include "formats/half.hpp"
#include "formats/noise.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

using namespace formats;

template <class Half>
constexpr int infinity_bits = Half::infinity >> 16;

/// The code of infinity gives the power of two that the finite numbers stop short of.
template <class Half>
double magnitude_of(int bits) {
  const int exponent = (bits & 0x7fff) >> Half::mantissa_bits;
  const int mantissa = bits & ((1 << Half::mantissa_bits) - 1);
  return std::ldexp(Half::smallest_normal, -Half::mantissa_bits) *
         (exponent == 0 ? mantissa : std::ldexp((1 << Half::mantissa_bits) + mantissa, exponent - 1));
}

/// An 8-bit remainder is the high byte of `remainder`.
using Pair = std::pair<std::uint16_t, std::uint16_t>;

template <class Half, class Remainder = std::int16_t>
Pair split_one(float x, std::uint16_t noise = 0) {
  const auto [weight, remainder] = split<Half, Remainder, OneLane>({x}, noise);
  return {weight, sizeof(Remainder) == 1 ? remainder & 0xff00 : remainder};
}

template <class Half>
float join_one(Pair pair) {
  return join<Half, OneLane>({pair.first, pair.second})[0];
}

template <class Half>
struct Halves : testing::Test {};
using BothHalves = testing::Types<Bf16, Fp16>;
TYPED_TEST_SUITE(Halves, BothHalves, );

TYPED_TEST(Halves, WidenAndNarrowEveryValue) {
  for (int bits = 0; bits < 65536; ++bits) {
    const float value = widen<TypeParam>(bits);
    if ((bits & 0x7fff) > infinity_bits<TypeParam>) {
      ASSERT_TRUE(std::isnan(value) && std::isnan(widen<TypeParam>(nearest<TypeParam>(value)))) << bits;
      continue;
    }
    ASSERT_EQ(std::abs(value),
              (bits & 0x7fff) == infinity_bits<TypeParam> ? INFINITY : magnitude_of<TypeParam>(bits));
    ASSERT_EQ(std::signbit(value), bits >= 0x8000);
    ASSERT_EQ(nearest<TypeParam>(value), bits);
  }
}

TYPED_TEST(Halves, RoundOnceWithTiesToEven) {
  for (int low = 0; low < infinity_bits<TypeParam>; ++low) {
    const double tie = (magnitude_of<TypeParam>(low) + magnitude_of<TypeParam>(low + 1)) / 2;
    ASSERT_EQ(nearest<TypeParam>(tie), low + low % 2);
    ASSERT_EQ(nearest<TypeParam>(std::nextafter(tie, 0)), low);
    ASSERT_EQ(nearest<TypeParam>(-std::nextafter(tie, INFINITY)), 0x8000 + low + 1);
  }
  EXPECT_EQ(nearest<TypeParam>(1e300), infinity_bits<TypeParam>);
}

TYPED_TEST(Halves, SplitExactlyWithTiesAwayFromZero) {
  for (int low = 0; low + 1 < infinity_bits<TypeParam>; ++low) {
    const double spacing = magnitude_of<TypeParam>(low + 1) - magnitude_of<TypeParam>(low);
    for (const int part : {0, 1, 4095, 4096, 4097, 8191}) {
      for (const int sign : {0, 0x8000}) {
        const auto x =
            static_cast<float>((sign != 0 ? -1 : 1) * (magnitude_of<TypeParam>(low) + spacing * part / 8192));
        const Pair pair = split_one<TypeParam>(x);
        ASSERT_EQ(pair.first, sign + low + (part >= 4096 ? 1 : 0)) << x;
        // Beside a zero bfloat16 lie only subnormal floats, which a step flushes.
        const bool flushed = std::is_same_v<TypeParam, Bf16> && pair.first == sign;
        ASSERT_EQ(bits_of(join_one<TypeParam>(pair)), bits_of(flushed ? 0 * x : x)) << x;
      }
    }
  }
}

TYPED_TEST(Halves, KeepAnOverwrittenWeightWhateverItsRemainder) {
  for (int bits = 0; bits < 65536; ++bits) {
    for (const int stale : {-32768, -1, 1, 32767}) {
      const std::uint16_t weight = split_one<TypeParam>(join_one<TypeParam>({bits, stale})).first;
      ASSERT_TRUE(std::isnan(widen<TypeParam>(bits)) ? std::isnan(widen<TypeParam>(weight)) : weight == bits)
          << bits;
    }
  }
}

TYPED_TEST(Halves, KeepANanOfAnyPayload) {
  for (const std::uint32_t bits : {0x7fffffffU, 0xffffffffU, 0x7fc00000U, 0xffc08000U}) {
    EXPECT_TRUE(std::isnan(join_one<TypeParam>(split_one<TypeParam>(float_of(bits)))));
    EXPECT_TRUE(std::isnan(join_one<TypeParam>(split_one<TypeParam, std::int8_t>(float_of(bits), 0xffff))));
  }
}

/// The mean of `rounded(noise)` over evenly spread noise.
template <class Rounded>
double mean_of(const Rounded& rounded, int count = 256) {
  double sum = 0;
  for (int i = 0; i < count; ++i) {
    sum += rounded(static_cast<std::uint16_t>(i * (65536 / count)));
  }
  return sum / count;
}

TYPED_TEST(Halves, RoundAnEightBitRemainderWithoutBias) {
  for (const float x : normal(500, 1)) {
    const auto rounded = [&](std::uint16_t noise) {
      return join_one<TypeParam>(split_one<TypeParam, std::int8_t>(x, noise));
    };
    EXPECT_EQ(mean_of(rounded), x);
  }
}

TEST(Bfloat16, RoundsStochasticallyWithoutBias) {
  for (const float x : {1.001F, -3e-20F}) {
    const auto rounded = [&](std::uint16_t noise) {
      return widen<Bf16>(round_stochastically<OneLane>({x}, noise));
    };
    EXPECT_EQ(mean_of(rounded, 65536), x);
  }
}

/// A block that holds these bfloat16 values, beside some that must not matter.
template <class Codec>
struct Block {
  formats::Grid grid;

  Block(float a, float b) {
    Extremes<OneLane, Codec> extremes;
    for (const float value : {a, b, 0.0F, NAN, INFINITY}) {
      extremes.add(Codec::magnitude(nearest<Bf16>(value)));
    }
    grid = formats::Grid::of(formats::fit(extremes).scale());
  }

  [[nodiscard]] float stored(float x, std::uint16_t noise) const {
    const auto code =
        static_cast<typename Codec::Code>(Codec::template encode<OneLane>(nearest<Bf16>(x), grid, noise));
    return Codec::template decode<OneLane>(static_cast<std::uint16_t>(code), grid)[0];
  }
};

template <class Codec>
void expect_unbiased_and_close(float largest, float value) {
  const float x = widen<Bf16>(nearest<Bf16>(value));
  const Block<Codec> block(largest, x);
  EXPECT_EQ(mean_of([&](std::uint16_t noise) { return block.stored(x, noise); }), x) << "beside " << largest;
  EXPECT_NEAR(block.stored(x, 0), block.stored(x, 0xffff), std::abs(x) / 4);
  EXPECT_EQ(block.stored(block.stored(x, 0), 0xffff), block.stored(x, 0)) << "a value on the grid must stay";
}

TEST(Blocks, RoundWithoutBiasOverTheirWholeRange) {
  for (const float largest : {1.0F, 1.875F, 1.89F, 1.9999F, 5e-7F, 2.5e-13F, 1e30F}) {
    for (const float ratio : {1.0F, 0.77F, 0.064F, 0.06F, 1e-3F, 1e-6F, 1e-9F, 0.0F}) {
      expect_unbiased_and_close<PositiveBlocks>(largest, largest * ratio * ratio);
      expect_unbiased_and_close<SignedBlocks>(largest, -largest * ratio);
    }
  }
}

TEST(Blocks, ErrTowardsAShorterStepPastTheirRange) {
  EXPECT_EQ(Block<SignedBlocks>(1, 1e-12F).stored(1e-12F, 0xffff), 0);
  EXPECT_GT(Block<PositiveBlocks>(1, 1e-24F).stored(1e-24F, 0), 1e-24F);
  EXPECT_EQ(Block<PositiveBlocks>(1, 1).stored(INFINITY, 0), INFINITY);
}

TEST(Blocks, UseAFinerGridOverFewerOctaves) {
  for (const auto& [smallest, steps] :
       {std::pair{0.1F, 64}, {0.01F, 32}, {1e-4F, 16}, {1e-8F, 8}, {1e-16F, 4}}) {
    EXPECT_EQ(Block<PositiveBlocks>(1, smallest).stored(0.50390625F, 0xffff),
              0.5F + 0.5F / static_cast<float>(steps));
  }
}

/// A change here would change every run that resumes. The values are SplitMix64's, from another program.
TEST(Noise, IsPinned) {
  EXPECT_EQ(Noise::draw(1, 0, fine_stream).at(0), 62085);
  EXPECT_EQ(Noise::draw(1000, 7, 1).at(123'456'789), 32954);
}

TEST(Noise, IsUniformAndUncorrelated) {
  constexpr int steps = 20'000;
  const auto series = [](std::uint32_t id, int stream, std::int64_t element, int lag = 0) {
    std::vector<double> values(steps);
    for (int step = 0; step < steps; ++step) {
      values[step] = std::ldexp(Noise::draw(step + lag, id, stream).at(element), -16) - 0.5;
    }
    return values;
  };
  const auto first = series(0, 0, 5);
  const auto covariance = [&](const std::vector<double>& other) {
    return 12 * std::inner_product(first.begin(), first.end(), other.begin(), 0.0) / steps;
  };
  EXPECT_NEAR(std::accumulate(first.begin(), first.end(), 0.0) / steps, 0, 0.01);
  EXPECT_NEAR(covariance(first), 1, 0.03);
  for (const auto& other :
       {series(1, 0, 5), series(0, 1, 5), series(0, 0, 6), series(0, 0, 5 + 512), series(0, 0, 5, 1)}) {
    EXPECT_NEAR(covariance(other), 0, 0.03);
  }
}

THALWEG_ON_DEVICES(Formats);

/// This runs the vector loops on every 16-bit value.
TEST_P(Formats, StepEveryValueAsTheScalarCodeDoes) {
  const auto check = [&]<class Half, class Stored, class Remainder>() {
    std::vector<Stored> all(65536);
    std::vector<Remainder> stale(all.size());
    for (std::size_t i = 0; i < all.size(); ++i) {
      all[i].bits = static_cast<std::uint16_t>(i);
      stale[i] = static_cast<Remainder>(i * 2654435761U >> 7);
    }
    const auto weights = array(all);
    const auto remainders = array(stale);
    const auto grads = array(all);
    const auto step = array(std::vector<double>{0});
    Parameter parameter;
    parameter.group = 0;
    parameter.weight = weights.view();
    parameter.grad = grads.view();
    const std::array slots{step.view(), remainders.view()};
    parameter.slots = slots;
    parameter.quantized = sizeof(Remainder) == 1;
    const std::array groups{Group{Sgd{.lr = 0.75, .maximize = true}}};
    Engine engine;
    engine.prepare(groups, {&parameter, 1});
    engine.step(groups);

    const auto pair_of = [](Stored weight, Remainder remainder) {
      return Pair(weight.bits, remainder * (sizeof(Remainder) == 1 ? 256 : 1));
    };
    const auto new_weights = weights.get();
    const auto new_remainders = remainders.get();
    for (std::size_t i = 0; i < all.size(); ++i) {
      const float x = join_one<Half>(pair_of(all[i], stale[i]));
      if (std::isnan(x)) {
        ASSERT_TRUE(std::isnan(widen<Half>(new_weights[i].bits))) << i;
        continue;
      }
      if (std::abs(x) < 0x1p-124F) {
        continue;  // The step flushes these.
      }
      const std::uint16_t noise = Noise::draw(1, 0, fine_stream).at(static_cast<std::int64_t>(i));
      const Pair expected = split_one<Half, Remainder>(x + 0.75F * widen<Half>(all[i].bits), noise);
      ASSERT_EQ(pair_of(new_weights[i], new_remainders[i]), expected) << i;
    }
  };
  for (const std::string& set : instruction_sets()) {  // The last is the default.
    set_instruction_set(set);
    check.operator()<Bf16, BFloat16, std::int16_t>();
    check.operator()<Bf16, BFloat16, std::int8_t>();
    check.operator()<Fp16, Float16, std::int16_t>();
    check.operator()<Fp16, Float16, std::int8_t>();
  }
}

TEST_P(Formats, KeepUpdatesThatTheWeightCannotHold) {
  for (const int bits : {32, 8}) {
    const int steps = device().is_cuda() ? 20 : 1000;
    const Tensor weights(std::vector<double>(4096, 1), DType::bfloat16, device());
    const Tensor grads(std::vector<double>(4096, 1), DType::bfloat16, device());
    Optimizer optimizer(Adam{.lr = 1e-3 * 100 / std::max(steps, 100)}, {.state_bits = bits});
    optimizer.add("w", weights.view().with_shape(Dims{64, 64}), grads.view());
    while (optimizer.steps() < steps) {
      optimizer.step();
    }
    const auto values = weights.get();
    EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / 4096, 1 - steps * optimizer.lr(), 0.002);
  }
}

}  // namespace
}  // namespace thalweg::test
