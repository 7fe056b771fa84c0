#pragma once

// The plain data that every back end works from. It holds no containers, so it can be copied to a GPU
// and read by code that is built for one instruction set.

#include <array>
#include <cstdint>

#include "formats/noise.hpp"
#include "thalweg/format.hpp"
#include "thalweg/rule.hpp"
#include "thalweg/sampling.hpp"

namespace thalweg::core {

using thalweg::size_of;

/// One tensor, in the order in which its job visits the elements.
struct Operand {
  static constexpr std::int32_t flat = -1;

  void* data = nullptr;
  /// `flat` if the i-th element visited is data[i]. Otherwise an index into the geometry table, which there
  /// holds a rank and then a (length, stride) pair for each dimension, innermost first.
  std::int32_t geometry = flat;
  DType dtype = DType::float32;
};

THALWEG_INLINE std::int64_t offset_of(const Operand& operand, const std::int64_t* table,
                                      std::int64_t element) {
  if (operand.geometry == Operand::flat) {
    return element;
  }
  const std::int64_t* geometry = table + operand.geometry;
  std::int64_t offset = 0;
  for (std::int64_t d = 0; d < geometry[0]; ++d) {
    offset += element % geometry[1 + 2 * d] * geometry[2 + 2 * d];
    element /= geometry[1 + 2 * d];
  }
  return offset;
}

/// An operand seen as channels-last filters, visited in logical order. With 0 taps it is not that.
struct Filters {
  std::int64_t taps = 0;  ///< 9 for 3 × 3.
  std::int64_t channels = 0;
  std::int64_t stride = 0;  ///< From one filter to the next.

  bool operator==(const Filters&) const = default;
};

THALWEG_INLINE Filters filters_of(const Operand& operand, const std::int64_t* table) {
  if (operand.geometry == Operand::flat) {
    return {};
  }
  const std::int64_t* geometry = table + operand.geometry;
  const bool fits = (geometry[0] == 2 || geometry[0] == 3) && geometry[4] == 1 && geometry[2] == geometry[3];
  return fits && geometry[1] <= 32 ? Filters{geometry[1], geometry[3], geometry[0] == 3 ? geometry[6] : 0}
                                   : Filters{};
}

/// If an operand is a matrix that is stored by columns and visited by rows, the length of a row. Otherwise 0.
THALWEG_INLINE std::int64_t transposed_row(const Operand& operand, const std::int64_t* table) {
  if (operand.geometry == Operand::flat) {
    return 0;
  }
  const std::int64_t* geometry = table + operand.geometry;
  return geometry[0] == 2 && geometry[2] > 1 && geometry[4] == 1 && geometry[1] > 32 ? geometry[1] : 0;
}

struct Accumulator {
  Operand operand;
  std::int32_t average = 0;
};

/// One parameter's share of a step. It is a run of blocks; without 8-bit state they all lie in one row.
struct Job {
  static constexpr std::int16_t no_rule = -1;
  static constexpr std::int32_t no_reduction = -1;

  Operand weight;
  Operand grad;
  Operand remainder;
  std::array<Operand, max_states> state;  ///< Null where the rule's options keep none.
  std::array<float*, max_states> scales{};
  const float* grad_scales = nullptr;  ///< If the gradient is 8-bit blocks.
  double* squares = nullptr;           ///< See `Parameter::squares`.
  double* step = nullptr;              ///< Null if nothing depends on the count.
  double* product = nullptr;
  const double* given = nullptr;  ///< See `rules::Counters`.
  double update_scale = 0;        ///< Unless it is 0, `grad` is an update: see `Engine::commit`.
  Blocks blocks;
  std::int32_t group = 0;
  std::int32_t first_accumulator = 0;
  std::int32_t norm_part = -1;
  std::int32_t reduction = no_reduction;  ///< Its index in the table of those.
  std::uint32_t id = 0;
  std::uint32_t seed = 0;
  std::uint32_t first_element = 0;  ///< Only its low bits seed the noise.
  std::int16_t rule = no_rule;      ///< Its index in `Rule`. With none, the job only averages.
  std::uint8_t form = 0;            ///< See `form_of`.
  std::uint8_t accumulators = 0;
  std::array<Format, max_states> formats{};
  Format remainder_format = Format::none;
  bool quantized = false;
  bool stochastic = false;  ///< Whether any of its formats is.
  bool factored = false;    ///< Its first two states are factors.
};

THALWEG_INLINE std::int64_t size_of(const Job& job) { return job.blocks.rows * job.blocks.row_length; }
THALWEG_INLINE std::int64_t block_count(const Job& job) { return job.blocks.rows * job.blocks.per_row; }

/// What is done to 8-bit blocks with a plain tensor.
enum class Conversion : std::uint8_t { decode, encode, add };

/// The weight's, or else the gradient's.
THALWEG_INLINE Filters filters_of(const Job& job, const std::int64_t* table) {
  return filters_of(job.weight.geometry != Operand::flat ? job.weight : job.grad, table);
}

/// Whether the weight or the gradient is transposed, and the job's rows are its.
THALWEG_INLINE bool has_transposed_rows(const Job& job, const std::int64_t* table) {
  return job.blocks.rows > 1 && (transposed_row(job.weight, table) == job.blocks.row_length ||
                                 transposed_row(job.grad, table) == job.blocks.row_length);
}

/// The elements of one block.
struct BlockPlace {
  std::int64_t first;
  std::int64_t column;  ///< Of its first element, in its row.
};

THALWEG_INLINE BlockPlace place_of(const Blocks& blocks, std::int64_t block) {
  const std::int64_t row = blocks.rows == 1 ? 0 : block / blocks.per_row;
  const std::int64_t column = (block - row * blocks.per_row) * block_size;
  return {row * blocks.row_length + column, column};
}

/// What the prologue works out for a job: the bytes of a `Stage`, and any noise for its rounding.
struct Constants {
  alignas(8) std::array<unsigned char, 128> stage;
  formats::Noise fine_noise;
  std::array<formats::Noise, max_states> code_noise;
};

/// What is decided once for a step and then holds on every device.
struct StepDecision {
  bool skip = false;
  double grad_factor = 1;
  std::array<double, max_averages> sample_weight{};  ///< 0 where an average takes no sample.
};

/// The tables that jobs index into, in the memory of the device that runs them.
struct Tables {
  const std::int64_t* geometry = nullptr;
  const Accumulator* accumulators = nullptr;
  const StepDecision* decision = nullptr;
};

THALWEG_INLINE constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

}  // namespace thalweg::core
