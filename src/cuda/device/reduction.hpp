#pragma once

// The sums before a step, as a kernel for each phase. There are no atomics, so the order of each sum is
// fixed.

#include "cuda/device/lines.hpp"
#include "cuda/device/prologue.hpp"

namespace thalweg::cuda {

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
THALWEG_INLINE void factor(const core::Job& job, const core::Reduction& reduction, const Adafactor& rule,
                           std::int64_t chunk) {
  const Adafactor::Blend blend = rule.blend(*job.step + 1);
  if (reduction.rows.whole + reduction.columns.whole >= many_lines) {
    core::factor_matrix<T>(reduction, chunk, blend, rule.least<T>(), Together{static_cast<int>(threadIdx.x)});
  } else if (const std::int64_t matrix = chunk * threads_per_block + threadIdx.x;
             matrix < reduction.matrices.whole) {
    core::factor_matrix<T>(reduction, matrix, blend, rule.least<T>(), core::Alone{});
  }
}

/// Adds one position's θ² and U² to the sums. Past a block's end, all that is read is zeros.
template <PhaseVariant P, Variant V = P.tensors, class T = Working<V>>
THALWEG_INLINE void add_updates(const Position<V>& at, const core::Job& job, core::Unscale<T> unscale,
                                Adafactor::Scale<T> scale, std::array<T, 2>& sums) {
  Gradient<V> grads(at, job);
  StateOrFactor<V, 0> rows(at, job);
  StateOrFactor<V, 1> columns(at, job);
  if constexpr (P.reads_weights) {
    Weights<V> weights(at, job);
    weights.arrange(at);
    THALWEG_UNROLL
    for (int j = 0; j < V.width / 2; ++j) {
      const Two<V> w = weights.get(j);
      sums[0] += w[0] * w[0] + w[1] * w[1];
    }
  }
  grads.arrange(at);
  rows.arrange(at);
  columns.arrange(at);
  THALWEG_UNROLL
  for (int i = 0; i < V.width; ++i) {
    const T u = scale(unscale(grads.values(i / 2)[i % 2]), rows.get(i / 2)[i % 2], columns.get(i / 2)[i % 2]);
    sums[1] += u * u;
  }
}

/// Adds one position's gain of N, and its D, to the sums.
template <PhaseVariant P, Variant V = P.tensors, class T = Working<V>>
THALWEG_INLINE void add_distances(const Position<V>& at, const core::Job& job,
                                  const core::Reduction& reduction, const core::Distance<T>& distance,
                                  std::array<T, 2>& sums) {
  using R = typename Position<V>::R;
  Weights<V> weights(at, job);
  Gradient<V> grads(at, job);
  const auto sample = [&](int i, T& start, T& s) {
    const T weight = weights.get(i / 2)[i % 2];
    start = distance.starts ? weight : start;
    if (distance.moves && at.run.has_packet(i / R::packet)) {
      const auto terms = distance(weight, grads.values(i / 2)[i % 2], start, s);
      sums = {sums[0] + terms[0], sums[1] + terms[1]};
    }
  };
  if constexpr (P.sliced) {
    weights.arrange(at);
    grads.arrange(at);
    T* const s = in_global_memory(static_cast<T*>(reduction.summaries[0]));
    T* const starts = in_global_memory(static_cast<T*>(reduction.summaries[1]));
    std::int64_t next = 0;
    THALWEG_UNROLL
    for (int i = 0; i < V.width; ++i) {
      const std::int64_t element = at.run.first + R::place(i);
      next = i % R::packet == 0 ? core::divide_up(element, reduction.slice) : next;
      if (at.run.has_packet(i / R::packet) && element == next * reduction.slice) {
        sample(i, starts[next], s[next]);
        ++next;
      }
    }
  } else {
    const std::array<Operand, 2> summaries{{{reduction.summaries[0]}, {reduction.summaries[1]}}};
    const auto old_s = at.run.template read<T>(summaries[0]);
    const auto old_starts = at.run.template read<T>(summaries[1]);
    weights.arrange(at);
    grads.arrange(at);
    auto s = R::each([&](int i) { return R::template get<T>(old_s, i); });
    auto starts = R::each([&](int i) { return R::template get<T>(old_starts, i); });
    THALWEG_UNROLL
    for (int i = 0; i < V.width; ++i) {
      sample(i, starts[i], s[i]);
    }
    at.run.template write<T>(summaries[0], R::pack(s));
    if (distance.starts) {
      at.run.template write<T>(summaries[1], R::pack(starts));
    }
  }
}

THALWEG_INLINE void store_block_sums(std::array<double, 2> own, double factor, double* out) {
  const std::array sums{block_sum(own[0]), block_sum(own[1])};
  if (threadIdx.x == 0) {
    out[0] = sums[0] * factor;
    out[1] = sums[1] * factor;
  }
}

/// The phases `updates` and `distances`, which visit a chunk as the pass does, and leave a pair of sums.
template <PhaseVariant P, Variant V = P.tensors, class T = Working<V>>
THALWEG_INLINE void sum_chunk(const ReductionArguments& arguments, Place place, double grad_factor) {
  struct Shared {
    core::Job job;
    core::Reduction reduction;
    Layout layout;
    core::Distance<T> distance;
  };
  __shared__ std::array<Piece, core::divide_up(sizeof(Shared), sizeof(Piece))> memory;
  auto& shared = reinterpret_cast<Shared&>(memory);
  const core::Job& job = arguments.list.jobs[place.job];
  const Options& options = arguments.options[place.job];
  copy_together(&job, &shared.job);
  copy_together(arguments.reductions + job.reduction, &shared.reduction);
  copy_together(arguments.layouts + place.job, &shared.layout);
  // Its powers, in double, would cost each thread as much as its elements.
  if (P.phase == core::Phase::distances && threadIdx.x == 0) {
    shared.distance = core::Distance<T>::of(rule_in<Prodigy>(options), job, grad_factor);
  }
  __syncthreads();

  std::array<T, 2> sums{};
  double gain = 1;
  if constexpr (P.phase == core::Phase::updates) {
    const auto unscale = core::Unscale<T>::by(grad_factor);
    const auto scale = reinterpret_cast<const Adafactor&>(options.rule).scale<T>();
    for_each_position<V>(shared.layout, arguments.geometry, place.chunk, [&](const Position<V>& at) {
      add_updates<P>(at, shared.job, unscale, scale, sums);
    });
  } else {
    for_each_position<V>(shared.layout, arguments.geometry, place.chunk, [&](const Position<V>& at) {
      add_distances<P>(at, shared.job, shared.reduction, core::Distance<T>(shared.distance), sums);
    });
    gain = shared.distance.gain;
  }
  store_block_sums({sums[0] * gain, sums[1]}, 1, arguments.partials + 2 * std::int64_t{blockIdx.x});
}

template <PhaseVariant P, class T = Working<P.tensors>>
THALWEG_INLINE void reduce(const ReductionArguments& arguments) {
  if (arguments.decision != nullptr && arguments.decision->skip) {
    return;
  }
  const double grad_factor = arguments.decision != nullptr ? arguments.decision->grad_factor : 1;
  const Place place = place_in(arguments.list);
  const core::Job& job = arguments.list.jobs[place.job];
  const core::Reduction& reduction = arguments.reductions[job.reduction];
  if constexpr (P.tiled) {
    sum_tile<P.tensors>(job, reduction, arguments.geometry, core::Unscale<T>::by(grad_factor), place.chunk);
  } else if constexpr (P.phase == core::Phase::lines) {
    sum_line<P.tensors>(job, reduction, arguments.geometry, core::Unscale<T>::by(grad_factor), place.chunk);
  } else if constexpr (P.phase == core::Phase::gather) {
    if (const std::int64_t line = std::int64_t{place.chunk} * threads_per_block + threadIdx.x;
        line < reduction.lines_to_gather()) {
      core::gather_line<T>(reduction, line);
    }
  } else if constexpr (P.phase == core::Phase::factors) {
    factor<T>(job, reduction, reinterpret_cast<const Adafactor&>(arguments.options[place.job].rule),
              place.chunk);
  } else {
    sum_chunk<P>(arguments, place, grad_factor);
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
THALWEG_INLINE void totals(const ReductionArguments& arguments) {
  const JobList& list = arguments.list;
  const core::Reduction& reduction = arguments.reductions[list.jobs[list.members[blockIdx.x]].reduction];
  const std::int64_t first = list.starts[blockIdx.x];
  sum_pairs({arguments.partials + 2 * (first - list.starts[0]), list.starts[blockIdx.x + 1] - first,
             reduction.totals},
            reduction.share_of_totals());
}

}  // namespace thalweg::cuda
