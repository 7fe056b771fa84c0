#pragma once

#include <memory>
#include <span>

#include "kernels/decide.hpp"
#include "plan/plan.hpp"

namespace thalweg::core {

/// Tensors of one shape for `combine` or `gram`. The first is the output or the origin.
struct Bundle {
  std::vector<Operand> operands;
  std::vector<std::int64_t> geometry;
  std::int64_t size = 0;
  formats::DitherNoise dither;  ///< For a 16-bit output.
};

/// The kernels of one device. Pointers are to that device's memory, and calls take effect in order.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// Sets the threads or the stream for the calls that follow.
  virtual void begin(const Execution& execution) = 0;

  /// Room for a decision and for `count` doubles, which lasts until a later call asks for more.
  struct Scratch {
    StepDecision* decision;
    double* numbers;
    std::int64_t* skipped_in_a_row;  ///< It starts at 0 and never moves. The CPU can read it too.
    std::int64_t*
        bad_gradient;  ///< Likewise. `sum_squares` puts here 1 + the id of a job whose sum is not finite.
  };
  virtual Scratch scratch(std::size_t count) = 0;

  /// More pieces of memory, each of which lasts until more of it is asked for.
  enum class Room : std::uint8_t { scalars, reductions, norm };
  static constexpr std::size_t rooms = 3;
  virtual double* room(Room which, std::size_t count) = 0;

  /// Makes a batch the subject of `sum_squares`, `reduce` and `step`. Both arguments must outlive those
  /// calls.
  virtual void load(const Batch& batch, std::span<const Group> groups) = 0;
  /// Sums the squared gradients of the jobs in one part of the norm. With `adds`, `out` is in the sum too.
  virtual void sum_squares(std::int32_t norm_part, double* out, bool adds) = 0;
  virtual void sum(const double* numbers, std::size_t count, double* out, bool adds) = 0;
  virtual void decide(const DecisionInputs& inputs, StepDecision* out) = 0;
  /// Runs a phase for the jobs that take it, unless the step is skipped.
  virtual void reduce(Phase phase, const StepDecision* decision) = 0;
  /// Adds up pairs of numbers, into one pair.
  virtual void sum_pairs(const double* pairs, std::size_t count, double* out) = 0;
  /// Advances a group's scalars, unless the step is skipped.
  virtual void advance(const Group& group, double* scalars, const double* sums,
                       const StepDecision* decision) = 0;
  /// With a null decision the step is taken on unscaled gradients.
  virtual void step(const StepDecision* decision) = 0;

  virtual void combine(const Bundle& bundle, std::span<const double> coefficients) = 0;
  virtual void gram(const Bundle& bundle, double* sums) = 0;
  /// Between a job's weight and its first state, which are flat.
  virtual void convert(const Job& job, Conversion way, const Rounding& rounding) = 0;
};

[[nodiscard]] std::unique_ptr<Backend> make_cpu_backend();

/// Throws std::runtime_error, which says what to install, if the device cannot be used.
[[nodiscard]] std::unique_ptr<Backend> make_cuda_backend(int device);

}  // namespace thalweg::core
