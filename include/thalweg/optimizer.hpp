#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "thalweg/average.hpp"
#include "thalweg/engine.hpp"
#include "thalweg/schedule.hpp"

namespace thalweg {

struct GroupOptions {
  std::optional<int> state_bits{};       ///< 32 or 8. By default, the optimizer's.
  Schedule schedule{};                   ///< Sets the rule's `lr` before each step.
  ScalarView lr{};                       ///< A rate that lives on the GPU, for captured graphs. See `Group`.
  std::optional<bool> master_weights{};  ///< By default, the optimizer's.
};

struct OptimizerOptions {
  /// Clip by the norm of all gradients together, and skip a step whose norm is not finite.
  std::optional<double> max_grad_norm{};
  int state_bits = 32;      ///< 32 or 8.
  Schedule schedule{};      ///< For group 0.
  ScalarView lr{};          ///< For group 0.
  ScalarView grad_scale{};  ///< A loss scale to divide gradients by, on the first weight's device.
  Execution execution{};
  bool master_weights = true;  ///< False: 16-bit weights get no remainder, and are rounded stochastically.
  int grad_bits = 32;          ///< 32 or 8, for the sums that `accumulate` keeps.
};

/// Steps the caller's weights by the caller's gradients, and owns the state in between. After the first
/// step, a step allocates nothing and waits for no GPU. Use it from one thread at a time.
///
/// A call that throws std::invalid_argument has changed nothing.
class Optimizer {
 public:
  /// `rule` is that of group 0.
  explicit Optimizer(const Rule& rule, OptimizerOptions options = {});
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  ~Optimizer();

  /// Returns the new group's number. Groups may use different rules.
  std::size_t add_group(const Rule& rule, GroupOptions options = {});

  /// Adds a parameter under a name of its own. The tensors must last for the optimizer's life (see
  /// `TensorRef`); shapes and strides are copied. The gradient is never written. If it is `{}` the parameter
  /// sits out until `set_grad`.
  void add(std::string name, const TensorRef& weight, const TensorRef& grad, std::size_t group = 0);

  /// Points a parameter at another gradient. With `{}` it sits out: no decay, and its count stands still.
  void set_grad(std::string_view name, const TensorRef& grad);

  /// Adds a gradient to a sum that the optimizer keeps, so its memory may be reused at once. The next step
  /// takes that sum in place of the parameter's own gradient, and clears it. With `grad_bits = 8` a large
  /// tensor's sum takes a byte an element.
  void accumulate(std::string_view name, const TensorRef& grad);

  [[nodiscard]] const Rule& rule(std::size_t group = 0) const;
  /// Changes a group's options. Once it has parameters, the rule and the state it keeps must stay the same.
  void set_rule(const Rule& rule, std::size_t group = 0);
  /// Under a schedule, this is the rate of the last step.
  [[nodiscard]] double lr(std::size_t group = 0) const;
  void set_lr(double lr, std::size_t group = 0);

  /// Keeps an average of all parameters, updated in the step's own pass. It lives as long as the optimizer.
  Average& follow(const Swa& options);
  Average& follow(const Ema& options);

  /// Takes a step with the gradients as they are.
  void step();
  /// Calls `closure` to fill the gradients, and takes a step. Look-ahead `Nag` needs this form: its weights
  /// are shifted while the closure runs, and are restored even if it throws. The closure may call `set_grad`
  /// and `set_lr`, but not `add`, `add_group`, `set_rule`, `step`, `save` or `load`.
  void step(const std::function<void()>& closure);

  /// Calls `use` with the weights that are meant for evaluating and saving: for `AdamWScheduleFree` its
  /// average, and for other rules the weights as they are. They are then restored exactly, even if it throws.
  /// `use` may not call what a closure may not. This waits for the GPU.
  void evaluate(const std::function<void()>& use);

  /// How often `step` has run, skipped steps included.
  [[nodiscard]] std::int64_t steps() const;

  // These wait for the GPU, if the first weight is on one.

  /// The last step's norm from before clipping; NaN without `max_grad_norm`.
  [[nodiscard]] double grad_norm() const;
  [[nodiscard]] std::int64_t skipped_steps() const;
  /// A decoded copy of one state, in row-major order. Keys are PyTorch's, such as "exp_avg" and "step".
  /// A scalar of its group, such as Prodigy's "d", is found too.
  [[nodiscard]] std::vector<double> state(std::string_view name, std::string_view key) const;

  enum class Contents : std::uint8_t { state, state_and_weights };

  /// Writes all state, the rules' options and the averages, beside `path` and then renamed onto it. Of a
  /// schedule only the position is saved. Throws std::runtime_error if the file cannot be written.
  void save(const std::filesystem::path& path, Contents contents = Contents::state) const;
  /// Restores all of that into an optimizer with the same parameters, groups and averages. A damaged or
  /// mismatched file throws std::runtime_error and changes nothing.
  void load(const std::filesystem::path& path, Contents contents = Contents::state);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace thalweg
