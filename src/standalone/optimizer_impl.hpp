#pragma once

#include <deque>
#include <map>

#include "standalone/average_impl.hpp"
#include "thalweg/optimizer.hpp"

namespace thalweg {

namespace standalone {

/// A slot's tensor, holding its first value.
[[nodiscard]] core::Owned allocate(const Slot& slot, const TensorView& weight, const Execution& execution);

}  // namespace standalone

struct Optimizer::Impl {
  struct Trained {
    std::string name;
    std::size_t group;
    core::Borrowed weight;
    core::Borrowed grad;
    bool quantized = false;
    bool master_weights = true;
    std::vector<Slot> slots{};
    std::vector<core::Owned> tensors{};  ///< One for each slot.
    std::vector<TensorView> views{};     ///< Of those.
    TensorView remainder{};
    core::Owned unshifted{};          ///< Look-ahead NAG's copy of the weights.
    core::Owned sum{}, sum_scales{};  ///< For `accumulate`. With scales it is 8-bit.
    std::uint32_t writes = 0;         ///< To that, since the last step.

    void set_grad(const TensorRef& tensor);
    void allocate(const Rule& rule, const Execution& execution);
    /// The first slot with this role, if there is one.
    [[nodiscard]] TensorView view_of(Slot::Role role) const;
    /// Without its averages.
    [[nodiscard]] Parameter parameter(std::size_t id) const;
  };

  struct Listing;

  OptimizerOptions options;
  std::vector<Group> groups{};
  std::vector<GroupOptions> group_options{};
  std::deque<Trained> entries{};
  std::map<std::string, std::size_t, std::less<>> index{};
  std::deque<Average> averages{};
  core::Owned report{};   ///< See `Control::report`. It is on the first weight's device.
  core::Owned scalars{};  ///< See `Control::scalars`. Likewise.
  std::int64_t steps = 0;

  Engine engine{};
  std::uint32_t seed = 0;  ///< Of the rounding noise. The first step sets it.
  bool prepared = false;
  bool in_closure = false;
  bool looks_ahead = false;            ///< Whether a prepared group does.
  std::vector<std::size_t> movable{};  ///< The prepared entries that have an Eigen matrix or array.
  Control control{};
  std::vector<Parameter> parameters{};
  std::vector<TensorView> accumulators{};
  std::vector<Sampling> samplings{};
  /// Each group that has a schedule, and its next rate.
  std::vector<std::pair<std::size_t, double>> rates{};

  [[nodiscard]] Trained& entry(std::string_view name);
  [[nodiscard]] Group& group(std::size_t number);
  /// Throws unless a group's rule may become this one.
  void check_rule(const Rule& rule, std::size_t number);
  Average& follow(Average average);
  void check_not_in_closure(const char* action) const;
  /// Gives each group its row, and makes room for the rows.
  void place_scalars();
  void choose_seed();
  /// The weight with its remainder, in the working dtype.
  [[nodiscard]] core::Owned master_of(const Trained& entry);
  void prepare();
  /// Prepares unless that is done and no tensor has moved since.
  void refresh();
  /// Checks that a step may be taken, and sets its rates.
  void begin_step(bool has_closure);
  void finish_step();
};

}  // namespace thalweg
