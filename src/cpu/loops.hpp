#pragma once

#include "kernels/job.hpp"
#include "thalweg/engine.hpp"

namespace thalweg::cpu {

/// A half-open range of blocks or elements.
struct Range {
  std::int64_t begin;
  std::int64_t end;
};

/// The loops, as built for one instruction set. Each call does one chunk on the calling thread.
struct Loops {
  void (*step)(const core::Job& job, const core::Constants& constants, const core::Tables& tables,
               Range blocks);
  /// Copies state[0] to state[1].
  void (*recode)(const core::Job& job, const std::int64_t* geometry, Range blocks);
  double (*sum_squares)(const core::Operand& operand, const std::int64_t* geometry, Range elements);
  /// operands[0] = Σ coefficients[i]·operands[i + 1].
  void (*combine)(const core::Operand* operands, const double* coefficients, int inputs,
                  formats::Nudges nudges, const std::int64_t* geometry, Range elements);
  /// Sets `out`, as `Engine::gram` describes. The origin is operands[0].
  void (*gram)(const core::Operand* operands, int points, const std::int64_t* geometry, Range elements,
               double* out);
};

/// Those of the instruction set in use.
[[nodiscard]] const Loops& loops();

}  // namespace thalweg::cpu
