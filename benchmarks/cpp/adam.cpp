// Adam over 25 M floats beside ensmallen's, and over 2 floats. Each result is checked before it is timed.

#include <benchmark/benchmark.h>

#include <cmath>
#include <random>
#include <thalweg/thalweg.hpp>

#ifdef THALWEG_ENSMALLEN
#include <ensmallen.hpp>
#endif

namespace {

constexpr double lr = 1e-3;
// ensmallen adds eps before the bias correction. One this small makes its update equal to ours.
constexpr double eps = 1e-20;

struct Arrays {
  std::vector<float> weights;
  std::vector<float> gradient;

  explicit Arrays(std::int64_t size) : weights(size, 1), gradient(size) {
    std::minstd_rand random;
    std::uniform_real_distribution<float> draw(0.1F, 1);
    for (float& g : gradient) {
      g = draw(random);
    }
  }
};

/// Checks two steps against the paper's formula, with a gradient g and then −2g, and times further ones.
template <class Step>
void check_then_time(benchmark::State& state, Arrays& arrays, const Step& step) {
  step();
  for (float& g : arrays.gradient) {
    g *= -2;
  }
  step();
  const double m = (0.9 * 0.1 - 0.1 * 2) / (1 - 0.9 * 0.9);
  const double v = (0.999 * 0.001 + 0.001 * 4) / (1 - 0.999 * 0.999);
  const double expected = 1 - lr - lr * m / std::sqrt(v);
  for (const float weight : arrays.weights) {
    if (!(std::abs(weight - expected) < 2e-7)) {
      state.SkipWithError("the result is not Adam's");
      return;
    }
  }
  for ([[maybe_unused]] const auto iteration : state) {
    step();
  }
  state.SetItemsProcessed(state.iterations() * state.range(0));
}

void thalweg_adam(benchmark::State& state) {
  Arrays arrays(state.range(0));
  thalweg::Optimizer optimizer(thalweg::Adam{.lr = lr, .eps = eps});
  optimizer.add("weights", std::span(arrays.weights), std::span(arrays.gradient));
  check_then_time(state, arrays, [&] { optimizer.step(); });
}
BENCHMARK(thalweg_adam)->Arg(2)->Arg(25'000'000)->UseRealTime();

#ifdef THALWEG_ENSMALLEN
void ensmallen_adam(benchmark::State& state) {
  Arrays arrays(state.range(0));
  const arma::uword size = arrays.weights.size();
  arma::fmat weights(arrays.weights.data(), size, 1, /*copy_aux_mem=*/false, /*strict=*/true);
  const arma::fmat gradient(arrays.gradient.data(), size, 1, false, true);
  ens::AdamUpdate options(eps);
  ens::AdamUpdate::Policy<arma::fmat, arma::fmat> adam(options, size, 1);
  check_then_time(state, arrays, [&] { adam.Update(weights, lr, gradient); });
}
BENCHMARK(ensmallen_adam)->Arg(2)->Arg(25'000'000)->UseRealTime();
#endif

}  // namespace

BENCHMARK_MAIN();
