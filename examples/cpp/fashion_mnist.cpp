// Trains a small Eigen network on Fashion-MNIST (Xiao, Rasul and Vollgraf 2017) with SWA, and writes the
// plane through its last three samples for `thalweg plot`.

#include <zlib.h>

#include <Eigen/Core>
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <thalweg/thalweg.hpp>

namespace {

using Eigen::MatrixXf;
using Eigen::VectorXf;

constexpr int pixels = 28 * 28;
constexpr int hidden = 128;
constexpr int classes = 10;

struct Images {
  MatrixXf inputs;  ///< One image a column.
  Eigen::VectorXi labels;

  template <class Indices>
  [[nodiscard]] Images pick(const Indices& indices) const {
    return {inputs(Eigen::all, indices), labels(indices)};
  }
};

/// The bytes after the header of an IDX file, which may be compressed.
std::vector<std::uint8_t> read_idx(const std::filesystem::path& path, int header, int count) {
  std::vector<std::uint8_t> bytes(header + count);
  gzFile file = gzopen(path.c_str(), "rb");
  const int read = gzread(file, bytes.data(), bytes.size());
  gzclose(file);
  if (read != header + count) {
    throw std::runtime_error(path.string() + " is missing, damaged or too short");
  }
  return {bytes.begin() + header, bytes.end()};
}

Images read_images(const std::filesystem::path& folder, const std::string& part, int count) {
  using Bytes = Eigen::MatrixX<std::uint8_t>;
  const auto inputs = read_idx(folder / (part + "-images-idx3-ubyte.gz"), 16, count * pixels);
  const auto labels = read_idx(folder / (part + "-labels-idx1-ubyte.gz"), 8, count);
  if (*std::max_element(labels.begin(), labels.end()) >= classes) {
    throw std::runtime_error("a label in " + folder.string() + " is above 9");
  }
  // The training pixels have mean 73 and standard deviation 90.
  return {(Bytes::Map(inputs.data(), pixels, count).cast<float>().array() - 73) / 90,
          Bytes::Map(labels.data(), count, 1).cast<int>()};
}

struct Network {
  MatrixXf w1 = MatrixXf::Zero(hidden, pixels);
  VectorXf b1 = VectorXf::Zero(hidden);
  MatrixXf w2 = MatrixXf::Zero(classes, hidden);
  VectorXf b2 = VectorXf::Zero(classes);

  [[nodiscard]] thalweg::Weights weights() {
    const auto flat = [](auto& m) { return std::span(m.data(), m.size()); };
    return {flat(w1), flat(b1), flat(w2), flat(b2)};
  }
};

struct Score {
  double loss = 0;
  double accuracy = 0;  ///< In percent.
};

/// Cross-entropy after one ReLU layer, and its gradient if that is asked for.
Score run(const Network& net, const Images& images, Network* gradient = nullptr) {
  const auto count = static_cast<float>(images.labels.size());
  const MatrixXf active = ((net.w1 * images.inputs).colwise() + net.b1).cwiseMax(0);
  MatrixXf out = (net.w2 * active).colwise() + net.b2;
  Score score;
  for (Eigen::Index i = 0; i < out.cols(); ++i) {
    auto column = out.col(i).array();
    const int label = images.labels[i];
    column -= column.maxCoeff();
    const float total = column.exp().sum();
    score.loss += (std::log(total) - column[label]) / count;
    score.accuracy += column[label] == 0 ? 100.0 / count : 0;
    column = column.exp() / (total * count);  // From here on, the loss's derivative.
    column[label] -= 1 / count;
  }
  if (gradient != nullptr) {
    const MatrixXf back = (active.array() > 0).select(net.w2.transpose() * out, 0);
    gradient->w2 = out * active.transpose();
    gradient->b2 = out.rowwise().sum();
    gradient->w1 = back * images.inputs.transpose();
    gradient->b1 = back.rowwise().sum();
  }
  return score;
}

void train(const std::filesystem::path& folder, const std::filesystem::path& output) {
  constexpr int samples = 60'000;
  constexpr int batch = 100;
  constexpr int epoch = samples / batch;
  constexpr int plain_epochs = 7;
  constexpr int cycles = 5;
  const Images training = read_images(folder, "train", samples);
  const Images test = read_images(folder, "t10k", 10'000);

  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  Network net;
  Network gradient;
  for (MatrixXf* w : {&net.w1, &net.w2}) {
    *w = w->unaryExpr([&](float) { return normal(random) / std::sqrt(static_cast<float>(w->cols())); });
  }

  const thalweg::Sawtooth sawtooth{.high = 0.03, .low = 0.01, .cycle = epoch};
  thalweg::Optimizer optimizer(thalweg::Sgd{.momentum = 0.9, .weight_decay = 5e-4},
                               {.max_grad_norm = 5, .schedule = sawtooth});
  optimizer.add("w1", net.w1, gradient.w1);
  optimizer.add("w2", net.w2, gradient.w2);
  const std::size_t undecayed = optimizer.add_group(thalweg::Sgd{.momentum = 0.9}, {.schedule = sawtooth});
  optimizer.add("b1", net.b1, gradient.b1, undecayed);
  optimizer.add("b2", net.b2, gradient.b2, undecayed);
  thalweg::Average& swa = optimizer.follow(thalweg::Swa{.start = plain_epochs * epoch, .at = sawtooth});

  std::vector<int> order(samples);
  std::iota(order.begin(), order.end(), 0);
  std::array<Network, 3> last;
  for (int e = 1; e <= plain_epochs + cycles; ++e) {
    std::shuffle(order.begin(), order.end(), random);
    for (int first = 0; first < samples; first += batch) {
      run(net, training.pick(Eigen::VectorXi::Map(&order[first], batch)), &gradient);
      optimizer.step();
    }
    std::printf("epoch %2d: test accuracy %.2f%%\n", e, run(net, test).accuracy);
    last = {last[1], last[2], net};
  }
  Network average;
  swa.applied([&] { average = net; });
  std::printf("average of %d samples: test accuracy %.2f%%\n", static_cast<int>(swa.samples()),
              run(average, test).accuracy);

  const Images some = training.pick(Eigen::seqN(0, 2000));
  const auto measure = [&]() -> thalweg::Metrics {
    const Score score = run(net, some);
    return {{"train loss", score.loss}, {"train error, %", 100 - score.accuracy}};
  };
  thalweg::Plane plane(last[0].weights(), last[1].weights(), last[2].weights());
  plane.evaluate(net.weights(), measure, {.points = {{"SWA", average.weights()}}}).save(output);
  std::printf("wrote %s: draw it with `thalweg plot`\n", output.c_str());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 || std::filesystem::path(argv[2]).extension() != ".json") {
    std::fputs("usage: fashion_mnist FOLDER_OF_IDX_GZ_FILES OUTPUT.json\n", stderr);
    return 2;
  }
  train(argv[1], argv[2]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
