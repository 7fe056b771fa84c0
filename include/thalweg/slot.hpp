#pragma once

// The one table of what a parameter's state is. Front ends allocate, save and load the slots that it lists.

#include <cstdint>
#include <string>
#include <vector>

#include "thalweg/format.hpp"
#include "thalweg/rule.hpp"
#include "thalweg/tensor.hpp"

namespace thalweg {

/// All that a parameter's slots depend on, beside its rule.
struct Storage {
  DType weight = DType::float32;
  bool quantized = false;      ///< Each slot takes its narrowest format.
  bool master_weights = true;  ///< False: a 16-bit weight has no remainder, and is rounded stochastically.
  bool is_vector = false;      ///< It has under two dimensions.

  bool operator==(const Storage&) const = default;
};

/// Whether `state_bits = 8` applies to a weight: a matrix of 4,096 elements or more in rows of 64 or more, or
/// a vector of 2²⁰ or more.
[[nodiscard]] bool worth_quantizing(const TensorView& weight);

/// One tensor of a parameter's state.
struct Slot {
  /// The sums before a step keep each `summary`, which is plain numbers with no gaps.
  enum class Role : std::uint8_t { step, product, remainder, values, scales, summary };
  /// What it has one number for. Rows and columns are those of the whole tensor's last two dimensions, also
  /// beside a shard. A sample is every `slice`-th element, in row-major order.
  enum class Extent : std::uint8_t { element, block, tensor, row, column, sample };

  const char* name;  ///< PyTorch's, such as "exp_avg". A state's values and scales share it.
  Role role;
  Extent extent;
  Format format;
  double initial = 0;
  std::size_t state = 0;  ///< Which of the rule's states or summaries.
  bool needed = true;     ///< False for a count that nothing depends on. The engine steps with or without it.
  std::int64_t slice = 1;

  [[nodiscard]] std::string key() const { return std::string(name) + traits_of(format).suffix; }
  [[nodiscard]] DType dtype() const { return traits_of(format).dtype; }
  /// For a shard, `whole` is the whole tensor's shape.
  [[nodiscard]] std::int64_t size_beside(const TensorView& weight,
                                         std::span<const std::int64_t> whole = {}) const;
};

/// The counters, then the remainder, then each state's values, directly followed by any scales, and
/// then any summaries.
[[nodiscard]] std::vector<Slot> slots_of(const Rule& rule, Storage storage);

[[nodiscard]] constexpr Format plain_format(DType weight) {
  return weight == DType::float64 ? Format::float64 : Format::float32;
}

[[nodiscard]] constexpr Format state_format(rules::MinPrecision min_precision, Storage storage) {
  using enum rules::MinPrecision;
  if (min_precision == unused) {
    return Format::none;
  }
  if (!storage.quantized || min_precision == bits32 || min_precision == factor) {
    return plain_format(storage.weight);
  }
  return min_precision == signed8     ? Format::signed8
         : min_precision == positive8 ? Format::positive8
                                      : Format::bfloat16;
}

[[nodiscard]] constexpr Format remainder_format(Storage storage) {
  if (!is_16_bit_float(storage.weight) || !storage.master_weights) {
    return Format::none;
  }
  return storage.quantized ? Format::remainder8 : Format::remainder16;
}

[[nodiscard]] Blocks blocks_of(const TensorView& tensor);

/// A state or a remainder in some format. All-zero values and scales hold zero in every format.
struct Encoded {
  Format format;
  TensorView values;
  TensorView scales{};  ///< For a blocked format: rows × blocks per row, with no gaps.
};

/// Copies state from one format to another, on the CPU, rounding to nearest. The two must not overlap. A
/// remainder converts only to a remainder. The source may also hold the 8-bit blocks of version 1, which a
/// step cannot read.
void recode(const Encoded& from, const Encoded& to);

}  // namespace thalweg
