#pragma once

// The few lines that make each kernel out of the embedded headers.

#include "cuda/arguments.hpp"
#include "cuda/nvrtc.hpp"

namespace thalweg::cuda {

/// The kernels that all rules and formats share.
enum class Common : std::uint8_t {
  small_upload,
  large_upload,
  decide,
  squares,
  sum,
  sum_pairs,
  totals,
  records,
  combine,
  gram
};

/// A rule's prologue, by its index in `Rule`.
struct Prologue {
  std::int32_t rule;

  bool operator==(const Prologue&) const = default;
};

/// The kernel that advances a rule's scalars.
struct Advance {
  std::int32_t rule;

  bool operator==(const Advance&) const = default;
};

struct Conversion {
  DType plain;
  Format format;
  core::Conversion way;
  int packet;

  bool operator==(const Conversion&) const = default;
};

/// Any kernel.
using Recipe = std::variant<Common, Prologue, Variant, PhaseVariant, Advance, Conversion>;

[[nodiscard]] Source source_of(const Recipe& recipe);

}  // namespace thalweg::cuda
