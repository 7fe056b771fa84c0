#pragma once

// The sums that Adafactor and Prodigy need before their pass. These are the parts that every back end shares.

#include "formats/half.hpp"
#include "kernels/job.hpp"

namespace thalweg::core {

/// In order. A factored job takes the first four, and a measuring one the last.
enum class Phase : std::uint8_t {
  lines,      ///< Sums g² along each strip of each row, and along each band of each column.
  gather,     ///< Adds up those strips and bands, and zeroes the lines that are other processes'.
  factors,    ///< Blends the sums into the state, and puts the factors in their place.
  updates,    ///< Totals the means of θ² and U².
  distances,  ///< Updates s, and totals N's gain and D.
};

/// The rows whose squares go into one partial sum of a column.
inline constexpr std::int64_t band_rows = 256;
/// On a GPU, the columns whose squares go into one partial sum of a row. The CPU sums whole rows.
inline constexpr std::int64_t strip_columns = 512;

/// A shard's part of one dimension.
struct Axis {
  std::int64_t count = 1;
  std::int64_t first = 0;
  std::int64_t whole = 1;

  [[nodiscard]] THALWEG_INLINE bool has(std::int64_t at) const { return at >= first && at < first + count; }
};

/// What a job's sums need beyond the job. The untyped memory is of its working dtype.
struct Reduction {
  Axis matrices, rows, columns;      ///< Of a factored job.
  std::int64_t slice = 0;            ///< Of a measuring job.
  std::array<void*, 2> summaries{};  ///< A vector has none for its one row.
  void* row_sums = nullptr;          ///< This and the rest are scratch memory.
  void* column_sums = nullptr;
  void* bands = nullptr;   ///< By matrix, band and column. Null unless there are several bands.
  void* strips = nullptr;  ///< By matrix, strip and row. Likewise.
  std::int64_t strip_count = 1;
  double* totals = nullptr;
  std::int32_t mesh = -1;
  bool counted = true;
  bool is_vector = false;

  [[nodiscard]] THALWEG_INLINE std::int64_t band_count() const { return divide_up(rows.count, band_rows); }
  [[nodiscard]] THALWEG_INLINE std::int64_t all_rows() const { return matrices.whole * rows.whole; }
  [[nodiscard]] THALWEG_INLINE std::int64_t all_columns() const { return matrices.whole * columns.whole; }

  /// Where one of the shard's matrices starts among all the rows, and among all the columns.
  [[nodiscard]] THALWEG_INLINE std::int64_t first_row(std::int64_t matrix) const {
    return (matrices.first + matrix) * rows.whole + rows.first;
  }
  [[nodiscard]] THALWEG_INLINE std::int64_t first_column(std::int64_t matrix) const {
    return (matrices.first + matrix) * columns.whole + columns.first;
  }

  template <class T>
  [[nodiscard]] THALWEG_INLINE T* band_sums(std::int64_t matrix, std::int64_t band) const {
    return bands != nullptr ? static_cast<T*>(bands) + (matrix * band_count() + band) * columns.count
                            : static_cast<T*>(column_sums) + first_column(matrix);
  }

  template <class T>
  [[nodiscard]] THALWEG_INLINE T* strip_sums(std::int64_t matrix, std::int64_t strip) const {
    return strips != nullptr ? static_cast<T*>(strips) + (matrix * strip_count + strip) * rows.count
                             : static_cast<T*>(row_sums) + first_row(matrix);
  }

  /// The columns, and then the rows, that `gather` has work for.
  [[nodiscard]] THALWEG_INLINE std::int64_t lines_to_gather() const {
    return mesh >= 0 || strip_count != 1 ? all_columns() + all_rows() : band_count() != 1 ? all_columns() : 0;
  }

  /// What the sums of `updates` or `distances` are multiplied by.
  [[nodiscard]] THALWEG_INLINE double share_of_totals() const {
    const std::int64_t size = slice > 0 ? 1 : all_rows() * columns.whole;
    return counted && size > 0 ? 1 / static_cast<double>(size) : 0;
  }
};

THALWEG_INLINE bool takes(const Job& job, Phase phase) {
  return job.rule != Job::no_rule && job.reduction != Job::no_reduction &&
         job.factored == (phase != Phase::distances);
}

/// Unscales and clips a gradient, as `Stage` does.
template <class T>
struct Unscale {
  T shrink, factor;

  THALWEG_INLINE static Unscale by(double factor) {
    return ::fabs(factor) < 0x1p-64 ? Unscale{T(0x1p-64), T(factor * 0x1p64)} : Unscale{1, T(factor)};
  }
  THALWEG_INLINE T operator()(T g) const { return g * shrink * factor; }
};

template <class T>
THALWEG_INLINE void gather_line(const Reduction& reduction, std::int64_t line) {
  const bool is_column = line < reduction.all_columns();
  const Axis& axis = is_column ? reduction.columns : reduction.rows;
  const std::int64_t index = is_column ? line : line - reduction.all_columns();
  const std::int64_t matrix = index / axis.whole;
  const std::int64_t at = index - matrix * axis.whole;
  T& out = static_cast<T*>(is_column ? reduction.column_sums : reduction.row_sums)[index];
  if (!reduction.counted || !reduction.matrices.has(matrix) || !axis.has(at)) {
    out = 0;
  } else if (const std::int64_t parts = is_column ? reduction.band_count() : reduction.strip_count;
             parts != 1) {
    const std::int64_t own = matrix - reduction.matrices.first;
    double sum = 0;
    for (std::int64_t part = 0; part < parts; ++part) {
      sum += (is_column ? reduction.band_sums<T>(own, part)
                        : reduction.strip_sums<T>(own, part))[at - axis.first];
    }
    out = T(sum);
  }
}

/// The threads that share a matrix, if there is only one.
struct Alone {
  static constexpr int rank = 0;
  static constexpr int size = 1;
  THALWEG_INLINE static double sum(double value) { return value; }
};

/// The phase `factors` for one of the whole tensor's matrices.
template <class T, class Team>
THALWEG_INLINE void factor_matrix(const Reduction& reduction, std::int64_t matrix, Adafactor::Blend blend,
                                  double least, const Team& team) {
  const auto blended = [&](T old, T sum, double per_element) {
    return T((1 - blend.share) * old + blend.share * (sum * per_element + blend.floor));
  };
  const std::int64_t rows = reduction.rows.whole;
  const std::int64_t columns = reduction.columns.whole;
  const double per_row = 1 / static_cast<double>(rows);
  const double per_column = 1 / static_cast<double>(columns);
  T* sums = static_cast<T*>(reduction.column_sums) + matrix * columns;
  T* state = static_cast<T*>(reduction.summaries[1]) + matrix * columns;
  for (std::int64_t j = team.rank; j < columns; j += team.size) {
    state[j] = blended(state[j], sums[j], per_row);
    sums[j] = 1 / rules::root(state[j]);
  }

  sums = static_cast<T*>(reduction.row_sums) + matrix * rows;
  if (reduction.is_vector) {
    if (team.rank == 0) {
      sums[0] = 1;
    }
    return;
  }
  state = static_cast<T*>(reduction.summaries[0]) + matrix * rows;
  double total = 0;
  for (std::int64_t i = team.rank; i < rows; i += team.size) {
    state[i] = blended(state[i], sums[i], per_column);
    total += state[i];
  }
  const T root_of_mean = rules::root(T(formats::larger(team.sum(total) * per_row, least)));
  for (std::int64_t i = team.rank; i < rows; i += team.size) {
    sums[i] = root_of_mean / rules::root(state[i]);
  }
}

/// The phase `distances` for one sampled element.
template <class T>
struct Distance {
  Unscale<T> unscale;
  T decay, keep, take;
  double gain;
  bool starts;  ///< θ₀ is yet to be recorded.
  bool moves;

  THALWEG_INLINE static Distance of(const Prodigy& rule, const Job& job, double grad_factor) {
    const Prodigy::Measure measure = rule.measure(job.given);
    return {Unscale<T>::by(rule.maximize ? -grad_factor : grad_factor),
            T(rule.decoupled_weight_decay ? 0 : rule.weight_decay),
            T(measure.keep),
            T(measure.take),
            measure.gain,
            *job.step == 0,
            rule.lr > 0};
  }

  /// Returns the terms of ⟨g, θ₀ − θ⟩ and of D.
  THALWEG_INLINE std::array<T, 2> operator()(T weight, T grad, T start, T& s) const {
    const T g = unscale(grad) + decay * weight;
    s = keep * s + take * g;
    return {g * (start - weight), rules::magnitude(s)};
  }
};

}  // namespace thalweg::core
