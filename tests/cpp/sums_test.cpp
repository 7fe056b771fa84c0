#include <gmock/gmock.h>

#include "devices.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Doubles = std::vector<double>;

THALWEG_ON_DEVICES(LinearKernels);

TEST_P(LinearKernels, CombineMixedDtypesWithOneRounding) {
  constexpr std::size_t size = 70'003;
  const Tensor a(normal<double>(size, 1), DType::float32, device(), 1);
  const Tensor b(normal<double>(size, 2), DType::bfloat16, device());
  const Tensor c(normal<double>(size, 3), DType::float64, device());
  const std::array inputs{a.get(), b.get(), c.get()};
  Doubles exact(size);
  for (std::size_t i = 0; i < size; ++i) {
    const volatile double first = 0.3 * inputs[0][i];  // Volatile, so that no compiler fuses the sums.
    exact[i] = first - 2 * inputs[1][i] + inputs[2][i];
  }
  for (const DType dtype : {DType::float64, DType::float32, DType::bfloat16, DType::float16}) {
    const Tensor out(Doubles(size, NAN), dtype, device(), 3);
    Engine().combine(std::array{a.view(), b.view(), c.view()}, std::array{0.3, -2.0, 1.0}, out.view());
    EXPECT_TRUE(same_bits(out.get(), Tensor(exact, dtype, {}).get())) << name_of(dtype);
  }
}

TEST_P(LinearKernels, KeepIdenticalInputsBitForBit) {
  const Doubles values{-0.0, 1e-40, 0.3, -7e37, INFINITY};
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    const Tensor x(values, dtype, device());
    const Doubles before = x.get();
    Engine().combine(std::array{x.view(), x.view(), x.view()}, Doubles(3, 1.0 / 3), x.view());
    EXPECT_TRUE(same_bits(x.get(), before));
    EXPECT_NE(before[1], 0);
  }
}

TEST_P(LinearKernels, DitherMixesNeighboursWithoutBiasInAnyPieces) {
  constexpr std::int64_t size = 40'000;
  for (const auto& [dtype, step] : {std::pair{DType::bfloat16, 0x1p-7}, {DType::float16, 0x1p-10}}) {
    for (const double low : {1.0, 2 - step, -1 - step}) {
      const Tensor a(Doubles(size, low), dtype, device());
      const Tensor b(Doubles(size, low + step), dtype, device());
      const Tensor out(Doubles(size), dtype, device());
      Engine().combine(std::array{a.view(), b.view()}, std::array{0.75, 0.25}, out.view(), {}, Dither{7});
      const Doubles mixed = out.get();
      const auto moved = std::ranges::count(mixed, low + step);
      EXPECT_EQ(std::ranges::count(mixed, low), size - moved);
      EXPECT_NEAR(static_cast<double>(moved) / size, 0.25, 0.01);

      const std::array pieces{Tensor(Doubles(100, low), dtype, {}),
                              Tensor(Doubles(100, low + step), dtype, {})};
      Engine().combine(std::array{pieces[0].view(), pieces[1].view()}, std::array{0.75, 0.25},
                       pieces[0].view(), {}, Dither{7, 333});
      EXPECT_EQ(pieces[0].get(), Doubles(&mixed[333], &mixed[433]));

      Engine().combine(std::array{a.view(), a.view()}, std::array{0.7, 0.3}, out.view(), {}, Dither{7});
      EXPECT_EQ(out.get(), a.get());
    }
  }
}

TEST(HalfFloats, ConvertToAndFromNumbers) {
  EXPECT_EQ(BFloat16(0.5F).bits, 0x3f00);
  EXPECT_EQ(Float16(-2.0).bits, 0xc000);
  EXPECT_EQ(float{BFloat16(0.3F)}, 0.30078125F);
  EXPECT_EQ(float{Float16::from_bits(1)}, 0x1p-24F);
  static_assert(!std::is_constructible_v<BFloat16, std::uint16_t> && std::is_trivially_copyable_v<BFloat16>);
}

TEST_P(LinearKernels, GramSubtractsFirstAndAdds) {
  constexpr std::size_t size = 70'003;
  std::deque<Tensor> points;
  for (unsigned seed = 0; seed < 4; ++seed) {
    Doubles values = normal<double>(size, seed, 1e-3);
    for (double& value : values) {
      value += 1000;
    }
    points.emplace_back(values, seed == 2 ? DType::float64 : DType::float32, device(), seed);
  }
  const auto sums = array(Doubles(9, 1));
  Engine().gram(points[0].view(), std::array{points[1].view(), points[2].view(), points[3].view()},
                sums.view());
  const std::array values{points[0].get(), points[1].get(), points[2].get(), points[3].get()};
  for (std::size_t entry = 0; entry < 9; ++entry) {
    long double expected = 1;
    for (std::size_t i = 0; i < size; ++i) {
      const std::size_t other = entry % 3 == 2 ? entry / 3 : entry % 3;
      expected += (values[1 + entry / 3][i] - values[0][i]) * (values[1 + other][i] - values[0][i]);
    }
    EXPECT_NEAR(sums.get()[entry], static_cast<double>(expected), 1e-13);
  }
}

TEST(LinearArguments, AreChecked) {
  std::vector<float> x{1, 2, 3};
  Doubles sums(1);
  Engine engine;
  const TensorView all = std::span(x);
  const TensorView head = std::span(x).first(2);
  const TensorView tail = std::span(x).last(2);
  EXPECT_THAT(error_of([&] { engine.combine({&head, 1}, Doubles{2}, tail); }), HasSubstr("partly overlaps"));
  EXPECT_THAT(error_of([&] { engine.combine({&head, 1}, Doubles{2}, all); }), HasSubstr("shape (2)"));
  EXPECT_THAT(error_of([&] { engine.combine({&all, 1}, Doubles{2, 2}, all); }), HasSubstr("2 coefficients"));
  EXPECT_THAT(error_of([&] { engine.gram(all, std::vector(2, all), std::span(sums)); }),
              HasSubstr("must be 6"));
  EXPECT_THAT(error_of([&] { engine.gram(all, std::vector(33, all), std::span(sums)); }),
              HasSubstr("1 to 32"));
  EXPECT_THAT(x, ElementsAre(1, 2, 3));
}

}  // namespace
}  // namespace thalweg::test
