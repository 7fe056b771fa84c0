// Channels-last filters and transposed matrices, which each back end turns in its own way.

#include "cuda/variant.hpp"
#include "devices.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

/// The weights in logical order, the state and the average, after two steps.
std::vector<double> train(const Dims& shape, Precision storage, Device device, bool weight_last,
                          bool grad_last) {
  const std::int64_t length = shape[1] * shape[2] * shape[3];
  const Dims last{length, 1, shape[3] * shape[1], shape[1]};
  const auto in_layout = [&](const Tensor& tensor, bool channels_last) {
    return tensor.view().with_shape(shape, channels_last ? std::span(last) : std::span<const std::int64_t>());
  };
  const auto place = [&](std::int64_t i, bool channels_last) {
    const std::int64_t taps = shape[2] * shape[3];
    return channels_last ? i / length * length + i % taps * shape[1] + i % length / taps : i;
  };
  const auto draw = [&](unsigned seed, bool channels_last) {
    const auto values = normal<double>(shape[0] * length, seed);
    auto laid_out = values;
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      laid_out[place(i, channels_last)] = values[i];
    }
    return laid_out;
  };
  const Tensor weight(draw(0, weight_last), storage.dtype, device);
  Tensor grad(draw(1, grad_last), storage.dtype, device);
  Optimizer optimizer(Rmsprop{.momentum = 0.5}, {.state_bits = storage.state_bits});
  optimizer.add("w", in_layout(weight, weight_last), in_layout(grad, grad_last));
  Average& average = optimizer.follow(Swa{});
  optimizer.step();
  grad.set(draw(2, grad_last));
  optimizer.step();

  const Tensor averaged(draw(0, false), DType::float64, device);
  average.copy_to("w", in_layout(averaged, false));
  std::vector<double> all = averaged.get();
  const std::vector<double> stored = weight.get();
  for (std::int64_t i = 0; i < std::ssize(stored); ++i) {
    all.push_back(stored[place(i, weight_last)]);
  }
  std::ranges::copy(optimizer.state("w", "square_avg"), std::back_inserter(all));
  return all;
}

THALWEG_ON_DEVICES(Filters);

TEST_P(Filters, GiveTheBitsOfContiguousOnes) {
  const std::vector<Dims> shapes{{70, 16, 3, 3},  {9, 67, 3, 3},  {3, 300, 3, 3}, {40, 70, 1, 2},
                                 {20, 130, 1, 3}, {40, 32, 2, 2}, {12, 50, 1, 7}, {30, 9, 4, 4},
                                 {50, 4, 5, 5},   {11, 13, 3, 9}, {5, 33, 4, 8},  {32, 3, 7, 7},
                                 {200, 3, 3, 3}};
  const std::array<Precision, 4> some{
      {{DType::bfloat16, 8}, {DType::float32, 8}, {DType::float16, 32}, {DType::float64, 8}}};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    for (const Precision storage : {some[0], some[1 + i % 3]}) {
      SCOPED_TRACE(testing::PrintToString(shapes[i]) + name_of(storage.dtype));
      const auto expected = train(shapes[i], storage, {}, false, false);
      EXPECT_TRUE(same_bits(train(shapes[i], storage, device(), true, true), expected));
      EXPECT_TRUE(same_bits(train(shapes[i], storage, device(), i % 2 == 0, i % 2 != 0), expected));
    }
  }
}

TEST(Matrices, GiveTheSameBitsWhenTransposed) {
  const auto train = [](const Dims& shape, Precision storage, bool weight_turned, bool grad_turned) {
    const auto place = [&](std::int64_t i, bool turned) {
      return turned ? i % shape[1] * shape[0] + i / shape[1] : i;
    };
    const auto draw = [&](unsigned seed, bool turned) {
      const auto values = normal<double>(shape[0] * shape[1], seed);
      auto laid_out = values;
      for (std::int64_t i = 0; i < std::ssize(values); ++i) {
        laid_out[place(i, turned)] = values[i];
      }
      return Tensor(laid_out, storage.dtype, {});
    };
    const Tensor weight = draw(0, weight_turned);
    const Tensor grad = draw(1, grad_turned);
    const auto strides = [&](bool turned) { return turned ? Dims{1, shape[0]} : Dims{shape[1], 1}; };
    Optimizer optimizer(AdamW{}, {.state_bits = storage.state_bits});
    optimizer.add("w", weight.view().with_shape(shape, strides(weight_turned)),
                  grad.view().with_shape(shape, strides(grad_turned)));
    optimizer.step();
    optimizer.step();
    std::vector<double> all = optimizer.state("w", "exp_avg_sq");
    const std::vector<double> stored = weight.get();
    for (std::int64_t i = 0; i < std::ssize(stored); ++i) {
      all.push_back(stored[place(i, weight_turned)]);
    }
    return all;
  };
  for (const Dims& shape : {Dims{131, 256}, {131, 640}, {70, 100}, {33, 1001}, {2, 4099}, {300, 65}}) {
    for (const Precision storage :
         {Precision{DType::bfloat16, 8}, {DType::float32, 8}, {DType::float16, 32}}) {
      SCOPED_TRACE(testing::PrintToString(shape) + name_of(storage.dtype));
      const auto expected = train(shape, storage, false, false);
      EXPECT_TRUE(same_bits(train(shape, storage, true, true), expected));
      EXPECT_TRUE(same_bits(train(shape, storage, true, false), expected));
      EXPECT_TRUE(same_bits(train(shape, storage, false, true), expected));
    }
  }
}

TEST(GpuLayout, FindsABlocksRowWithNoDivision) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 20'000; ++trial) {
    const std::int64_t per_row = (random() >> (1 + trial % 31)) | 1U << trial % 2;
    const std::int64_t rows = std::numeric_limits<std::int32_t>::max() / per_row;
    core::Job job;
    job.blocks = {rows, per_row * block_size, per_row};
    const cuda::Layout layout = cuda::layout_of(job, nullptr);
    for (const std::uint64_t block : {per_row - 1, (rows - 1) * per_row, rows * per_row - 1}) {
      ASSERT_EQ(block * layout.multiplier >> layout.shift, block / per_row);
    }
  }
}

}  // namespace
}  // namespace thalweg::test
