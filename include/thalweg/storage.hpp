#pragma once

#include <cstdint>
#include <optional>

#include "thalweg/rule.hpp"
#include "thalweg/tensor.hpp"

namespace thalweg {

/// 8-bit state is cut into blocks of at most this many elements, each with one float32 scale. A block
/// never crosses from one row (a slice along dimension 0) into the next; a vector is one row.
inline constexpr int block_size = 128;

/// One state of one parameter. The dtype of `values` tells its format: the weight's working dtype for
/// plain numbers, bfloat16 for randomly rounded ones, int8 and uint8 for signed and positive blocks.
struct StateView {
  TensorView values;  ///< Shaped like the weight.
  TensorView scales;  ///< For blocks: rows × blocks per row, float32, with no gaps.
};

struct Blocks {
  std::int64_t rows = 0;
  std::int64_t row_length = 0;
  std::int64_t per_row = 0;
};

[[nodiscard]] Blocks blocks_of(const TensorView& tensor);

/// Whether `state_bits = 8` pays for this weight: 4,096 elements or more, in rows of 64 or more.
[[nodiscard]] bool worth_narrowing(const TensorView& weight);

/// The dtype of a state's `values`. All-zero values and scales hold zero in every format.
[[nodiscard]] DType state_dtype(rules::Narrowest narrowest, DType weight, bool narrow);

[[nodiscard]] constexpr bool has_scales(DType state) { return state == DType::int8 || state == DType::uint8; }

/// The dtype that holds what a 16-bit weight cannot. Wider weights have no remainder.
[[nodiscard]] std::optional<DType> remainder_dtype(DType weight, bool narrow);

/// Copies state from one format to another, on the CPU. The two must not overlap. `id` seeds the rounding.
void recode(const StateView& from, const StateView& to, std::uint32_t id = 0);

}  // namespace thalweg
