#pragma once

#include <list>
#include <optional>

#include "plan/backend.hpp"

namespace thalweg {

struct Engine::Impl {
  /// All that the engine keeps for one device.
  struct Site {
    Device device;
    std::unique_ptr<core::Backend> backend;
    core::Batch batch{};
    core::Backend::Scratch scratch{};
    std::uint64_t decided = 0;            ///< The step whose verdict is in its scratch.
    double* scalars = nullptr;            ///< The control's, or a copy of them.
    std::vector<std::size_t> surveyed{};  ///< The jobs with sums, in the order of their scratch memory.
  };

  std::list<Site> sites;
  core::Bundle bundle;

  core::Plan plan;
  bool prepared = false;
  std::vector<int> forms;                                ///< Of the prepared groups.
  std::vector<std::array<const void*, 3>> live_options;  ///< Likewise.
  std::vector<Site*> busy;                               ///< The sites of the prepared parameters.
  std::size_t averages = 0;                              ///< How many those refer to.
  std::size_t norm_parts = 0;                            ///< Likewise.
  std::vector<std::size_t> everyone;                     ///< 0, 1, 2 and so on.
  bool has_sharded_sums = false;
  bool batches_hold_all = false;  ///< Each site's batch is its whole share of the plan.

  /// The step between `begin` and `end`.
  struct Step {
    std::span<const Group> groups;
    std::size_t averages;
    Site* home;  ///< Null if there was nothing to decide.
    bool clips;
    bool only_decides;
  };
  std::optional<Step> step;
  Execution execution;
  std::uint64_t steps = 0;  ///< That had something to decide.
  decltype(Control::exchange_sums) exchange_sums;
  std::vector<bool> advanced;  ///< For each row of scalars.
  std::vector<bool> applied;
  std::vector<bool> applied_after;

  Site& site(Device device);
  void check_step(std::span<const Group> groups, const Control& control) const;
  void check_open() const;
  void take_stock();
  void sum_squares(Site& home, std::span<double> parts) const;
  Site& decide(const Control& control);
  void fill_batches(std::span<const std::size_t> indices, bool ends_step);
  void load(std::span<const Group> groups);
  void run() const;

  // In surveys.cpp.
  void check_scalars(std::span<const Group> groups, const Control& control) const;
  void place_scalars(const Control& control);
  static void place_surveys(Site& site, std::span<const Group> groups);
  void exchange(const Site& site, core::Phase phase) const;
  void advance_scalars(Site& home, std::span<const Group> groups, const Control& control);
  void factor(const Site& site, const core::Verdict* verdict) const;

  [[nodiscard]] std::optional<std::size_t> first_bad_gradient(const Step& ended);
  /// Fills `bundle`, and returns the back end to run it on.
  core::Backend& gather(const TensorView& lead, const char* lead_name, core::Access access,
                        std::span<const TensorView> others, const char* name, const Execution& where,
                        core::Order visit);
};

}  // namespace thalweg
