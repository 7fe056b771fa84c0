#pragma once

#include <list>
#include <optional>

#include "plan/backend.hpp"

namespace thalweg {

struct Engine::Impl {
  /// All that the engine keeps for one device.
  struct DeviceContext {
    Device device;
    std::unique_ptr<core::Backend> backend;
    core::Batch batch{};
    core::Backend::Scratch scratch{};
    double* scalars = nullptr;           ///< The control's, or a copy of them.
    std::vector<std::size_t> reduced{};  ///< The jobs with sums, in the order of their scratch memory.
  };

  /// What some tasks need.
  struct Needs {
    std::vector<DeviceContext*> contexts;
    std::size_t averages = 0;
    std::size_t norm_parts = 0;
    bool has_sharded_sums = false;
  };

  /// Which tasks a batch is to run.
  enum class Share : std::uint8_t {
    all,        ///< All that are prepared, for the sums before a step in pieces. It is never run.
    gradients,  ///< A piece's, but for those that take updates.
    updates,    ///< A piece's, which all take updates.
    rest,       ///< The prepared ones that are left, and any averaging that has had to wait.
  };

  enum class Progress : std::uint8_t { waiting, to_be_averaged, done };

  std::list<DeviceContext> contexts;
  core::Bundle bundle;

  core::Plan plan;
  Needs plan_needs;
  bool prepared = false;
  std::vector<int> forms;                                ///< Of the prepared groups.
  std::vector<std::array<const void*, 3>> live_options;  ///< Likewise.
  core::Plan piece;
  Needs piece_needs;
  std::vector<int> piece_forms;
  std::span<DeviceContext* const> busy;  ///< Those whose batches are in use.
  bool batches_hold_all = false;         ///< Each batch is its share of a whole step of the plan.

  // The step that is being taken.
  bool has_begun = false;  ///< Only a step in pieces sets this.
  Control control;
  Execution execution;
  DeviceContext* home = nullptr;   ///< Where it was decided. Null if there was nothing to decide.
  std::span<double> norm_parts;    ///< The control's, or the engine's own.
  std::vector<Progress> progress;  ///< For each prepared parameter.
  std::vector<bool> advanced;      ///< For each row of scalars.

  // In engine.cpp.
  void check_prepared(std::span<const Group> groups) const;
  void check_control(std::span<const Group> groups, const Needs& needs) const;
  void start(std::span<const Group> groups, const Control& given, const Execution& where, bool in_pieces);
  void take_piece(std::span<const Group> groups, std::span<const Parameter> parameters, Share share,
                  double update_scale);
  void resume(std::span<const Group> groups, bool has_gradients);
  void run() const;
  void check_stalled(std::optional<std::uint32_t> bad_gradient) const;

  // In batches.cpp.
  DeviceContext& context_of(Device device);
  void find_needs(std::span<const core::Task> tasks, Needs& needs);
  void fill_batches(Share share, double update_scale = 0);
  void fill_batch(DeviceContext& context, Share share, double update_scale) const;
  void load(std::span<const Group> groups);

  // In decision.cpp.
  void reserve_scratch();
  void sum_squares(bool adds) const;
  void decide(core::Moment moment);
  void share_decision() const;

  // In reductions.cpp.
  void check_scalars(std::span<const Group> groups) const;
  void place_scalars();
  void share_scalars() const;
  static void place_reductions(DeviceContext& context, std::span<const Group> groups);
  void exchange(const DeviceContext& context, core::Phase phase) const;
  void advance_scalars(std::span<const Group> groups);
  void factor(const DeviceContext& context, const core::StepDecision* decision) const;

  /// Fills `bundle`, and returns the back end to run it on.
  core::Backend& gather(const TensorView& lead, const char* lead_name, core::Access access,
                        std::span<const TensorView> others, const char* name, const Execution& where,
                        core::Order visit);
};

}  // namespace thalweg
