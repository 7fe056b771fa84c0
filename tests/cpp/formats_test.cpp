// The storage formats, against values worked out with ldexp.

#include <gmock/gmock.h>

#include <numeric>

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
        std::uint16_t weight = 0;
        std::int16_t remainder = 0;
        split<TypeParam>(x, 0, weight, remainder);
        ASSERT_EQ(weight, sign + low + (part >= 4096 ? 1 : 0)) << x;
        ASSERT_EQ(bits_of(join<TypeParam>(weight, remainder)), bits_of(x)) << x;
      }
    }
  }
}

TYPED_TEST(Halves, KeepAnOverwrittenWeightWhateverItsRemainder) {
  for (int bits = 0; bits < 65536; ++bits) {
    for (const int stale : {-32768, -1, 1, 32767}) {
      std::uint16_t weight = 0;
      std::int16_t remainder = 0;
      split<TypeParam>(join<TypeParam>(bits, static_cast<std::int16_t>(stale)), 0, weight, remainder);
      ASSERT_TRUE(std::isnan(widen<TypeParam>(bits)) ? std::isnan(widen<TypeParam>(weight)) : weight == bits)
          << bits;
    }
  }
}

/// The mean of `rounded(random)` over evenly spread random words.
template <class Rounded>
double mean_of(const Rounded& rounded) {
  double sum = 0;
  for (std::uint32_t i = 0; i < 4096; ++i) {
    sum += rounded((i << 20) + (1U << 19));
  }
  return sum / 4096;
}

TYPED_TEST(Halves, RoundAnEightBitRemainderWithoutBias) {
  for (const float x : normal(50, 1)) {
    const double mean = mean_of([&](std::uint32_t random) {
      std::uint16_t weight = 0;
      std::int8_t remainder = 0;
      split<TypeParam>(x, random, weight, remainder);
      return join<TypeParam>(weight, remainder);
    });
    EXPECT_EQ(mean, x);
  }
}

Extremes extremes_of(float a, float b) {
  Extremes extremes;
  for (const float value : {a, b, NAN, INFINITY}) {
    extremes.add(value);
  }
  return extremes;
}

template <class Grid>
void expect_unbiased_and_close(float largest, float x) {
  const float scale = Grid::scale(extremes_of(largest, x));
  const auto rounded = [&](std::uint32_t random) {
    return Grid::decode(Grid::encode(x, scale, random), scale);
  };
  const double spacing = std::max(std::abs(x), std::is_signed_v<typename Grid::Code> ? scale : 0) / 8;
  EXPECT_NEAR(mean_of(rounded), x, spacing / 4096) << x << " beside " << largest;
  EXPECT_NEAR(rounded(0), rounded(~0U), spacing);
  // A value on the grid stays where it is.
  EXPECT_EQ(Grid::encode(rounded(0), scale, ~0U), Grid::encode(x, scale, 0));
}

TEST(Blocks, RoundWithoutBiasOverTheirWholeRange) {
  for (const float largest : {1.0F, 1.875F, 1.876F, 1.9999F, 5e-7F, 2.5e-13F, 1e30F}) {
    for (const float ratio : {1.0F, 0.77F, 0.064F, 0.06F, 1e-3F, 1e-6F, 1e-9F}) {
      expect_unbiased_and_close<PositiveBlocks>(largest, largest * ratio);
      expect_unbiased_and_close<SignedBlocks>(largest, -largest * ratio);
    }
    expect_unbiased_and_close<SignedBlocks>(largest, 0);
    const float scale = PositiveBlocks::scale(extremes_of(largest, 0));
    EXPECT_GT(PositiveBlocks::decode(PositiveBlocks::encode(0, scale, 0), scale), 0);
  }
  EXPECT_NEAR(mean_of([](std::uint32_t random) { return widen<Bf16>(round_randomly(1.001F, random)); }),
              1.001, 2e-6);
}

TEST(Blocks, UseAFinerGridOverFewerOctaves) {
  for (const auto& [smallest, steps] : {std::pair{0.1F, 64}, {0.01F, 32}, {1e-4F, 16}, {1e-8F, 8}}) {
    const float scale = PositiveBlocks::scale(extremes_of(1, smallest));
    EXPECT_EQ(PositiveBlocks::decode(255 - steps, scale), 0.5F);
  }
}

TEST(Noise, IsUniformAndUncorrelated) {
  constexpr int steps = 20'000;
  const auto series = [](std::uint32_t id, int stream, std::int64_t element, int lag = 0) {
    std::vector<double> values(steps);
    for (int step = 0; step < steps; ++step) {
      values[step] = std::ldexp(Noise::draw(step + lag, id, stream).at(element), -32) - 0.5;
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
       {series(1, 0, 5), series(0, 1, 5), series(0, 0, 6), series(0, 0, 5 + 4096), series(0, 0, 5, 1)}) {
    EXPECT_NEAR(covariance(other), 0, 0.03);
  }
}

THALWEG_ON_DEVICES(Formats);

/// This runs the vector loops, which on x86-64 are written by hand, on every 16-bit value.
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
    parameter.remainder = remainders.view();
    parameter.step = step.data();
    const std::array groups{Group{Sgd{.lr = 0.75, .maximize = true}}};
    Engine engine;
    engine.prepare(groups, {&parameter, 1});
    engine.step(groups);

    const auto new_weights = weights.get();
    const auto new_remainders = remainders.get();
    for (std::size_t i = 0; i < all.size(); ++i) {
      const float x = join<Half>(all[i].bits, stale[i]);
      if (std::abs(x) < 0x1p-124F) {
        continue;  // The step flushes these.
      }
      std::uint16_t weight = 0;
      Remainder remainder = 0;
      split<Half>(x + 0.75F * widen<Half>(all[i].bits), Noise::draw(1, 0, max_states).at(i), weight,
                  remainder);
      ASSERT_EQ(std::pair(new_weights[i].bits, new_remainders[i]), std::pair(weight, remainder)) << i;
    }
  };
  check.operator()<Bf16, BFloat16, std::int16_t>();
  check.operator()<Bf16, BFloat16, std::int8_t>();
  check.operator()<Fp16, Float16, std::int16_t>();
  check.operator()<Fp16, Float16, std::int8_t>();
}

TEST_P(Formats, KeepUpdatesThatTheWeightCannotHold) {
  for (const int bits : {32, 8}) {
    const int steps = device().is_cuda() ? 20 : 1000;
    const Tensor weights(std::vector<double>(4096, 1), DType::bfloat16, device());
    const Tensor grads(std::vector<double>(4096, 1), DType::bfloat16, device());
    Optimizer optimizer(Adam{.lr = 1e-3 * 100 / std::max(steps, 100)}, {.state_bits = bits});
    optimizer.add("w", weights.view(), grads.view());
    while (optimizer.steps() < steps) {
      optimizer.step();
    }
    const auto values = weights.get();
    EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / 4096, 1 - steps * optimizer.lr(), 0.002);
  }
}

}  // namespace
}  // namespace thalweg::test
