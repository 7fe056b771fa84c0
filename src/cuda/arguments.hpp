#pragma once

// What the host and the kernels in device/ agree on: the shape of a launch, and each kernel's arguments.

#include "kernels/decide.hpp"
#include "kernels/reduction.hpp"

namespace thalweg::cuda {

inline constexpr int warp_size = 32;
inline constexpr int threads_per_block = 256;

/// A thread block takes one chunk of one tensor.
inline constexpr int chunk_blocks = 64;
inline constexpr int chunk_elements = chunk_blocks * block_size;

/// All that is fixed when a pass is compiled.
struct Variant {
  /// The bits of `transposed`.
  enum Part : std::uint8_t { weight_part, grad_part, remainder_part, average_part, first_state_part };

  std::int32_t rule = core::Job::no_rule;
  DType weight = DType::float32;
  DType grad = DType::float32;  ///< int8 for blocks.
  Format remainder = Format::none;
  std::array<Format, max_states> states{};
  bool averages = false;
  std::uint8_t width = 0;       ///< The elements of a storage block that one thread takes.
  std::uint8_t packet = 1;      ///< How many of those lie side by side, and are moved by one instruction.
  std::uint8_t taps = 0;        ///< Of the operands that are channels-last filters.
  std::uint8_t transposed = 0;  ///< Which those are.
  bool strided = false;         ///< Any operand may have any strides.
  bool by_row = false;   ///< Its first two states are the factors of one matrix, whose rows are the job's.
  bool records = false;  ///< See `Parameter::squares`.

  bool operator==(const Variant&) const = default;
};

/// All that is fixed when a phase of Adafactor's or Prodigy's sums is compiled.
struct PhaseVariant {
  core::Phase phase;
  Variant tensors;             ///< How it reads them.
  bool tiled = false;          ///< In `lines`, a thread block takes a strip of a band, not a thread a line.
  bool reads_weights = false;  ///< In `updates`.
  bool sliced = false;         ///< In `distances`, only some elements are sampled.

  bool operator==(const PhaseVariant&) const = default;
};

/// Some jobs, and which of them each thread block works on.
struct JobList {
  const core::Job* jobs;
  const std::int64_t* members;  ///< Indices into `jobs`.
  const std::int64_t* starts;   ///< Each member's first chunk, and then the end of the last.
  std::uint32_t count;
  std::uint32_t stride;  ///< The least power of `warp_size` of which that many cover `count`.
};

/// What spares a pass's threads some arithmetic in finding their elements.
struct alignas(16) Layout {
  std::uint32_t blocks = 0;
  std::uint32_t per_row = 0;
  std::uint32_t multiplier = 0;  ///< A block's row is its number times this, shifted right by `shift`.
  std::uint32_t shift = 0;
  std::uint32_t shortfall = 0;  ///< The elements that a row's last block lacks.
  std::uint32_t filter_stride = 0;
  std::uint32_t channels = 0;
};

struct PassArguments {
  JobList list;
  const Layout* layouts;             ///< One for each job.
  const core::Constants* constants;  ///< Likewise.
  core::Tables tables;               ///< The decision may be null.
  double* partials;                  ///< Three for each chunk, if it records.
};

/// A `Group` as plain data.
struct Options {
  ScalarView lr;
  std::array<ScalarView, 2> betas;
  alignas(8) std::array<unsigned char, 112> rule;
};

/// One for each job. To shorten the upload, each ends where the largest rule in use does.
struct OptionsTable {
  const std::int64_t* words;
  std::int64_t stride;

  THALWEG_INLINE const Options& operator[](std::int64_t job) const {
    return *reinterpret_cast<const Options*>(words + job * stride);
  }
};

struct PrologueArguments {
  const core::Job* jobs;
  OptionsTable options;
  core::Constants* constants;  ///< One for each job.
  std::int64_t count;
  const core::StepDecision* decision;  ///< May be null.
};

struct AdvanceArguments {
  Options options;
  double* scalars;
  const double* sums;
  const core::StepDecision* decision;
};

struct ReductionArguments {
  JobList list;
  const Layout* layouts;  ///< One for each job.
  const core::Reduction* reductions;
  OptionsTable options;
  const std::int64_t* geometry;
  const core::StepDecision* decision;  ///< May be null.
  double* partials;                    ///< A pair for each chunk.
};

/// In the phase `factors`, a thread block takes each matrix with this many lines, and otherwise a thread
/// does.
inline constexpr int many_lines = 64;

/// Where `lines` is not tiled, each thread of this many chunks sums one row. In the rest, each sums one band
/// of one column.
THALWEG_INLINE std::int64_t row_chunks(const core::Reduction& reduction) {
  return reduction.is_vector
             ? 0
             : core::divide_up(reduction.matrices.count * reduction.rows.count, threads_per_block);
}

struct PairsArguments {
  const double* pairs;
  std::int64_t count;
  double* out;
};

/// Between a job's weight and its first state.
struct ConvertArguments {
  core::Job job;
  Layout layout;
  const double* step;  ///< These four are for encoding, and are as in `Rounding`.
  const double* skip;
  int state;
  std::uint32_t write;
};

struct alignas(16) Piece {
  std::array<std::uint32_t, 4> words;
};

/// Part of a table, inside the kernel's own arguments. A graph keeps those, whereas it would read a host
/// buffer again on replay, by which time that holds something else.
template <int Pieces>
struct UploadArguments {
  static constexpr int capacity = Pieces;

  Piece* to;
  int count;
  std::array<Piece, Pieces> pieces;
};

using SmallUpload = UploadArguments<250>;
using LargeUpload =
    UploadArguments<2040>;  ///< Arguments may take 32,764 bytes from CUDA 12.1, and 4,096 before.

struct DecideArguments {
  core::DecisionInputs inputs;
  core::StepDecision* out;
};

struct SquaresArguments {
  JobList list;
  const std::int64_t* geometry;
  std::int32_t norm_part;
  double* partials;  ///< One for each chunk.
  std::int64_t* bad_gradient;
};

/// Thread block b adds up the b-th stretch of `count` numbers.
struct SumArguments {
  const double* numbers;
  std::int64_t count;
  double* out;
  bool add_to_out;
};

/// A `core::Bundle` on the device.
struct BundleView {
  const core::Operand* operands;
  const std::int64_t* geometry;
  std::int64_t size;
  int others;  ///< The operands after the first.
};

struct CombineArguments {
  BundleView bundle;
  const double* coefficients;
  formats::DitherNoise dither;
};

struct GramArguments {
  static constexpr int columns = 3;

  BundleView bundle;
  double* partials;  ///< Entry by entry, then chunk by chunk.
};

}  // namespace thalweg::cuda
