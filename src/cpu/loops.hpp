#pragma once

#include "kernels/reduction.hpp"
#include "thalweg/engine.hpp"

namespace thalweg::cpu {

/// A half-open range of blocks or elements.
struct Range {
  std::int64_t begin;
  std::int64_t end;
};

/// The most rows of a transposed matrix that are stepped together.
inline constexpr std::int64_t transposed_band = 128;

/// 1 or 3 if a factored job's matrices are square filters of that side, which have loops of their own, or
/// else 0.
THALWEG_INLINE std::int64_t filter_side(const core::Reduction& shape) {
  const std::int64_t side = shape.rows.whole;
  const bool are_whole =
      shape.rows.count == side && shape.columns.count == side && shape.columns.whole == side;
  return !shape.is_vector && are_whole && (side == 1 || side == 3) ? side : 0;
}

/// Such filters need nothing from each other or from another process. So `updates` does the earlier phases
/// too, a stretch at a time, while that is in the cache.
THALWEG_INLINE bool sums_at_once(const core::Reduction& shape) {
  return filter_side(shape) != 0 && shape.mesh == Shard::no_mesh &&
         shape.matrices.count == shape.matrices.whole;
}

/// Whole vectors of filters of either side.
inline constexpr std::int64_t filter_stretch = std::int64_t{9} * 384;

/// A job that has sums to take.
struct Reduced {
  const core::Job& job;
  const core::Reduction& reduction;
  const Adafactor* adafactor;  ///< One of these is its rule.
  const Prodigy* prodigy;
  const std::int64_t* geometry;
  double grad_factor;
};

/// The loops, as built for one instruction set. Each call does one chunk on the calling thread.
struct Loops {
  void (*step)(const core::Job& job, const core::Constants& constants, const core::Tables& tables,
               Range blocks);
  /// Likewise unless the step is skipped, and sets the three numbers of `Parameter::squares`.
  void (*record)(const core::Job& job, const core::Constants& constants, const core::Tables& tables,
                 Range blocks, double* squares);
  /// Copies state[0] to state[1]. An 8-bit target takes the fine noise, and the first state's.
  void (*recode)(const core::Job& job, const core::Constants& constants, const std::int64_t* geometry,
                 Range blocks);
  /// See `Backend::convert`.
  void (*convert)(const core::Job& job, core::Conversion way, const core::Constants& constants, Range blocks);
  /// The items are bands, lines, matrices, elements or samples, by phase. The last two phases leave their
  /// sums in `pair`.
  void (*reduce)(core::Phase phase, const Reduced& reduced, Range items, double* pair);
  double (*sum_squares)(const core::Job& job, const std::int64_t* geometry, Range elements);
  /// operands[0] = Σ coefficients[i]·operands[i + 1].
  void (*combine)(const core::Operand* operands, const double* coefficients, int inputs,
                  formats::DitherNoise dither, const std::int64_t* geometry, Range elements);
  /// Sets `out`, as `Engine::gram` describes. The origin is operands[0].
  void (*gram)(const core::Operand* operands, int points, const std::int64_t* geometry, Range elements,
               double* out);
};

/// Those of the instruction set in use.
[[nodiscard]] const Loops& loops();

}  // namespace thalweg::cpu
