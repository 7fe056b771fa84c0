#pragma once

// The sums before a step, a tile at a time.

#include "cpu/gradient.hpp"

namespace thalweg::cpu::THALWEG_ISA {

/// Adds terms(i), which are `Count` numbers, for each i below `count`. Every instruction set adds in one
/// order.
template <class T, std::size_t Count, class Terms>
THALWEG_INLINE void add_terms(std::array<double, Count>& totals, int count, const Terms& terms) {
  constexpr int lanes = 16;
  int i = 0;
  if (count >= lanes) {
    std::array<std::array<T, lanes>, Count> sums{};
    for (; i + lanes <= count; i += lanes) {
      THALWEG_INDEPENDENT_ITERATIONS
#pragma GCC unroll 1  // Unrolled, it would not be vectorised.
      for (int lane = 0; lane < lanes; ++lane) {
        const std::array<T, Count> these = terms(i + lane);
        for (std::size_t k = 0; k < Count; ++k) {
          sums[k][lane] += these[k];
        }
      }
    }
    for (std::size_t k = 0; k < Count; ++k) {
      const auto four = [&](int j) THALWEG_INLINE_LAMBDA {
        return (sums[k][j] + sums[k][j + 8]) + (sums[k][j + 4] + sums[k][j + 12]);
      };
      totals[k] += (four(0) + four(2)) + (four(1) + four(3));
    }
  }
  for (; i < count; ++i) {
    const std::array<T, Count> these = terms(i);
    for (std::size_t k = 0; k < Count; ++k) {
      totals[k] += these[k];
    }
  }
}

template <class Half, class Remainder>
THALWEG_INLINE void join_tile(const core::Job& job, const Tile& tile, float* out) {
  Buffer<std::uint16_t> weight_buffer;
  Buffer<Remainder> remainder_buffer;
  const std::uint16_t* weights = weight_buffer.data();
  const Remainder* remainders = remainder_buffer.data();
  if (tile.count % width == 0) {
    weights = gather(job.weight, tile, weight_buffer.data());
    remainders = gather(job.remainder, tile, remainder_buffer.data());
  } else {
    weight_buffer = {};
    remainder_buffer = {};
    copy<Direction::in>(job.weight, tile, weight_buffer.data());
    copy<Direction::in>(job.remainder, tile, remainder_buffer.data());
  }
  for (int at = 0; at < tile.count; at += width) {
    const Halves low =
        sizeof(Remainder) == 1 ? Lanes::load_high_bytes(remainders + at) : load<Halves>(remainders + at);
    Plain<float, true>::store(out + at, formats::join<Half, Lanes>({load<Halves>(weights + at), low}));
  }
}

/// A tile of the weights with their remainders.
template <class T>
const T* read_weights(const core::Job& job, const Tile& tile, T* buffer) {
  prefetch_after(job.weight, tile);
  if constexpr (std::is_same_v<T, float>) {
    if (job.remainder_format != Format::none) {
      prefetch_after(job.remainder, tile);
      const bool wide = job.remainder_format == Format::remainder16;
      if (job.weight.dtype == DType::bfloat16) {
        wide ? join_tile<formats::Bf16, std::int16_t>(job, tile, buffer)
             : join_tile<formats::Bf16, std::int8_t>(job, tile, buffer);
      } else {
        wide ? join_tile<formats::Fp16, std::int16_t>(job, tile, buffer)
             : join_tile<formats::Fp16, std::int8_t>(job, tile, buffer);
      }
      return buffer;
    }
  }
  return read(job.weight, tile, buffer);
}

/// Some bands follow one another in the order of the elements, so it reads them as one stretch.
template <class T>
void sum_lines(const Reduced& subject, Range bands) {
  const core::Reduction& reduction = subject.reduction;
  const auto unscale = core::Unscale<T>::by(subject.grad_factor);
  const std::int64_t per_matrix = reduction.band_count();
  const std::int64_t columns = reduction.columns.count;
  std::int64_t matrix = bands.begin / per_matrix;
  std::int64_t band = bands.begin % per_matrix;
  const auto element_of = [&](std::int64_t number) THALWEG_INLINE_LAMBDA {
    return (number / per_matrix * reduction.rows.count + number % per_matrix * core::band_rows) * columns;
  };
  const std::int64_t end = element_of(bands.end);
  Tile tile{subject.geometry, element_of(bands.begin), 0};
  Buffer<T> buffer;
  const T* grads = nullptr;
  int used = 0;
  for (std::int64_t number = bands.begin; number < bands.end; ++number) {
    T* const column_sums = reduction.band_sums<T>(matrix, band);
    T* const row_sums = static_cast<T*>(reduction.row_sums) + reduction.first_row(matrix);
    const std::int64_t first_row = band * core::band_rows;
    for (std::int64_t j = 0; j < columns; ++j) {
      column_sums[j] = 0;
    }
    for (std::int64_t row = first_row;
         row < formats::smaller(first_row + core::band_rows, reduction.rows.count); ++row) {
      std::array<double, 1> sum{};
      for (std::int64_t column = 0; column < columns;) {
        if (used == tile.count) {
          tile.first += tile.count;
          tile.count = static_cast<int>(formats::smaller<std::int64_t>(tile_size, end - tile.first));
          grads = read_gradient(subject.job, tile, buffer.data());
          used = 0;
        }
        const auto count =
            static_cast<int>(formats::smaller<std::int64_t>(columns - column, tile.count - used));
        add_terms<T>(sum, count,
                     [=, from = grads + used, to = column_sums + column](int i) THALWEG_INLINE_LAMBDA {
                       const T g = unscale(from[i]);
                       to[i] += g * g;
                       return std::array{g * g};
                     });
        used += count;
        column += count;
      }
      row_sums[row] = static_cast<T>(sum[0]);
    }
    band = band + 1 < per_matrix ? band + 1 : 0;
    matrix += band == 0 ? 1 : 0;
  }
}

/// Sums the squares in each row and column of some filters. One filter's elements, and its sums, are `along`
/// apart. The next filter's sums are `between` further on, and its elements the square of that.
template <class T, int Side>
THALWEG_INLINE void square_filters(const T* grads, int count, core::Unscale<T> unscale, int along,
                                   int between, T* rows, T* columns) {
  THALWEG_INDEPENDENT_ITERATIONS
  for (int f = 0; f < count; ++f) {
#pragma GCC unroll 3
    for (int i = 0; i < Side; ++i) {
      double row = 0;
      T column = 0;
#pragma GCC unroll 3
      for (int j = 0; j < Side; ++j) {
        const T across = unscale(grads[f * between * between + (i * Side + j) * along]);
        const T down = unscale(grads[f * between * between + (j * Side + i) * along]);
        row += across * across;
        column += down * down;
      }
      rows[f * between + i * along] = static_cast<T>(row);
      columns[f * between + i * along] = column;
    }
  }
}

/// Likewise for so many 3 × 3 filters, which are first turned so that each has a lane.
template <int Count>
THALWEG_INLINE void square_in_lanes(const float* grads, core::Unscale<float> unscale, float* rows,
                                    float* columns) {
  constexpr std::int64_t stride = Count * sizeof(float);
  constexpr std::int64_t vectors = stride / vector_bytes;
  const auto bytes = [](const float* values) { return reinterpret_cast<char*>(const_cast<float*>(values)); };
  std::array<Buffer<float>, 3> turned;
  Transposer<std::uint32_t, 9>::move_channels<Direction::out>(bytes(turned[0].data()), stride, vectors,
                                                              bytes(grads));
  square_filters<float, 3>(turned[0].data(), Count, unscale, Count, 1, turned[1].data(), turned[2].data());
  Transposer<std::uint32_t, 3>::move_channels<Direction::in>(bytes(turned[1].data()), stride, vectors,
                                                             bytes(rows));
  Transposer<std::uint32_t, 3>::move_channels<Direction::in>(bytes(turned[2].data()), stride, vectors,
                                                             bytes(columns));
}

/// `sum_lines` for square filters, with the same order of sums.
template <class T, int Side>
void sum_filters(const Reduced& subject, Range filters) {
  constexpr int taps = Side * Side;
  constexpr int most = tile_size / taps / 16 * 16;
  const core::Reduction& reduction = subject.reduction;
  const auto unscale = core::Unscale<T>::by(subject.grad_factor);
  Buffer<T> buffer;
  for (std::int64_t first = filters.begin; first < filters.end; first += most) {
    const auto count = static_cast<int>(formats::smaller<std::int64_t>(most, filters.end - first));
    const T* grads =
        read_gradient(subject.job, {subject.geometry, first * taps, count * taps}, buffer.data());
    const std::int64_t line = reduction.first_row(first);
    for (const void* sums : {reduction.row_sums, reduction.column_sums}) {
      prefetch_elements(sums, sizeof(T), line + most * Side, most * Side);
    }
    for (const void* state : reduction.summaries) {
      prefetch_elements(state, sizeof(T), line, most * Side);
    }
    T* const rows = static_cast<T*>(reduction.row_sums) + line;
    T* const columns = static_cast<T*>(reduction.column_sums) + line;
    if constexpr (Side == 3 && std::is_same_v<T, float>) {
      if (count == most) {
        square_in_lanes<most>(grads, unscale, rows, columns);
        continue;
      }
    }
    square_filters<T, Side>(grads, count, unscale, 1, Side, rows, columns);
  }
}

/// With a `Side`, the matrices are known to be square filters, and the loop over them vectorises.
template <class T, int Side = 0>
void factor_matrices(const Reduced& subject, Range matrices) {
  core::Reduction reduction = subject.reduction;
  if constexpr (Side > 0) {
    reduction.rows.whole = reduction.columns.whole = Side;
    reduction.is_vector = false;
  }
  const Adafactor::Blend blend = subject.adafactor->blend(*subject.job.step + 1);
  const double least = subject.adafactor->least<T>();
  // An iteration reads back what it has stored, and with this promise Clang 14 gets the wrong result.
#if !defined(__clang__)
  THALWEG_INDEPENDENT_ITERATIONS
#endif
  for (std::int64_t matrix = matrices.begin; matrix < matrices.end; ++matrix) {
    core::factor_matrix<T>(reduction, matrix, blend, least, core::Alone{});
  }
}

template <class T>
std::array<double, 2> sum_updates(const Reduced& subject, Range elements) {
  const core::Job& job = subject.job;
  const auto unscale = core::Unscale<T>::by(subject.grad_factor);
  const auto scale = subject.adafactor->scale<T>();
  std::array<double, 1> weights{};
  std::array<double, 1> updates{};
  std::array<Buffer<T>, 3> buffers;
  for_each_tile(subject.geometry, elements, [&](const Tile& tile) {
    if (subject.adafactor->scale_parameter) {
      const T* w = read_weights(job, tile, buffers[0].data());
      add_terms<T>(weights, tile.count, [=](int i) THALWEG_INLINE_LAMBDA { return std::array{w[i] * w[i]}; });
    }
    const T* rows = gather(job.state[0], tile, buffers[1].data());
    const T* columns = gather(job.state[1], tile, buffers[2].data());
    const T* grads = read_gradient(job, tile, buffers[0].data());
    add_terms<T>(updates, tile.count, [=](int i) THALWEG_INLINE_LAMBDA {
      const T u = scale(unscale(grads[i]), rows[i], columns[i]);
      return std::array{u * u};
    });
  });
  return {weights[0], updates[0]};
}

template <class T, int Side>
std::array<double, 2> sum_filters_at_once(const Reduced& subject, Range elements) {
  std::array<double, 2> totals{};
  for (std::int64_t first = elements.begin; first < elements.end; first += filter_stretch) {
    const std::int64_t end = formats::smaller(first + filter_stretch, elements.end);
    const Range filters{first / Side / Side, end / Side / Side};
    sum_filters<T, Side>(subject, filters);
    factor_matrices<T, Side>(subject, filters);
    const auto sums = sum_updates<T>(subject, {first, end});
    totals = {totals[0] + sums[0], totals[1] + sums[1]};
  }
  return totals;
}

template <class T>
std::array<double, 2> sum_distances(const Reduced& subject, Range samples) {
  const core::Job& job = subject.job;
  const std::int64_t slice = subject.reduction.slice;
  const auto distance = core::Distance<T>::of(*subject.prodigy, job, subject.grad_factor);
  std::array<double, 2> sums{};
  std::array<Buffer<T>, 2> buffers;
  for (std::int64_t first = samples.begin; first < samples.end;) {
    const auto count =
        static_cast<int>(formats::smaller(core::divide_up(tile_size, slice), samples.end - first));
    const Tile tile{subject.geometry, first * slice, static_cast<int>((count - 1) * slice + 1)};
    const T* weights = read_weights(job, tile, buffers[0].data());
    const T* grads = read_gradient(job, tile, buffers[1].data());
    for (int i = 0; slice > 1 && i < count; ++i) {
      buffers[0].data()[i] = weights[i * slice];
      buffers[1].data()[i] = grads[i * slice];
    }
    weights = slice > 1 ? buffers[0].data() : weights;
    grads = slice > 1 ? buffers[1].data() : grads;
    T* const s = static_cast<T*>(subject.reduction.summaries[0]) + first;
    T* const starts = static_cast<T*>(subject.reduction.summaries[1]) + first;
    if (distance.starts) {
      ::memcpy(starts, weights, count * sizeof(T));
    }
    if (distance.moves) {
      add_terms<T>(sums, count, [=](int i) THALWEG_INLINE_LAMBDA {
        return distance(weights[i], grads[i], starts[i], s[i]);
      });
    }
    first += count;
  }
  return {sums[0] * distance.gain, sums[1]};
}

template <class T>
THALWEG_INLINE void reduce_as(core::Phase phase, const Reduced& subject, Range items, double* pair) {
  const std::int64_t side = filter_side(subject.reduction);
  if (phase == core::Phase::lines) {
    (side == 1 ? sum_filters<T, 1> : side == 3 ? sum_filters<T, 3> : sum_lines<T>)(subject, items);
  } else if (phase == core::Phase::gather) {
    for (std::int64_t line = items.begin; line < items.end; ++line) {
      core::gather_line<T>(subject.reduction, line);
    }
  } else if (phase == core::Phase::factors) {
    (side == 1   ? factor_matrices<T, 1>
     : side == 3 ? factor_matrices<T, 3>
                 : factor_matrices<T>)(subject, items);
  } else {
    const auto sums = (phase == core::Phase::distances    ? sum_distances<T>
                       : !sums_at_once(subject.reduction) ? sum_updates<T>
                       : side == 1                        ? sum_filters_at_once<T, 1>
                                                          : sum_filters_at_once<T, 3>)(subject, items);
    pair[0] = sums[0];
    pair[1] = sums[1];
  }
}

inline void reduce(core::Phase phase, const Reduced& subject, Range items, double* pair) {
  subject.job.weight.dtype == DType::float64 ? reduce_as<double>(phase, subject, items, pair)
                                             : reduce_as<float>(phase, subject, items, pair);
}

}  // namespace thalweg::cpu::THALWEG_ISA
