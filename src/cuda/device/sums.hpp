#pragma once

// Sums of squares, linear combinations and Gram matrices, all as accurate as float64. A thread block takes
// one chunk. Reductions write one partial sum for each chunk and `sum` adds those, so there are no atomics.

#include "cuda/device/run.hpp"

namespace thalweg::cuda {

/// The sum of the squares of value(i), to 13 digits, from float32 arithmetic. On a GeForce card float64 is 64
/// times slower, and would take longer than reading the gradient.
///
/// A power of two brings the largest value into [2, 4), so nothing overflows or vanishes. The sum starts at
/// 16, above every square, so each addition's rounding error can be worked out exactly, and those are summed
/// too.
template <int Count, class Value>
THALWEG_INLINE double sum_of_squares(const Value& value) {
  float largest = 0;
  THALWEG_UNROLL
  for (int i = 0; i < Count; ++i) {
    largest = ::fmaxf(largest, ::fabsf(value(i)));
  }
  const std::uint32_t exponent = formats::smaller(formats::larger(formats::bits_of(largest) >> 23, 1U), 254U);
  const float scale = formats::float_of((255 - exponent) << 23);
  float sum = 16;
  float errors = 0;
  THALWEG_UNROLL
  for (int i = 0; i < Count; ++i) {
    const float x = value(i) * scale;
    const float next = ::fmaf(x, x, sum);
    errors += ::fmaf(x, x, sum - next);
    sum = next;
  }
  const auto unscale = formats::same_bits<double>(std::uint64_t{1023 - 256 + 2 * exponent} << 52);
  // An infinite sum has a NaN for its errors.
  return (double{sum - 16} + (formats::bits_of(sum) == formats::float_infinity ? 0 : errors)) * unscale;
}

/// This thread's part of the squares of `count` elements from `first`. The order of the sum does not depend
/// on the address, which changes from one run of a program to the next.
template <DType D>
THALWEG_INLINE double squares_of(const Operand& grad, const std::int64_t* geometry, std::int64_t first,
                                 int count) {
  using S = Stored<D>;
  if constexpr (D != DType::float64) {
    const S* data = in_global_memory(static_cast<const S*>(grad.data));
    const bool flat = grad.geometry == Operand::flat;
    constexpr int share = chunk_elements / threads_per_block;
    constexpr int width = 16 / sizeof(S);
    const auto place = [](int i) {
      return (i / width * threads_per_block + static_cast<int>(threadIdx.x)) * width + i % width;
    };
    if (flat && reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && count % width == 0) {
      const auto packets = each<share / width>([&](int p) {
        using P = Packet<S, width>;
        return place(p * width) < count ? P(*reinterpret_cast<const P*>(data + first + place(p * width)))
                                        : P{};
      });
      return sum_of_squares<share>(
          [&](int i) { return widened<float, D>(packets[i / width].get(i % width)); });
    }
    if (flat) {
      const auto stored = each<share>([&](int i) { return place(i) < count ? data[first + place(i)] : S{}; });
      return sum_of_squares<share>([&](int i) { return widened<float, D>(stored[i]); });
    }
  }
  // Finding a strided element costs more than its float64 arithmetic.
  constexpr int in_flight = 4;
  double sum = 0;
  THALWEG_DO_NOT_UNROLL
  for (auto next = static_cast<int>(threadIdx.x); next < count; next += in_flight * threads_per_block) {
    const auto stored = each<in_flight>([&](int i) {
      const int at = next + i * threads_per_block;
      return at < count ? element_of<S>(grad, geometry, first + at) : S{};
    });
    THALWEG_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      sum = ::fma(widened<double, D>(stored[i]), widened<double, D>(stored[i]), sum);
    }
  }
  return sum;
}

/// Likewise for a chunk of 8-bit blocks, of which each thread takes part of one.
THALWEG_INLINE double squares_of_blocks(const core::Job& job, std::int64_t chunk) {
  constexpr int share = chunk_elements / threads_per_block;
  const std::int64_t block = chunk * chunk_blocks + threadIdx.x / (block_size / share);
  if (block >= block_count(job)) {
    return 0;
  }
  const auto [first, column] = core::place_of(job.blocks, block);
  const auto start = static_cast<int>(threadIdx.x % (block_size / share) * share);
  const std::int64_t count = job.blocks.row_length - column - start;
  const auto* codes = in_global_memory(static_cast<const std::uint8_t*>(job.grad.data)) + first + start;
  const float scale = in_global_memory(job.grad_scales)[block];
  if (count >= share && reinterpret_cast<std::uintptr_t>(codes) % 16 == 0) {
    using P = Packet<std::uint8_t, 16>;
    const auto packets = each<share / 16>([&](int p) { return P(reinterpret_cast<const P*>(codes)[p]); });
    return sum_of_squares<share>([&](int i) { return decoded(packets[i / 16].get(i % 16), scale); });
  }
  return sum_of_squares<share>([&](int i) { return i < count ? decoded(codes[i], scale) : 0; });
}

THALWEG_INLINE void squares(const SquaresArguments& arguments) {
  const Place place = place_in(arguments.list);
  const core::Job& job = arguments.list.jobs[place.job];
  const Operand grad = job.grad;
  const std::int64_t first = std::int64_t{place.chunk} * chunk_elements;
  const auto count = static_cast<int>(formats::smaller<std::int64_t>(size_of(job) - first, chunk_elements));
  double sum = 0;
  if (job.norm_part == arguments.norm_part && grad.dtype == DType::int8) {
    sum = squares_of_blocks(job, place.chunk);
  } else if (job.norm_part == arguments.norm_part) {
    with_floating(grad.dtype,
                  [&]<DType D>() { sum = squares_of<D>(grad, arguments.geometry, first, count); });
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) {
    arguments.partials[blockIdx.x] = sum;
    if (!(sum <= std::numeric_limits<double>::max())) {
      *arguments.bad_gradient = std::int64_t{job.id} + 1;  // Of several, any will do.
    }
  }
}

THALWEG_INLINE void sum(const SumArguments& arguments) {
  const double* numbers = arguments.numbers + blockIdx.x * arguments.count;
  double total = 0;
  for (std::int64_t i = threadIdx.x; i < arguments.count; i += threads_per_block) {
    total += numbers[i];
  }
  total = block_sum(total);
  if (threadIdx.x == 0) {
    double& out = arguments.out[blockIdx.x];
    out = arguments.add_to_out ? out + total : total;
  }
}

using WideRun = Run<4, 1, true>;
using Doubles = std::array<double, WideRun::width>;

/// Calls visit(run) for this thread's runs in one chunk.
template <class Visit>
THALWEG_INLINE void for_each_run(const BundleView& bundle, std::int64_t chunk, const Visit& visit) {
  const std::int64_t end = formats::smaller((chunk + 1) * chunk_elements, bundle.size);
  THALWEG_DO_NOT_UNROLL
  for (std::int64_t first = chunk * chunk_elements + threadIdx.x / WideRun::lanes * block_size; first < end;
       first += threads_per_block * WideRun::width) {
    visit(WideRun::of(bundle.geometry, first, static_cast<int>(end - first)));
  }
}

THALWEG_INLINE Doubles load(const WideRun& run, const Operand operand) {
  Doubles values;
  with_floating(operand.dtype, [&]<DType D>() {
    const auto raw = run.read<Stored<D>>(operand);
    values = WideRun::each([&](int i) { return widened<double, D>(WideRun::get<Stored<D>>(raw, i)); });
  });
  return values;
}

template <DType D>
THALWEG_INLINE Stored<D> narrowed(double value, double noise) {
  if constexpr (is_16_bit_float(D)) {
    return formats::nearest<HalfOf<D>>(value, noise);
  } else {
    return static_cast<Stored<D>>(value);
  }
}

THALWEG_INLINE void combine(const CombineArguments& arguments) {
  const BundleView& bundle = arguments.bundle;
  for_each_run(bundle, blockIdx.x, [&](const WideRun& run) {
    Doubles sums =
        WideRun::each([](int) { return -0.0; });  // Adding to +0 would lose a negative zero's sign.
    THALWEG_DO_NOT_UNROLL
    for (int k = 0; k < bundle.others; ++k) {
      const Doubles values = load(run, bundle.operands[k + 1]);
      sums = WideRun::each([&](int i) { return sums[i] + arguments.coefficients[k] * values[i]; });
    }
    const Operand out = bundle.operands[0];
    with_floating(out.dtype, [&]<DType D>() {
      run.write<Stored<D>>(
          out, WideRun::pack(WideRun::each([&](int i) {
            return narrowed<D>(
                sums[i], arguments.dither.present ? arguments.dither.at(run.first + WideRun::place(i)) : 0);
          })));
    });
  });
}

/// A block takes one point over one chunk. A chunk's blocks are neighbours in the launch, so all but the
/// first find the three anchors in the cache.
THALWEG_INLINE void gram(const GramArguments& arguments) {
  const BundleView& bundle = arguments.bundle;
  const std::int64_t chunk = blockIdx.x / bundle.others;
  const std::int64_t point = blockIdx.x % bundle.others;
  std::array<double, GramArguments::columns> sums{};
  for_each_run(bundle, chunk, [&](const WideRun& run) {
    const Doubles origin = load(run, bundle.operands[0]);
    const Doubles first = load(run, bundle.operands[1]);
    const Doubles second = load(run, bundle.operands[formats::smaller(2, bundle.others)]);
    const Doubles own = load(run, bundle.operands[point + 1]);
    THALWEG_UNROLL
    for (int i = 0; i < WideRun::width; ++i) {
      const double d = own[i] - origin[i];
      sums = {::fma(d, first[i] - origin[i], sums[0]), ::fma(d, second[i] - origin[i], sums[1]),
              ::fma(d, d, sums[2])};
    }
  });
  const std::int64_t chunks = core::divide_up(bundle.size, chunk_elements);
  THALWEG_UNROLL
  for (int column = 0; column < GramArguments::columns; ++column) {
    const double total = block_sum(sums[column]);
    if (threadIdx.x == 0) {
      arguments.partials[(point * GramArguments::columns + column) * chunks + chunk] = total;
    }
  }
}

}  // namespace thalweg::cuda
