#pragma once

// The sums before a step, as a kernel for each phase. There are no atomics, so the order of each sum is
// fixed.

#include "cuda/device/prologue.hpp"
#include "cuda/device/run.hpp"

namespace thalweg::cuda {

template <class S>
THALWEG_INLINE S element_of(const Operand& operand, const std::int64_t* geometry, std::int64_t element) {
  const S* data = in_global_memory(static_cast<const S*>(operand.data));
  return data[operand.geometry == Operand::flat ? element
                                                : strided_offset(operand.geometry, geometry, element)];
}

/// One thread block's view of its job. G is the gradient's dtype, and T the working type.
template <class T, DType G>
struct Subject {
  const core::Job& job;
  const core::Survey& survey;
  const std::int64_t* geometry;

  [[nodiscard]] THALWEG_INLINE T gradient(std::int64_t element) const {
    return widened<T, G>(element_of<Stored<G>>(job.grad, geometry, element));
  }

  /// With its remainder.
  [[nodiscard]] THALWEG_INLINE T weight(std::int64_t element) const {
    if (sizeof(T) == 8 || job.weight.dtype == DType::float32) {
      return element_of<T>(job.weight, geometry, element);
    }
    formats::Split<TwoLanes> halves{Halves::of(element_of<std::uint16_t>(job.weight, geometry, element)),
                                    Halves::of(0)};
    if (job.remainder_format == Format::remainder16) {
      halves.remainder = Halves::of(element_of<std::uint16_t>(job.remainder, geometry, element));
    } else if (job.remainder_format == Format::remainder8) {
      halves.remainder = Halves::of(element_of<std::uint8_t>(job.remainder, geometry, element) << 8);
    }
    return job.weight.dtype == DType::bfloat16 ? formats::join<formats::Bf16, TwoLanes>(halves)[0]
                                               : formats::join<formats::Fp16, TwoLanes>(halves)[0];
  }

  /// Sums the squares of `count` gradients, `stride` apart, with several loads in flight.
  [[nodiscard]] THALWEG_INLINE T squares(core::Unscale<T> unscale, std::int64_t first, std::int64_t count,
                                         std::int64_t stride) const {
    constexpr int in_flight = 8;
    T sum = 0;
    THALWEG_DO_NOT_UNROLL
    for (std::int64_t done = 0; done < count; done += in_flight) {
      std::array<T, in_flight> values;
      THALWEG_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        values[i] = done + i < count ? unscale(gradient(first + (done + i) * stride)) : 0;
      }
      T part = 0;
      THALWEG_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        part += values[i] * values[i];
      }
      sum += part;
    }
    return sum;
  }
};

template <class T, DType G>
THALWEG_INLINE void sum_lines(const Subject<T, G>& subject, core::Unscale<T> unscale, std::int64_t chunk) {
  const core::Survey& survey = subject.survey;
  const std::int64_t rows = survey.rows.count;
  const std::int64_t columns = survey.columns.count;
  if (chunk < row_chunks(survey)) {
    const int team = columns >= long_row ? warp_size : 1;
    const int rank = static_cast<int>(threadIdx.x) % team;
    const std::int64_t line = (chunk * threads_per_block + threadIdx.x) / team;
    const bool exists = line < survey.matrices.count * rows;
    T sum = subject.squares(unscale, line * columns + rank,
                            exists ? core::divide_up(columns - rank, team) : 0, team);
    for (int lanes = team / 2; lanes > 0; lanes /= 2) {
      sum += __shfl_xor_sync(whole_warp, sum, lanes);
    }
    if (exists && rank == 0) {
      static_cast<T*>(survey.row_sums)[survey.first_row(line / rows) + line % rows] = sum;
    }
    return;
  }
  const std::int64_t item = (chunk - row_chunks(survey)) * threads_per_block + threadIdx.x;
  const std::int64_t column = item % columns;
  const std::int64_t band = item / columns % survey.band_count();
  if (const std::int64_t matrix = item / columns / survey.band_count(); matrix < survey.matrices.count) {
    const std::int64_t first_row = band * core::band_rows;
    survey.band_sums<T>(matrix, band)[column] =
        subject.squares(unscale, (matrix * rows + first_row) * columns + column,
                        formats::smaller(rows - first_row, +core::band_rows), columns);
  }
}

/// A thread block, as the team of `factor_matrix`.
struct Together {
  static constexpr int size = threads_per_block;
  int rank;

  THALWEG_INLINE static double sum(double value) {
    __shared__ double total;
    value = block_sum(value);
    if (threadIdx.x == 0) {
      total = value;
    }
    __syncthreads();
    return total;
  }
};

template <class T>
THALWEG_INLINE void factor(const core::Job& job, const core::Survey& survey, const Adafactor& rule,
                           std::int64_t chunk) {
  const Adafactor::Blend blend = rule.blend(*job.step + 1);
  if (survey.rows.whole + survey.columns.whole >= many_lines) {
    core::factor_matrix<T>(survey, chunk, blend, rule.least<T>(), Together{static_cast<int>(threadIdx.x)});
  } else if (const std::int64_t matrix = chunk * threads_per_block + threadIdx.x;
             matrix < survey.matrices.whole) {
    core::factor_matrix<T>(survey, matrix, blend, rule.least<T>(), core::Alone{});
  }
}

/// This thread's share of a chunk's sums of θ² and of U².
template <class T, DType G>
THALWEG_INLINE std::array<double, 2> sum_updates(const Subject<T, G>& subject, core::Unscale<T> unscale,
                                                 const Adafactor& rule, std::int64_t chunk) {
  const core::Survey& survey = subject.survey;
  const std::int64_t end = formats::smaller((chunk + 1) * chunk_elements, size_of(subject.job));
  std::int64_t element = chunk * chunk_elements + threadIdx.x;
  if (element >= end) {
    return {};
  }
  // The element's place is kept as three digits, and so is the stride, which spares dividing.
  const auto digits = [&](std::int64_t number) {
    const std::int64_t line = number / survey.columns.count;
    return std::array{line / survey.rows.count, line % survey.rows.count, number % survey.columns.count};
  };
  const auto stride = digits(threads_per_block);
  const auto scale = rule.scale<T>();
  std::array<T, 2> sums{};
  for (auto at = digits(element); element < end; element += threads_per_block) {
    const T u = scale(
        unscale(subject.gradient(element)),
        in_global_memory(static_cast<const T*>(survey.row_sums))[survey.first_row(at[0]) + at[1]],
        in_global_memory(static_cast<const T*>(survey.column_sums))[survey.first_column(at[0]) + at[2]]);
    const T weight = rule.scale_parameter ? subject.weight(element) : 0;
    sums = {sums[0] + weight * weight, sums[1] + u * u};
    const bool next_row = (at[2] += stride[2]) >= survey.columns.count;
    at[2] -= next_row ? survey.columns.count : 0;
    const bool next_matrix = (at[1] += stride[1] + int{next_row}) >= survey.rows.count;
    at[1] -= next_matrix ? survey.rows.count : 0;
    at[0] += stride[0] + int{next_matrix};
  }
  return {sums[0], sums[1]};
}

/// This thread's share of a chunk's gain of N, and of D.
template <class T, DType G>
THALWEG_INLINE std::array<double, 2> sum_distances(const Subject<T, G>& subject, const Options& options,
                                                   double grad_factor, std::int64_t chunk) {
  // Its powers, in double, would cost each thread as much as its elements.
  __shared__ std::array<double, core::divide_up(sizeof(core::Distance<T>), sizeof(double))> memory;
  if (threadIdx.x == 0) {
    reinterpret_cast<core::Distance<T>&>(memory) =
        core::Distance<T>::of(rule_in<Prodigy>(options), subject.job, grad_factor);
  }
  __syncthreads();
  const auto distance = reinterpret_cast<const core::Distance<T>&>(memory);
  const std::int64_t slice = subject.survey.slice;
  const std::int64_t end =
      formats::smaller((chunk + 1) * chunk_elements, core::divide_up(size_of(subject.job), slice));
  T* const s = in_global_memory(static_cast<T*>(subject.survey.summaries[0]));
  T* const starts = in_global_memory(static_cast<T*>(subject.survey.summaries[1]));
  std::array<T, 2> sums{};
  for (std::int64_t sample = chunk * chunk_elements + threadIdx.x; sample < end;
       sample += threads_per_block) {
    const T weight = subject.weight(sample * slice);
    if (distance.starts) {
      starts[sample] = weight;
    }
    if (distance.moves) {
      const auto terms = distance(weight, subject.gradient(sample * slice), starts[sample], s[sample]);
      sums = {sums[0] + terms[0], sums[1] + terms[1]};
    }
  }
  return {sums[0] * distance.gain, sums[1]};
}

THALWEG_INLINE void store_block_sums(std::array<double, 2> own, double factor, double* out) {
  const std::array sums{block_sum(own[0]), block_sum(own[1])};
  if (threadIdx.x == 0) {
    out[0] = sums[0] * factor;
    out[1] = sums[1] * factor;
  }
}

template <core::Phase P, class T>
THALWEG_INLINE void survey_as(const SurveyArguments& arguments, Place place) {
  const core::Job& job = arguments.list.jobs[place.job];
  const core::Survey& survey = arguments.surveys[job.survey];
  const Options& options = arguments.options[place.job];
  const auto& adafactor = reinterpret_cast<const Adafactor&>(options.rule);
  if constexpr (P == core::Phase::gather) {
    if (const std::int64_t line = std::int64_t{place.chunk} * threads_per_block + threadIdx.x;
        line < survey.lines_to_gather()) {
      core::gather_line<T>(survey, line);
    }
  } else if constexpr (P == core::Phase::factors) {
    factor<T>(job, survey, adafactor, place.chunk);
  } else {
    const double grad_factor = arguments.verdict != nullptr ? arguments.verdict->grad_factor : 1;
    std::array<double, 2> sums{};
    with_floating(job.grad.dtype, [&]<DType G>() {
      const Subject<T, G> subject{job, survey, arguments.geometry};
      if constexpr (P == core::Phase::lines) {
        sum_lines(subject, core::Unscale<T>::by(grad_factor), place.chunk);
      } else if constexpr (P == core::Phase::updates) {
        sums = sum_updates(subject, core::Unscale<T>::by(grad_factor), adafactor, place.chunk);
      } else {
        sums = sum_distances(subject, options, grad_factor, place.chunk);
      }
    });
    if constexpr (P != core::Phase::lines) {
      store_block_sums(sums, 1, arguments.partials + 2 * std::int64_t{blockIdx.x});
    }
  }
}

template <core::Phase P>
THALWEG_INLINE void survey(const SurveyArguments& arguments) {
  if (arguments.verdict == nullptr || !arguments.verdict->skip) {
    const Place place = place_in(arguments.list);
    const bool wide = arguments.list.jobs[place.job].weight.dtype == DType::float64;
    wide ? survey_as<P, double>(arguments, place) : survey_as<P, float>(arguments, place);
  }
}

THALWEG_INLINE void sum_pairs(const PairsArguments& arguments, double factor = 1) {
  std::array<double, 2> sums{};
  for (std::int64_t i = threadIdx.x; i < arguments.count; i += threads_per_block) {
    sums = {sums[0] + arguments.pairs[2 * i], sums[1] + arguments.pairs[2 * i + 1]};
  }
  store_block_sums(sums, factor, arguments.out);
}

/// Thread block b adds up the partial sums of the list's b-th job.
THALWEG_INLINE void totals(const SurveyArguments& arguments) {
  const JobList& list = arguments.list;
  const core::Survey& survey = arguments.surveys[list.jobs[list.members[blockIdx.x]].survey];
  const std::int64_t first = list.starts[blockIdx.x];
  sum_pairs(
      {arguments.partials + 2 * (first - list.starts[0]), list.starts[blockIdx.x + 1] - first, survey.totals},
      survey.share_of_totals());
}

}  // namespace thalweg::cuda
