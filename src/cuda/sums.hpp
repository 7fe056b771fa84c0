#pragma once

// Sums of squares, linear combinations and Gram matrices, all in float64. A thread block takes one chunk.
// Reductions write one partial sum for each chunk and `Sum` adds those, so there are no atomics.

#include "cuda/pass.hpp"

namespace thalweg::cuda {

using WideRun = Run<double, 4>;

/// Calls visit(run) for this thread's runs in one chunk of `size` elements.
template <class R, class Visit>
THALWEG_INLINE void for_each_run(int index, const std::int64_t* geometry, std::int64_t chunk,
                                 std::int64_t size, const Visit& visit) {
  constexpr auto width = static_cast<std::int64_t>(std::tuple_size_v<typename R::Values>);
  const std::int64_t end = formats::smaller((chunk + 1) * chunk_elements, size);
  THALWEG_DO_NOT_UNROLL
  for (std::int64_t i = chunk * chunk_elements + index * width; i < end; i += threads_per_block * width) {
    visit(R::at(geometry, i, end - i));
  }
}

struct SumSquares {
  using Shared = SumShared;

  JobList list;
  const std::int64_t* geometry;
  std::int32_t norm_part;
  double* partials;

  template <class Thread>
  THALWEG_INLINE void operator()(Thread& thread, Shared& shared) const {
    const JobList::Place place = list.locate(thread.block);
    const core::Job& job = list.jobs[place.job];
    const Operand grad = job.grad;
    const std::int64_t size = job.norm_part == norm_part ? size_of(job) : 0;
    double sum = 0;
    const auto add = [&](const auto& run) {
      const auto values = run.load(grad);
      THALWEG_UNROLL
      for (const double value : values) {
        sum = ::fma(value, value, sum);
      }
    };
    // A single stream needs the wider run to keep enough bytes in flight.
    grad.dtype == DType::float64
        ? for_each_run<WideRun>(thread.index, geometry, place.chunk, size, add)
        : for_each_run<Run<float, 16>>(thread.index, geometry, place.chunk, size, add);
    sum = block_sum(thread, shared, sum);
    if (thread.index == 0) {
      partials[thread.block] = sum;
    }
  }
};

/// Block b adds up the b-th stretch of `count` numbers.
struct Sum {
  using Shared = SumShared;

  const double* numbers;
  std::int64_t count;
  double* out;
  bool add_to_out;

  template <class Thread>
  THALWEG_INLINE void operator()(Thread& thread, Shared& shared) const {
    double sum = 0;
    for (std::int64_t i = thread.index; i < count; i += threads_per_block) {
      sum += numbers[thread.block * count + i];
    }
    sum = block_sum(thread, shared, sum);
    if (thread.index == 0) {
      out[thread.block] = add_to_out ? out[thread.block] + sum : sum;
    }
  }
};

/// A `core::Bundle` on the device.
struct BundleView {
  const Operand* operands;
  const std::int64_t* geometry;
  std::int64_t size;
  int others;  ///< The operands after the first.
};

struct Combine {
  using Shared = NothingShared;

  BundleView bundle;
  const double* coefficients;

  template <class Thread>
  THALWEG_INLINE void operator()(Thread& thread, Shared& /*shared*/) const {
    for_each_run<WideRun>(thread.index, bundle.geometry, thread.block, bundle.size, [&](const WideRun& run) {
      auto sums = WideRun::each([](int) { return -0.0; });  // Adding to +0 would lose a negative zero's sign.
      for (int k = 0; k < bundle.others; ++k) {
        const auto values = run.load(bundle.operands[k + 1]);
        sums = WideRun::each([&](int i) { return sums[i] + coefficients[k] * values[i]; });
      }
      const Operand out = bundle.operands[0];
      if (out.dtype == DType::float64) {
        run.store(out, sums);
      } else if (out.dtype == DType::float32) {
        run.write<float>(out, [&](int i) { return static_cast<float>(sums[i]); });
      } else if (out.dtype == DType::bfloat16) {
        run.write<std::uint16_t>(out, [&](int i) { return formats::nearest<formats::Bf16>(sums[i]); });
      } else {
        run.write<std::uint16_t>(out, [&](int i) { return formats::nearest<formats::Fp16>(sums[i]); });
      }
    });
  }
};

/// A block takes one point over one chunk. A chunk's blocks are neighbours in the launch, so all but the
/// first find the three anchors in the cache.
struct Gram {
  using Shared = std::array<SumShared, gram_columns>;

  BundleView bundle;
  double* partials;  ///< Entry by entry, then chunk by chunk.

  template <class Thread>
  THALWEG_INLINE void operator()(Thread& thread, Shared& shared) const {
    const std::int64_t chunk = thread.block / bundle.others;
    const std::int64_t point = thread.block % bundle.others;
    std::array<double, gram_columns> sums{};
    for_each_run<WideRun>(thread.index, bundle.geometry, chunk, bundle.size, [&](const WideRun& run) {
      const auto origin = run.load(bundle.operands[0]);
      const auto first = run.load(bundle.operands[1]);
      const auto second = run.load(bundle.operands[formats::smaller(2, bundle.others)]);
      const auto own = run.load(bundle.operands[point + 1]);
      THALWEG_UNROLL
      for (std::size_t i = 0; i < origin.size(); ++i) {
        const double d = own[i] - origin[i];
        sums = {::fma(d, first[i] - origin[i], sums[0]), ::fma(d, second[i] - origin[i], sums[1]),
                ::fma(d, d, sums[2])};
      }
    });
    THALWEG_UNROLL
    for (int column = 0; column < gram_columns; ++column) {
      const double sum = block_sum(thread, shared[column], sums[column]);
      if (thread.index == 0) {
        partials[(point * gram_columns + column) * core::divide_up(bundle.size, chunk_elements) + chunk] =
            sum;
      }
    }
  }
};

}  // namespace thalweg::cuda
