// Trains the same libtorch model with its own AdamW and with ours, checks that they agree, and times their
// steps.

#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <chrono>
#include <cstdio>
#include <thalweg/torch.hpp>

namespace {

torch::nn::Sequential make_model() {
  torch::manual_seed(0);
  torch::nn::Sequential model;
  for (int layer = 0; layer < 8; ++layer) {
    model->push_back(torch::nn::Linear(1024, 1024));
  }
  return model;
}

/// Returns the fastest step's milliseconds.
template <class AnyOptimizer>
double train(torch::nn::Sequential& model, AnyOptimizer& optimizer) {
  std::chrono::duration<double, std::milli> fastest(1e9);
  for (int step = 0; step < 10; ++step) {
    optimizer.zero_grad();
    model->forward(torch::randn({4, 1024})).square().mean().backward();
    const auto start = std::chrono::steady_clock::now();
    optimizer.step();
    fastest = std::min<decltype(fastest)>(fastest, std::chrono::steady_clock::now() - start);
  }
  return fastest.count();
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): that fails the test
  torch::nn::Sequential theirs = make_model();
  torch::optim::AdamW stock(theirs->parameters(), torch::optim::AdamWOptions(1e-4).eps(1e-6));
  const double their_ms = train(theirs, stock);

  torch::nn::Sequential model = make_model();
  thalweg::TorchOptimizer ours(model->named_parameters(), thalweg::AdamW{.lr = 1e-4, .eps = 1e-6});
  const double our_ms = train(model, ours);
  std::printf("AdamW on 8 M parameters: libtorch %.1f ms, Thalweg %.1f ms\n", their_ms, our_ms);

  for (const auto& item : model->named_parameters()) {
    if (!torch::allclose(item.value(), theirs->named_parameters()[item.key()], 0, 1e-6)) {
      std::printf("%s differs\n", item.key().c_str());
      return 1;
    }
  }
  model->to(torch::kDouble);
  try {
    ours.step();
  } catch (const std::invalid_argument&) {
    return 0;
  }
  return 1;
}
