// The C++ rows of benchmarks/calls.py: each call beside the loop that a user would write for it.
// Usage: thalweg_calls ELEMENTS FILE. There are 16 tensors of that many elements.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <functional>
#include <string>
#include <thalweg/thalweg.hpp>

namespace {

using Floats = std::vector<float>;
using Call = std::function<void()>;

constexpr std::size_t tensors = 16;

/// Prints the median milliseconds of each. They take turns.
void race(const char* name, const Call& ours, const char* peer, const Call& theirs) {
  std::array<std::array<double, 15>, 2> times{};
  for (std::size_t round = 0; round < times[0].size(); ++round) {
    for (std::size_t side = 0; side < 2; ++side) {
      const auto start = std::chrono::steady_clock::now();
      (side == 0 ? ours : theirs)();
      times[side][round] =
          std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
    }
  }
  std::ranges::for_each(times, std::ranges::sort);
  std::printf("%s\t%s\t%g\t%g\n", name, peer, times[0][7], times[1][7]);
}

template <class Body>
void each(const Floats& values, const Body& body) {
#pragma omp parallel for simd if (parallel : values.size() > 100'000)
  for (std::size_t i = 0; i < values.size(); ++i) {
    body(i);
  }
}

struct ByHand {
  Floats m, v;

  explicit ByHand(std::size_t size) : m(size), v(size) {}

  void step(Floats& w, const Floats& g) {
    each(w, [&](std::size_t i) {
      m[i] = 0.9F * m[i] + 0.1F * g[i];
      v[i] = 0.999F * v[i] + 0.001F * g[i] * g[i];
      w[i] -= 1e-3F * m[i] / (std::sqrt(v[i]) + 1e-8F);
    });
  }
};

void run(std::size_t size, const std::string& path) {
  Floats w(tensors * size, 1);
  Floats g(w.size(), 0.5F);
  Floats other(w.size(), 2);
  const auto part = [&](Floats& all, std::size_t i) { return std::span(all).subspan(i * size, size); };
  const auto make = [&] {
    auto optimizer = std::make_unique<thalweg::Optimizer>(thalweg::Adam{});
    for (std::size_t i = 0; i < tensors; ++i) {
      optimizer->add(std::to_string(i), part(w, i), part(g, i));
    }
    return optimizer;
  };
  const char* const loop = "one flat loop";
  race(
      "Optimizer, add and a step", [&] { make()->step(); }, loop, [&] { ByHand(w.size()).step(w, g); });
  const auto ours = make();
  ByHand theirs(w.size());
  race(
      "step", [&] { ours->step(); }, loop, [&] { theirs.step(w, g); });

  const auto bytes = static_cast<std::streamsize>(w.size() * sizeof(float));
  const auto raw = [](Floats& values) { return reinterpret_cast<char*>(values.data()); };
  race(
      "save", [&] { ours->save(path); }, "a bare write",
      [&] {
        std::ofstream(path + ".raw", std::ios::binary)
            .write(raw(theirs.m), bytes)
            .write(raw(theirs.v), bytes);
      });
  race(
      "load", [&] { ours->load(path); }, "a bare read",
      [&] {
        std::ifstream(path + ".raw", std::ios::binary).read(raw(theirs.m), bytes).read(raw(theirs.v), bytes);
      });

  thalweg::Average& ema = ours->follow(thalweg::Ema{});
  race(
      "step with an EMA", [&] { ours->step(); }, "two flat loops",
      [&] {
        theirs.step(w, g);
        each(w, [&](std::size_t i) { other[i] += 0.01F * (w[i] - other[i]); });
      });
  race(
      "applied", [&] { ema.applied([] {}); }, "store, copy and restore",
      [&] {
        const Floats live = w;
        std::ranges::copy(other, w.begin());
        std::ranges::copy(live, w.begin());
      });
  const auto accumulate = [&] {
    for (std::size_t i = 0; i < tensors; ++i) {
      ours->accumulate(std::to_string(i), part(g, i));
    }
  };
  race("accumulate", accumulate, loop, [&] { each(w, [&](std::size_t i) { other[i] += g[i]; }); });

  const auto objective = [](std::span<const float> x, std::span<float> gradient) {
    std::ranges::copy(x, gradient.begin());
    return x[0];
  };
  race(
      "minimize", [&] { thalweg::minimize(objective, std::span(w), thalweg::Adam{}, {.max_steps = 5}); },
      loop,
      [&] {
        ByHand state(w.size());
        Floats gradient(w.size());
        for (int step = 0; step < 5; ++step) {
          objective(w, gradient);
          state.step(w, gradient);
        }
      });

  other[0] = g[1] = 7;
  thalweg::Plane plane({std::span(g)}, {std::span(other)}, {std::span(theirs.v)});
  const auto measure = [&]() -> thalweg::Metrics { return {{"loss", w[0]}}; };
  race(
      "Plane::evaluate", [&] { (void)plane.evaluate({std::span(w)}, measure, {.grid = 3}); }, loop,
      [&] {
        for (int point = 0; point < 12; ++point) {
          each(w, [&](std::size_t i) { w[i] = 0.2F * g[i] + 0.3F * other[i] + 0.5F * theirs.v[i]; });
        }
      });
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that ends the benchmark
  if (argc != 3) {
    return 2;
  }
  run(std::stoul(argv[1]), argv[2]);
}
