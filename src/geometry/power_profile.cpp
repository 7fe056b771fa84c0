#include "thalweg/power_profile.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "plan/message.hpp"

namespace thalweg {
namespace {

/// A snapshot is left out if the others make up all but this share of its profile's squared norm. With less,
/// the coefficients would grow until they brought out the snapshots' rounding errors.
constexpr double least_novelty = 1e-8;

struct Profile {
  double steps;
  double power;
};

double product(const Profile& a, const Profile& b) {
  if (a.steps > b.steps) {
    return product(b, a);
  }
  return (a.power + 1) * (b.power + 1) * std::pow(a.steps / b.steps, b.power) /
         ((a.power + b.power + 1) * b.steps);
}

/// Least squares, by Cholesky's method on the profiles' Gram matrix.
std::vector<double> solve(std::span<const Profile> profiles, const Profile& target) {
  std::vector<std::size_t> kept;
  std::vector<std::vector<double>> rows;
  const auto row_of = [&](const Profile& profile) {
    std::vector<double> row;
    for (std::size_t k = 0; k < kept.size(); ++k) {
      const double known = std::inner_product(row.begin(), row.end(), rows[k].begin(), 0.0);
      row.push_back((product(profile, profiles[kept[k]]) - known) / rows[k][k]);
    }
    return row;
  };
  // The newest come first, so that it is an older one that is left out.
  std::vector<std::size_t> order(profiles.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](std::size_t i) { return std::pair(profiles[i].steps, i); });
  for (const std::size_t i : order) {
    std::vector<double> row = row_of(profiles[i]);
    const double own = product(profiles[i], profiles[i]);
    const double rest = own - std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    if (rest > least_novelty * own) {
      row.push_back(std::sqrt(rest));
      rows.push_back(std::move(row));
      kept.push_back(i);
    }
  }
  std::vector<double> rest = row_of(target);
  std::vector<double> shares(profiles.size());
  for (std::size_t k = kept.size(); k-- > 0;) {
    shares[kept[k]] = rest[k] / rows[k][k];
    for (std::size_t j = 0; j < k; ++j) {
      rest[j] -= rows[k][j] * shares[kept[k]];
    }
  }
  return shares;
}

}  // namespace

double power_exponent(double sigma_rel) {
  if (!(sigma_rel >= 1e-4 && sigma_rel <= 0.2887)) {
    refuse("sigma_rel is ", sigma_rel, "; it must be from 0.0001 to 0.2887");
  }
  // The relative variance, (γ + 1) / ((γ + 2)²(γ + 3)), falls as γ rises from 0.
  double low = 0;
  double high = 1 / sigma_rel;
  for (int i = 0; i < 100; ++i) {
    const double middle = (low + high) / 2;
    const double variance = (middle + 1) / ((middle + 2) * (middle + 2) * (middle + 3));
    (variance > sigma_rel * sigma_rel ? low : high) = middle;
  }
  return low;
}

PostHoc post_hoc(std::span<const Snapshot> snapshots, double sigma_rel) {
  if (snapshots.empty() || snapshots.size() > PostHoc::max_snapshots) {
    refuse("there are ", snapshots.size(), " snapshots; there must be 1 to ", PostHoc::max_snapshots);
  }
  std::vector<Profile> profiles;
  for (const Snapshot& snapshot : snapshots) {
    if (!(snapshot.steps >= 1 && snapshot.steps <= 0x1p63)) {
      refuse("a snapshot is from after ", snapshot.steps, " steps; it must have a sample");
    }
    profiles.push_back({snapshot.steps, power_exponent(snapshot.sigma_rel)});
  }
  const Profile target{std::ranges::max(profiles, {}, &Profile::steps).steps, power_exponent(sigma_rel)};
  std::vector<double> shares = solve(profiles, target);
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) {
    share /= total;
  }
  double squared = product(target, target);
  for (std::size_t i = 0; i < shares.size(); ++i) {
    squared -= 2 * shares[i] * product(profiles[i], target);
    for (std::size_t j = 0; j < shares.size(); ++j) {
      squared += shares[i] * shares[j] * product(profiles[i], profiles[j]);
    }
  }
  return {std::move(shares), std::sqrt(std::max(squared, 0.0) / product(target, target))};
}

}  // namespace thalweg
