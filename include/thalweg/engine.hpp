#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "thalweg/error.hpp"
#include "thalweg/rule.hpp"
#include "thalweg/sampling.hpp"
#include "thalweg/slot.hpp"
#include "thalweg/tensor.hpp"

namespace thalweg {

/// Where work runs.
struct Execution {
  int threads = 0;  ///< On the CPU; 0 takes OpenMP's setting. The count never changes a result.
  /// Gives the cudaStream_t to use on a CUDA device. Empty: the default stream.
  std::function<void*(int device)> stream{};
  /// Gives the engine's scratch memory on a CUDA device, aligned to 16 bytes. Empty: the driver's allocator.
  std::function<std::shared_ptr<void>(int device, std::size_t bytes)> allocate{};
};

/// A rule, and any options of it that live on the parameters' CUDA device. Those are read there each time
/// the step runs or a captured graph replays it, so their range is not checked.
struct Group {
  Rule rule;
  ScalarView lr{};
  std::array<ScalarView, 2> betas{};
  std::size_t scalars = 0;  ///< Its row of `Control::scalars`, if its rule keeps any. Prodigy's share one.
  /// The caller works out its parameters' updates, and gives them to `Engine::commit`. Their gradients count
  /// only in the norm. The rule must be `Sgd` with just `lr` and its decay.
  bool takes_updates = false;
};

/// Where a parameter lies in a tensor that is cut across processes. Only rules that need sums read it.
struct Shard {
  static constexpr int no_mesh = -1;

  int mesh = no_mesh;  ///< Names the processes that hold the tensor, each with the same such parameters.
  std::span<const std::int64_t> whole{};    ///< The whole tensor's shape.
  std::span<const std::int64_t> offsets{};  ///< In each dimension.
};

/// One weight tensor and all that goes with it, on one device.
struct Parameter {
  static constexpr int no_group = -1;

  /// Its index among the groups. With `no_group` the weight is only read, to be averaged, or may be absent.
  int group = no_group;
  bool quantized = false;  ///< See `Storage`.
  TensorView weight;
  TensorView grad;  ///< Any floating dtype and strides. It is never written.
  /// A tensor for each entry of `slots_of`. With `no_group`, the remainder or nothing.
  std::span<const TensorView> slots;
  /// Its accumulators, in the working dtype, in the order of `Control::averages`. Any may be absent.
  std::span<const TensorView> averages;
  std::uint32_t id = 0;            ///< With the step and the element, `id + seed` fixes the random rounding.
  std::uint32_t seed = 0;          ///< Give a new optimizer another, or it repeats the last one's rounding.
  std::int64_t first_element = 0;  ///< Where a shard starts in its whole tensor, for that rounding.
  int norm_part = 0;               ///< The entry of `Control::norm_parts` that it adds to; negative for none.
  bool master_weights = true;      ///< See `Storage`.
  Shard shard{};                   ///< With a negative `norm_part` it is a replica, and adds to no sum.
  /// With these, `grad` is the codes of a `Format::gradient8`, as `Engine::accumulate` leaves them.
  TensorView grad_scales{};
  /// If given, three numbers on its device get sums of squares: of `grad` as it is given, of the change in
  /// the weight with its remainder, and of that weight afterwards. A skipped step sets them too.
  double* squares = nullptr;
};

[[nodiscard]] inline Storage storage_of(const Parameter& parameter) {
  const TensorView& weight = parameter.weight;
  return {weight.dtype, parameter.quantized, parameter.master_weights, weight.shape.size() < 2};
}

/// Makes `Engine::encode` round stochastically, as a step would. The pointers are to the tensors' device.
struct Rounding {
  const double* step = nullptr;  ///< Null stands for 0.
  const double* skip = nullptr;  ///< If given, nothing is written unless it is 0.
  std::uint32_t id = 0;          ///< A `Parameter`'s `id + seed`.
  std::int64_t first_element = 0;
  int state = 0;            ///< Tells a parameter's states apart, from 0 to 6.
  std::uint32_t write = 0;  ///< Tells apart the writes to a gradient in one step, from 1.
};

/// Fixes the noise of `Engine::combine`'s stochastic rounding.
struct Dither {
  std::uint32_t seed = 0;  ///< One for each tensor.
  std::int64_t first = 0;  ///< Where the views start in the whole tensor, in row-major order.
};

/// What applies to a step as a whole. All its pointers are to memory on `device`.
struct Control {
  static constexpr std::size_t max_averages = thalweg::max_averages;

  Device device{};
  /// Scale gradients by min(1, this / (norm + 1e-6)), and skip a step whose norm is not finite.
  std::optional<double> max_grad_norm{};
  ScalarView grad_scale{};   ///< Divide gradients by this.
  ScalarView found_inf{};    ///< Skip the step unless this is 0.
  double* report = nullptr;  ///< If given: the steps skipped, then the last norm from before clipping.
  std::span<const Sampling> averages{};
  /// For gradients spread over processes: the engine writes sums of squares here, calls `exchange` to let
  /// the caller reduce them in place, and takes their total as the squared norm.
  std::span<double> norm_parts{};
  std::function<void()> exchange{};
  /// For gradients that arrive after `begin`: add up their norm as they are applied, and report it at `end`.
  /// It comes too late for a `max_grad_norm`.
  bool late_norm = false;

  /// `rules::max_scalars` numbers for each row that a group names. They start as zeros.
  std::span<double> scalars{};
  /// Adds up, in place, a rule's sums over the processes of a mesh. With `Shard::no_mesh` they are
  /// Prodigy's totals, to be added over any processes that hold other parameters.
  std::function<void(const TensorView& sums, int mesh)> exchange_sums{};

  /// If given: gets the factor on the gradients, and then 1 if the step is skipped or else 0. This is for a
  /// caller that works out updates itself.
  double* outcome = nullptr;
};

/// Throws std::invalid_argument if an option is out of range or a scalar is on another device.
void validate(const Control& control);

inline constexpr int gram_columns = 3;

/// Runs kernels over views. It owns only scratch memory, which stops growing once warm. Use it from one
/// thread at a time, and keep it alive while a CUDA graph that captured it is in use.
///
/// Work on a CUDA device is queued on the caller's stream with no wait for it. Only a step that joins CPU
/// and CUDA tensors through a `Control` has to wait.
class Engine {
 public:
  /// `gram` takes at most this many points.
  static constexpr std::size_t max_gram_points = 32;

  Engine();
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  /// Checks the parameters and plans their step. It writes to no tensor and keeps no view, only addresses.
  /// The plan is kept: a parameter that is as it was in the last call, but for its gradient's address, costs
  /// a comparison. Throws ParameterError, or std::invalid_argument for a bad option.
  void prepare(std::span<const Group> groups, std::span<const Parameter> parameters);

  /// Steps the prepared parameters. The groups' options may have changed, as long as they need the same
  /// state. Subnormal float32 values are flushed to zero. Parameters that share memory are stepped one after
  /// another, in order. Throws StalledError if `max_grad_norm` has skipped too many steps in a row. A GPU's
  /// count is read with no wait, so that may come some steps late.
  void step(std::span<const Group> groups, const Control& control = {}, const Execution& execution = {});

  /// Starts the same step, to be taken in pieces. It settles the norm, whether the step is skipped, and which
  /// averages take a sample. All that `control` points to must last until `end`, and the engine's other work
  /// must wait for it.
  void begin(std::span<const Group> groups, const Control& control = {}, const Execution& execution = {});

  /// Steps these parameters now, at a cost that depends on them alone. Each `id` is the index of the prepared
  /// parameter that it stands for. Those rise, and each may be stepped once. A gradient need not have been
  /// there at `begin`, but then only `Control::late_norm` covers it, and Prodigy's sums do not.
  void apply(std::span<const Group> groups, std::span<const Parameter> parameters);

  /// Like `apply`, for groups that take updates. Each `grad` is an update, which is not unscaled or clipped:
  /// θ −= lr·(scale·update + weight_decay·θ).
  void commit(std::span<const Group> groups, std::span<const Parameter> parameters, double scale = 1);

  /// Steps all the other prepared parameters, which may have been prepared again since `begin`, and completes
  /// the averages. Only now do those count the step.
  void end(std::span<const Group> groups);

  /// Forgets a step that has begun. What was stepped stays so.
  void abandon();

  /// The `id` of a parameter whose gradient was not finite, the last time that a norm found one. This never
  /// waits, so a GPU's may show some steps late.
  [[nodiscard]] std::optional<std::uint32_t> bad_gradient() const;

  [[nodiscard]] bool has_begun() const;
  /// Whether the step that has begun has stepped this prepared parameter.
  [[nodiscard]] bool has_stepped(std::size_t index) const;

  /// Writes a weight with its remainder, which may be absent, to `out`, in the working dtype.
  void read_master(const TensorView& weight, const TensorView& remainder, const TensorView& out,
                   const Execution& execution = {});
  /// Likewise for many weights on one device, in one pass. No output may overlap another tensor.
  void read_masters(std::span<const TensorView> weights, std::span<const TensorView> remainders,
                    std::span<const TensorView> outs, const Execution& execution = {});

  /// out = Σ coefficients[i]·inputs[i], summed in float64 in that order and rounded once to nearest. The
  /// tensors share a shape and a device, not a dtype. `out` may be an input, but may not partly overlap one.
  ///
  /// Nearby 16-bit tensors differ by single steps, so rounding to nearest would keep a point between them at
  /// the nearer one. With `dither`, a mixture that goes back to an input's 16-bit dtype is rounded
  /// stochastically.
  void combine(std::span<const TensorView> inputs, std::span<const double> coefficients,
               const TensorView& out, const Execution& execution = {}, std::optional<Dither> dither = {});

  /// Decodes 8-bit blocks to any floating dtype, or encodes them from there, on any device. Both have no
  /// gaps, and the state has the shape that its blocks follow. It can also encode to `Format::bfloat16`.
  void decode(const Encoded& state, const TensorView& plain, const Execution& execution = {});
  void encode(const TensorView& plain, const Encoded& state, const Rounding& rounding,
              const Execution& execution = {});
  /// Likewise, but adds a gradient to what a `Format::gradient8` holds.
  void accumulate(const TensorView& gradient, const Encoded& sum, const Rounding& rounding,
                  const Execution& execution = {});

  /// The part of the Gram matrix of d[i] = points[i] − origin that a plane needs. Adds ⟨d[i], d[0]⟩,
  /// ⟨d[i], d[1]⟩ and ⟨d[i], d[i]⟩ to row i of `sums`, a row-major float64 matrix of `gram_columns` columns.
  /// It subtracts first, in float64. With one point, d[1] is d[0]. All share a device.
  void gram(const TensorView& origin, std::span<const TensorView> points, const TensorView& sums,
            const Execution& execution = {});

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace thalweg
