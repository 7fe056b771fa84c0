#include <gmock/gmock.h>

#include <Eigen/Core>
#include <filesystem>

#include "devices.hpp"
#include "temporary_folder.hpp"

namespace thalweg::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

using Columns = Eigen::MatrixXd;
using Rows = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

static_assert(!Matrix<decltype(Columns() + Columns())>, "an expression has no memory to step");

Columns numbers(Eigen::Index rows, Eigen::Index columns, unsigned seed = 1) {
  return Columns::Map(normal<double>(rows * columns, seed).data(), rows, columns);
}

/// Two steps of momentum, and their mean, beside Eigen's own arithmetic.
template <class Weight, class Grad>
void expect_steps(Weight&& weight, const Grad& grad) {
  const Columns start = weight;
  const Columns& g = grad;
  Optimizer optimizer(Sgd{.lr = 1, .momentum = 0.5});
  optimizer.add("w", std::forward<Weight>(weight), grad);
  Average& average = optimizer.follow(Swa{});
  optimizer.step();
  optimizer.step();
  EXPECT_TRUE(Columns(weight).isApprox(start - 2.5 * g));
  const std::vector<double> velocity = optimizer.state("w", "momentum_buffer");
  EXPECT_TRUE(Rows::Map(velocity.data(), g.rows(), g.cols()).isApprox(1.5 * g));
  Rows by_row(g.rows(), g.cols());
  Columns by_column(g.rows(), g.cols());
  average.copy_to("w", by_row);
  average.copy_to("w", by_column);
  EXPECT_TRUE(by_row.isApprox(start - 1.75 * g));
  EXPECT_EQ(by_row, by_column);
}

TEST(Eigen, EitherOrderOfWeightGoesWithEitherOfGradient) {
  for (const auto& [rows, columns] : {std::pair(3, 3), {2, 5}, {1, 4}, {4, 1}, {1, 1}, {0, 3}}) {
    Columns by_column = numbers(rows, columns);
    Rows by_row = by_column;
    const Columns grad = numbers(rows, columns, 2);
    expect_steps(by_column, grad);
    expect_steps(by_column, Rows(grad));
    expect_steps(by_row, grad);
    expect_steps(by_row, Rows(grad));
  }
}

TEST(Eigen, TakesArraysMapsBlocksAndTransposes) {
  const Columns grad = numbers(6, 6, 2);
  Eigen::Array33d array = numbers(3, 3);
  expect_steps(array, grad.block<3, 3>(1, 2));
  Columns whole = numbers(6, 6);
  expect_steps(Rows::Map(whole.data(), 4, 6), grad.topRows(4));
  expect_steps(whole.transpose(), grad);
  expect_steps(whole.row(2), grad.col(1).transpose());
  expect_steps(whole.diagonal(), grad.col(0));
  expect_steps(Eigen::Ref<Columns>(whole.leftCols(2)), grad.middleRows(1, 2).transpose());

  Columns expected = whole;
  expect_steps(whole.block(1, 2, 3, 2), grad.block(0, 0, 3, 2));
  expected.block(1, 2, 3, 2) -= 2.5 * grad.block(0, 0, 3, 2);
  EXPECT_TRUE(whole.isApprox(expected));
}

TEST(Eigen, EightBitStateOfAColumnMajorMatrixFollowsItsMemory) {
  // Its rows are too short for 8-bit blocks, but its columns are not.
  Eigen::MatrixXf matrix = numbers(200, 30).cast<float>();
  const Eigen::MatrixXf grad = numbers(200, 30, 2).cast<float>();
  std::vector<float> flat(matrix.data(), matrix.data() + matrix.size());
  std::vector<float> exact = flat;
  const auto train = [](const TensorRef& w, const TensorRef& g, int bits) {
    Optimizer optimizer(Adam{}, {.state_bits = bits});
    optimizer.add("w", w, g);
    for (int i = 0; i < 3; ++i) {
      optimizer.step();
    }
  };
  const std::array<std::int64_t, 2> shape{30, 200};
  const std::span<const float> flat_grad(grad.data(), flat.size());
  train(matrix, grad, 8);
  train(TensorView(std::span(flat)).with_shape(shape), flat_grad, 8);
  train(std::span(exact), flat_grad, 32);
  EXPECT_TRUE(same_bits(flat, {matrix.data(), matrix.data() + matrix.size()}));
  EXPECT_FALSE(same_bits(flat, exact));
}

TEST(Eigen, FollowsAMatrixThatAssignmentMoves) {
  Columns weight = Columns::Zero(2, 3);
  Columns grad = Columns::Zero(2, 3);
  Optimizer optimizer(Sgd{.lr = 1});
  optimizer.add("w", weight, grad);
  Average average(Swa{});
  average.add("w", weight);
  optimizer.step();
  const double* before = grad.data();
  grad = numbers(2, 3, 1);
  ASSERT_NE(grad.data(), before);
  weight = numbers(2, 3, 2);
  optimizer.step();
  optimizer.step([&] { grad = numbers(2, 3, 3); });
  average.update();
  const Columns expected = numbers(2, 3, 2) - numbers(2, 3, 1) - numbers(2, 3, 3);
  EXPECT_EQ(weight, expected);
  weight = numbers(2, 3, 4);
  average.applied([&] { EXPECT_EQ(weight, expected); });

  grad.resize(3, 2);
  EXPECT_EQ(error_of([&] { optimizer.step(); }),
            "parameter \"w\": an Eigen object has been resized from (2, 3) to (3, 2)");
  EXPECT_EQ(weight, numbers(2, 3, 4));
}

TEST(Eigen, ErrorsGiveShapesAsTheCallerSeesThem) {
  Columns weight = numbers(2, 3);
  const Columns grad = numbers(3, 2);
  Optimizer optimizer(Sgd{});
  EXPECT_THAT(error_of([&] { optimizer.add("w", weight, grad); }),
              HasSubstr("the gradient has shape (3, 2) but the weight has (2, 3)"));
  EXPECT_THAT(error_of([&] { optimizer.add("w", grad, grad); }), HasSubstr("the weight is read-only"));
}

TEST(Eigen, AFileDoesNotLoadIntoTheOtherOrder) {
  const TemporaryFolder folder;
  Columns by_column = numbers(3, 3);
  Rows by_row = by_column;
  Optimizer saved(Adam{});
  Optimizer other(Adam{});
  saved.add("w", by_column, {});
  other.add("w", by_row, {});
  saved.save(folder / "state", Optimizer::Contents::state_and_weights);
  EXPECT_THAT(error_of<std::runtime_error>([&] { other.load(folder / "state"); }),
              HasSubstr("state/0/w/exp_avg float64 (3, 3) transposed"));
  by_column.setZero();
  saved.load(folder / "state", Optimizer::Contents::state_and_weights);
  EXPECT_EQ(by_column, by_row);
}

TEST(Eigen, MinimizeSolvesLeastSquares) {
  const Columns a = numbers(20, 3);
  const Columns solution = numbers(3, 2, 2);
  const auto residual = [&](const Columns& x, Columns& gradient) {
    const Columns error = a * (x - solution);
    gradient = Columns(a.transpose() * error);
    return error.squaredNorm() / 2;
  };
  Columns whole = Columns::Zero(5, 5);
  EXPECT_TRUE(check_gradient(residual, whole.block(1, 1, 3, 2)).ok);
  EXPECT_EQ(minimize(residual, whole.block(1, 1, 3, 2), Nag{.lr = 0.01}).stop, Stop::converged);
  EXPECT_TRUE(whole.block(1, 1, 3, 2).isApprox(solution, 1e-6));
  EXPECT_EQ((whole.array() != 0).count(), 6);

  Columns x = Columns::Zero(3, 2);
  const auto wrong = [&](const Columns& at, Columns& gradient) {
    const double value = residual(at, gradient);
    gradient(1, 0) *= 2;
    return value;
  };
  EXPECT_EQ(check_gradient(wrong, x).index, 2);
}

TEST(Eigen, MinimizeTakesFixedSizeFloatsByMinibatch) {
  Eigen::Vector2f x(0, 0);
  const auto objective = [](const Eigen::Vector2f& at, Eigen::Vector2f& gradient, Batch /*batch*/) {
    gradient = at - Eigen::Vector2f(1, 2);
    return gradient.squaredNorm() / 2;
  };
  EXPECT_EQ(minimize(objective, x, Sgd{.lr = 1}, {.batches = Batches{4, 2}}).stop, Stop::converged);
  EXPECT_THAT((std::array{x[0], x[1]}), ElementsAre(1, 2));
}

}  // namespace
}  // namespace thalweg::test
