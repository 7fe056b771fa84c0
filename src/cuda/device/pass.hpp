#pragma once

// The step as a kernel, for one variant. A thread block takes one chunk of one job, and a thread takes a run
// of each of its storage blocks: read everything → decode → rule → average → encode.

#include "cuda/device/share.hpp"
#include "kernels/stage.hpp"

namespace thalweg::cuda {

template <Variant V>
using Values = std::array<Two<V>, V.width / 2>;

/// Returns the new weights.
template <Variant V>
THALWEG_INLINE Values<V> step(const Position<V>& at, const core::Job& job, const core::Constants& constants) {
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
                         const core::Tables& tables) {
  Values<V> values;
  if constexpr (V.rule != core::Job::no_rule) {
    values = step(at, job, constants);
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
  if (tables.decision != nullptr && in_global_memory(tables.decision)->skip) {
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
                       [&](const Position<V>& at) { work(at, job, constants, tables); });
}

}  // namespace thalweg::cuda
