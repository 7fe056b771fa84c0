#pragma once

// The phase `lines`: Adafactor's sums of squared gradients, along rows and along columns.

#include "cuda/device/share.hpp"

namespace thalweg::cuda {

/// The scale of the block that has this element, if the gradient is in blocks.
template <DType D>
THALWEG_INLINE float scale_at(const core::Job& job, std::int64_t element) {
  if constexpr (D == DType::int8) {
    const std::int64_t row = job.blocks.rows == 1 ? 0 : element / job.blocks.row_length;
    return in_global_memory(
        job.grad_scales)[row * job.blocks.per_row + (element - row * job.blocks.row_length) / block_size];
  }
  return 0;
}

template <class T, DType D>
THALWEG_INLINE T gradient_of(Stored<D> stored, float scale) {
  if constexpr (D == DType::int8) {
    return decoded(stored, scale);
  } else {
    return widened<T, D>(stored);
  }
}

/// A thread block takes one strip of one band, and reads it once for both sums. Its warps take the rows in
/// turn, and each thread keeps to the same columns.
template <Variant V, class T = Working<V>>
THALWEG_INLINE void sum_tile(const core::Job& job, const core::Reduction& reduction,
                             const std::int64_t* geometry, core::Unscale<T> unscale, unsigned tile) {
  using S = Stored<V.grad>;
  const Operand grad = job.grad;
  using R = Run<core::strip_columns / warp_size, V.packet, V.strided>;
  constexpr int warps = threads_per_block / warp_size;
  constexpr int rows_in_flight = V.packet > 1 && sizeof(S) < 8 && sizeof(T) < 8 ? 2 : 1;

  const auto strips = static_cast<unsigned>(reduction.strip_count);
  const auto bands = static_cast<unsigned>(reduction.band_count());
  const unsigned strip = tile % strips;
  const unsigned band = tile / strips % bands;
  const unsigned matrix = tile / strips / bands;
  const std::int64_t columns = reduction.columns.count;
  const std::int64_t first_row = band * core::band_rows;
  const std::int64_t first_column = strip * core::strip_columns;
  const auto height = static_cast<int>(formats::smaller(reduction.rows.count - first_row, +core::band_rows));
  const auto width = static_cast<int>(formats::smaller(columns - first_column, +core::strip_columns));
  const auto warp = static_cast<int>(threadIdx.x / warp_size);
  const auto offset = static_cast<int>(threadIdx.x % warp_size / R::lanes * block_size);
  const std::int64_t first = (matrix * reduction.rows.count + first_row) * columns + first_column + offset;
  T* const row_sums = in_global_memory(reduction.strip_sums<T>(matrix, strip)) + first_row;

  const auto run_of = [&](int row) {
    return R::of(geometry, first + row * columns, row < height ? width - offset : 0);
  };
  std::array<T, R::width> column_sums{};
  THALWEG_DO_NOT_UNROLL
  for (int row = warp * rows_in_flight; row < height; row += warps * rows_in_flight) {
    const auto rows = each<rows_in_flight>([&](int k) { return run_of(row + k).template read<S>(grad); });
    THALWEG_UNROLL
    for (int k = 0; k < rows_in_flight; ++k) {
      const R run = run_of(row + k);
      T sum = 0;
      float scale = 0;
      THALWEG_UNROLL
      for (int i = 0; i < R::width; ++i) {
        if (i % R::packet == 0 && run.has_packet(i / R::packet)) {
          scale = scale_at<V.grad>(job, run.first + R::place(i));
        }
        const T g = unscale(gradient_of<T, V.grad>(R::template get<S>(rows[k], i), scale));
        sum += g * g;
        column_sums[i] += g * g;
      }
      sum = warp_sum(sum);
      if (threadIdx.x % warp_size == 0 && row + k < height) {
        row_sums[row + k] = sum;
      }
    }
  }

  __shared__ std::array<std::array<T, core::strip_columns>, warps> by_warp;
  THALWEG_UNROLL
  for (int i = 0; i < R::width; ++i) {
    by_warp[warp][offset + R::lane() * R::packet + R::place(i)] = column_sums[i];
  }
  __syncthreads();
  THALWEG_DO_NOT_UNROLL
  for (auto column = static_cast<int>(threadIdx.x); column < width; column += threads_per_block) {
    T sum = 0;
    THALWEG_UNROLL
    for (int other = 0; other < warps; ++other) {
      sum += by_warp[other][column];
    }
    reduction.band_sums<T>(matrix, band)[first_column + column] = sum;
  }
}

/// For vectors and narrow matrices: a thread takes one row, or one band of one column.
template <Variant V, class T = Working<V>>
THALWEG_INLINE void sum_line(const core::Job& job, const core::Reduction& reduction,
                             const std::int64_t* geometry, core::Unscale<T> unscale, std::int64_t chunk) {
  const std::int64_t rows = reduction.rows.count;
  const std::int64_t columns = reduction.columns.count;
  const bool is_row = chunk < row_chunks(reduction);
  const std::int64_t line =
      (is_row ? chunk : chunk - row_chunks(reduction)) * threads_per_block + threadIdx.x;
  const std::int64_t matrix = line / (is_row ? rows : columns * reduction.band_count());
  if (matrix >= reduction.matrices.count) {
    return;
  }
  std::int64_t first = line * columns;
  std::int64_t count = columns;
  T* out = reduction.strip_sums<T>(matrix, 0) + (line - matrix * rows);
  if (!is_row) {
    const std::int64_t band = line / columns % reduction.band_count();
    first = (matrix * rows + band * core::band_rows) * columns + line % columns;
    count = formats::smaller(rows - band * core::band_rows, +core::band_rows);
    out = reduction.band_sums<T>(matrix, band) + line % columns;
  }

  using S = Stored<V.grad>;
  const Operand grad = job.grad;
  constexpr int in_flight = 8;
  const std::int64_t stride = is_row ? 1 : columns;
  T sum = 0;
  THALWEG_DO_NOT_UNROLL
  for (std::int64_t done = 0; done < count; done += in_flight) {
    const auto stored = each<in_flight>([&](int i) {
      return done + i < count ? element_of<S>(grad, geometry, first + (done + i) * stride) : S{};
    });
    T part = 0;
    THALWEG_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      const float scale = done + i < count ? scale_at<V.grad>(job, first + (done + i) * stride) : 0;
      const T g = unscale(gradient_of<T, V.grad>(stored[i], scale));
      part += g * g;
    }
    sum += part;
  }
  *out = sum;
}

}  // namespace thalweg::cuda
