// Minimizes three test functions with every rule, and writes the paths for draw_paths.py.

#include <cmath>
#include <cstdio>
#include <fstream>
#include <string>
#include <thalweg/thalweg.hpp>

namespace {

using Point = std::array<double, 2>;

double rosenbrock(std::span<const double> p, std::span<double> gradient) {
  const double bend = p[1] - p[0] * p[0];
  gradient[0] = -400 * p[0] * bend - 2 * (1 - p[0]);
  gradient[1] = 200 * bend;
  return 100 * bend * bend + (1 - p[0]) * (1 - p[0]);
}

double beale(std::span<const double> p, std::span<double> gradient) {
  double value = 0;
  for (const auto& [power, target] : {std::pair(1, 1.5), {2, 2.25}, {3, 2.625}}) {
    const double error = target + p[0] * (std::pow(p[1], power) - 1);
    value += error * error;
    gradient[0] += 2 * error * (std::pow(p[1], power) - 1);
    gradient[1] += 2 * error * p[0] * power * std::pow(p[1], power - 1);
  }
  return value;
}

/// A saddle at the origin, between minima at (0, ±1).
double saddle(std::span<const double> p, std::span<double> gradient) {
  gradient[0] = 2 * p[0];
  gradient[1] = 4 * p[1] * (p[1] * p[1] - 1);
  return p[0] * p[0] + std::pow(p[1] * p[1] - 1, 2);
}

/// Each function's least value is 0.
struct Problem {
  const char* name;
  double (*objective)(std::span<const double>, std::span<double>);
  Point start, minimum;
  Point low, high;  ///< The corners of its picture.
};

struct Run {
  double lr = 0;
  thalweg::Summary summary{.value = INFINITY};
  std::vector<Point> path{};
};

std::vector<std::pair<std::string, thalweg::Rule>> every_rule() {
  std::vector<std::pair<std::string, thalweg::Rule>> rules;
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    for (const thalweg::Rule& rule : {thalweg::Rule(std::in_place_index<I>)...}) {
      rules.emplace_back(name_of(rule), rule);
    }
  }
  (std::make_index_sequence<std::variant_size_v<thalweg::Rule>>());
  rules.emplace(rules.begin() + 1, "Momentum", thalweg::Sgd{.momentum = 0.9});
  return rules;
}

/// No one rate suits all rules. This takes the best of those that neither leap nor zigzag for long.
Run best_run(const Problem& problem, const thalweg::Rule& rule) {
  constexpr std::int64_t steps = 20'000;
  Run best;
  for (int halvings = 0; halvings < 18; ++halvings) {
    Run run{.lr = std::ldexp(8, -halvings)};
    Point x = problem.start;
    double length = 0;
    const auto record_while_tidy = [&](const thalweg::Progress&) {
      const Point last = run.path.empty() ? x : run.path.back();
      run.path.push_back(x);
      const double stride = std::hypot(x[0] - last[0], x[1] - last[1]);
      length += stride;
      return stride > 0.3 || length > 30;
    };
    run.summary =
        thalweg::minimize(problem.objective, std::span(x), rule,
                          {.max_steps = steps,
                           .grad_tolerance = 1e-3,
                           .callback = record_while_tidy,
                           .optimizer = {.schedule = thalweg::Cosine{.from = run.lr, .steps = steps}}});
    if (run.summary.stop == thalweg::Stop::converged) {
      return run;
    }
    if (run.summary.stop == thalweg::Stop::max_steps && run.summary.value < best.summary.value) {
      best = run;
    }
  }
  return best;
}

void write_contours(std::ostream& out, const Problem& problem) {
  constexpr int side = 200;
  for (int i = 0; i < side * side; ++i) {
    const int row = i / side;
    const Point p{std::lerp(problem.low[0], problem.high[0], i % side / (side - 1.0)),
                  std::lerp(problem.low[1], problem.high[1], row / (side - 1.0))};
    Point unused{};
    out << problem.name << ",grid," << p[0] << "," << p[1] << "," << problem.objective(p, unused) << "\n";
  }
  out << problem.name << ",minimum," << problem.minimum[0] << "," << problem.minimum[1] << ",0\n";
}

}  // namespace

int main(int argc, char** argv) {
  std::ofstream out(argc == 2 ? argv[1] : "");
  if (!out) {
    std::fputs("usage: paths OUTPUT.csv, in a folder that can be written\n", stderr);
    return 2;
  }
  out << "function,series,x,y,value\n";
  bool all_arrived = true;
  for (Problem problem : {Problem{"Rosenbrock", rosenbrock, {-1.2, 1}, {1, 1}, {-1.6, -0.6}, {1.4, 1.6}},
                          Problem{"Beale", beale, {1.2, 1.4}, {3, 0.5}, {-0.2, -1}, {3.6, 1.8}},
                          Problem{"Saddle", saddle, {-1.5, 1e-3}, {0, 1}, {-1.7, -0.4}, {0.9, 1.5}}}) {
    if (!thalweg::check_gradient(problem.objective, std::span(problem.start)).ok) {
      std::fprintf(stderr, "the gradient of %s is wrong\n", problem.name);
      return 1;
    }
    write_contours(out, problem);
    for (const auto& [name, rule] : every_rule()) {
      const Run run = best_run(problem, rule);
      std::printf("%-10s  %-8s  lr %-8.2g  %-9s after %5d steps at %.1e\n", problem.name, name.c_str(),
                  run.lr, name_of(run.summary.stop), static_cast<int>(run.summary.steps), run.summary.value);
      all_arrived = all_arrived && run.summary.value < 0.01;
      for (const Point& p : run.path) {
        out << problem.name << "," << name << "," << p[0] << "," << p[1] << ",\n";
      }
    }
  }
  return all_arrived && out.flush() ? 0 : 1;
}
