#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "thalweg/engine.hpp"
#include "thalweg/schedule.hpp"
#include "thalweg/tensor_ref.hpp"

namespace thalweg {

/// Stochastic weight averaging (Izmailov et al. 2018): the mean of the samples. Step i is sampled if
/// i > start and i − start is a multiple of `every`; skipped steps are not counted.
struct Swa {
  std::int64_t start = 0;
  std::int64_t every = 1;
  std::optional<Sawtooth> at{};  ///< Sample at this schedule's low points. `every` must then be 1.
  bool on_cpu = false;           ///< Keep the average of CUDA weights in pinned host memory.
};

/// An exponential moving average. The first sample is copied.
struct Ema {
  double decay = 0.999;
  std::int64_t start = 0;
  std::int64_t every = 1;
  bool on_cpu = false;
  bool warmup = true;  ///< Sample n decays by no more than n / (n + 9), so that the start is soon forgotten.
  std::optional<double> sigma_rel{};  ///< Use power_profile.hpp's profile, and not `decay` or `warmup`.
};

/// A running average of the caller's weights, held in at least float32. Make one by hand and `add` weights
/// to it, or get one from `Optimizer::follow`. Use it from one thread at a time.
class Average {
 public:
  explicit Average(const Swa& options, Execution execution = {});
  explicit Average(const Ema& options, Execution execution = {});
  Average(Average&&) noexcept;
  Average& operator=(Average&&) noexcept;
  ~Average();

  /// Adds weights, before the first sample. Their memory must outlive the average; the shape is copied.
  void add(std::string name, const TensorRef& weight);

  /// By hand, this counts one step and samples it if it is due. For an average that follows an optimizer,
  /// it takes one more sample at once.
  void update();

  /// Waits for the GPU, if the weights are on one.
  [[nodiscard]] std::int64_t samples() const;

  /// Rounds one tensor's average into `out`, which has its shape and device. Throws if there is no sample.
  void copy_to(std::string_view name, const TensorRef& out);

  /// Calls `use` while the weights hold the average, and restores them afterwards, also if it throws.
  void applied(const std::function<void()>& use);

  /// The average, its counts and `warmup`, but no other option. See `Optimizer::save`, whose file already
  /// includes the averages that follow it.
  void save(const std::filesystem::path& path) const;
  void load(const std::filesystem::path& path);

  struct Impl;

 private:
  friend class Optimizer;
  std::unique_ptr<Impl> impl_;
};

}  // namespace thalweg
