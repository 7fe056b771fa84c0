#pragma once

// The step as a kernel, for one variant. A thread block takes one chunk of one job, and a thread takes a run
// of each of its storage blocks: read everything → decode → rule → average → encode.

#include "cuda/device/share.hpp"
#include "kernels/stage.hpp"

namespace thalweg::cuda {

template <Variant V>
using Values = std::array<Two<V>, V.width / 2>;

/// A thread's part of `Parameter::squares`.
template <Variant V>
struct Record {
  bool skips;
  std::array<Working<V>, 3> sums{};

  THALWEG_INLINE void add(const Position<V>& at, const Gradient<V>& grads, const Weights<V>& weights) {
    THALWEG_UNROLL
    for (int i = 0; i < V.width; ++i) {
      if (at.run.has_packet(i / V.packet)) {
        const auto g = grads.values(i / 2)[i % 2];
        const auto old = weights.get(i / 2)[i % 2];
        const auto now = skips ? old : weights.as_stored(i / 2)[i % 2];
        sums = {sums[0] + g * g, sums[1] + (now - old) * (now - old), sums[2] + now * now};
      }
    }
  }
};

/// Returns the new weights.
template <Variant V>
THALWEG_INLINE Values<V> step(const Position<V>& at, const core::Job& job, const core::Constants& constants,
                              Record<V>& record) {
  static_assert(max_states == 3);
  Weights<V> weights(at, job);
  Gradient<V> grads(at, job);
  StateOrFactor<V, 0> first(at, job);
  StateOrFactor<V, 1> second(at, job);
  StateCodec<V, 2> third(at, job);
  weights.arrange(at);
  grads.arrange(at);
  first.arrange(at);
  second.arrange(at);
  third.arrange(at);

  using R = std::variant_alternative_t<V.rule, Rule>;
  using Stage = core::Stage<R, Working<V>>;
  Stage stage = reinterpret_cast<const Stage&>(constants.stage);
  const auto noise = at.draw(constants.fine_noise);
  const auto step_pair = [&](int j) {
    Two<V> w = weights.get(j);
    Two<V> g = grads.values(j);
    std::array state{first.get(j), second.get(j), third.get(j)};
    stage(w[0], g[0], state[0][0], state[1][0], state[2][0]);
    stage(w[1], g[1], state[0][1], state[1][1], state[2][1]);
    weights.set(j, w, noise[j]);
    if constexpr (!rules::Factored<R>) {
      first.set(j, state[0], noise[j]);
      second.set(j, state[1], noise[j]);
    }
    third.set(j, state[2], noise[j]);
    return w;
  };
  bool usual = V.width > 4;  // Other passes have instructions to spare.
  stage.flags([&](bool flag, bool value) { usual &= flag == value; });
  Values<V> stepped;
  if (usual) [[likely]] {
    stage.flags([](bool& flag, bool value) { flag = value; });
    stepped = Position<V>::R::each_pair(step_pair);
  } else {
    stepped = Position<V>::R::each_pair(step_pair);
  }

  if constexpr (V.records) {
    record.add(at, grads, weights);
    if (record.skips) {
      return stepped;  // No average takes a sample.
    }
  }
  weights.store(at, job);
  if constexpr (!rules::Factored<R>) {
    first.store(at, job, constants);
    second.store(at, job, constants);
  }
  third.store(at, job, constants);
  return stepped;
}

/// One thread's work on one storage block.
template <Variant V>
THALWEG_INLINE void work(const Position<V>& at, const core::Job& job, const core::Constants& constants,
                         const core::Tables& tables, Record<V>& record) {
  Values<V> values;
  if constexpr (V.rule != core::Job::no_rule) {
    values = step(at, job, constants, record);
  } else {
    Weights<V> weights(at, job);
    weights.arrange(at);
    values = Position<V>::R::each_pair([&](int j) { return weights.get(j); });
  }
  if constexpr (V.averages) {
    core::for_each_sample(job, tables, [&](const Operand accumulator, double share) {
      Elements<V, Variant::average_part, working_dtype(V.weight)> average(at, accumulator);
      average.arrange(at);
      const auto taken = static_cast<Working<V>>(share);
      THALWEG_UNROLL
      for (int j = 0; j < V.width / 2; ++j) {
        const Two<V> old = average.values(j);
        average.set_values(
            j, {core::averaged(old[0], values[j][0], taken), core::averaged(old[1], values[j][1], taken)});
      }
      average.store(at, accumulator);
    });
  }
}

template <Variant V>
THALWEG_INLINE void pass(const PassArguments& arguments) {
  const core::Tables& tables = arguments.tables;
  Record<V> record{tables.decision != nullptr && in_global_memory(tables.decision)->skip};
  if (record.skips && !V.records) {
    return;
  }
  // Here the job is out of the streamed caches, and out of the registers.
  struct Shared {
    core::Job job;
    core::Constants constants;
    Layout layout;
  };
  __shared__ std::array<Piece, core::divide_up(sizeof(Shared), sizeof(Piece))> memory;
  core::Job& job = reinterpret_cast<Shared&>(memory).job;
  core::Constants& constants = reinterpret_cast<Shared&>(memory).constants;
  Layout& layout = reinterpret_cast<Shared&>(memory).layout;
  const Place place = place_in(arguments.list);
  copy_together(arguments.list.jobs + place.job, &job);
  copy_together(arguments.constants + place.job, &constants);
  copy_together(arguments.layouts + place.job, &layout);
  __syncthreads();

  if constexpr (V.rule == core::Job::no_rule) {
    bool any = false;
    core::for_each_sample(job, tables, [&](const Operand& /*accumulator*/, double /*share*/) { any = true; });
    if (!any) {
      return;
    }
  }
  for_each_position<V>(layout, tables.geometry, place.chunk,
                       [&](const Position<V>& at) { work(at, job, constants, tables, record); });
  THALWEG_UNROLL
  for (int k = 0; k < (V.records ? 3 : 0); ++k) {
    if (const double sum = block_sum(record.sums[k]); threadIdx.x == 0) {
      arguments.partials[3 * std::int64_t{blockIdx.x} + k] = sum;
    }
  }
}

/// Thread block b adds up what the pass has recorded of the list's b-th job.
THALWEG_INLINE void add_up_records(const PassArguments& arguments) {
  const JobList& list = arguments.list;
  const std::int64_t end = list.starts[blockIdx.x + 1] - list.starts[0];
  for (int k = 0; k < 3; ++k) {
    double sum = 0;
    for (std::int64_t i = list.starts[blockIdx.x] - list.starts[0] + threadIdx.x; i < end;
         i += threads_per_block) {
      sum += arguments.partials[3 * i + k];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) {
      list.jobs[list.members[blockIdx.x]].squares[k] = sum;
    }
  }
}

}  // namespace thalweg::cuda
