#pragma once

#include <deque>
#include <map>

#include "engine/tensors.hpp"
#include "standalone/state_file.hpp"
#include "thalweg/average.hpp"

namespace thalweg {

struct Average::Impl {
  struct Averaged {
    std::string name;
    core::Borrowed weight;
    TensorView remainder;  ///< The optimizer's.
    core::Owned accumulator;

    [[nodiscard]] TensorView weight_view() const {
      return core::naming(name, [&] { return weight.view(); });
    }
  };

  Sampling sampling;
  std::optional<Sawtooth> at;
  cuda::Residence residence;
  Execution execution;

  std::deque<Averaged> entries{};
  std::map<std::string, std::size_t, std::less<>> index{};
  /// Steps seen and samples taken, on the first weight's device.
  core::Owned counts{};
  core::Owned warmup{};  ///< `sampling.warmup`, on its way to a file or from one.
  Engine engine{};
  std::vector<Parameter> parameters{};  ///< Kept, like the next, so that a warm update allocates nothing.
  std::vector<TensorView> accumulators{};
  bool follows = false;
  bool is_applied = false;

  /// Checks a weight and makes its accumulator, but does not add it yet.
  [[nodiscard]] Averaged make_entry(std::string name, const core::Borrowed& weight,
                                    const TensorView& remainder) const;
  void add(Averaged entry);
  [[nodiscard]] std::int64_t count(std::size_t which) const;
  /// For the step with this number in the schedule.
  [[nodiscard]] Sampling sampling_for(std::int64_t step) const;
  void check_not_applied(const char* action) const;
  void check_sampled() const;
  void list_records(const std::string& prefix, int version, std::vector<standalone::Record>& records);
  /// Call it once the listed records are restored.
  void take_loaded_options();
};

}  // namespace thalweg
