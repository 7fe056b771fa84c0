#pragma once

// The step over one chunk: decode → rule → average → encode, a tile at a time. Part of kernels.cpp.

#include "core/stage.hpp"
#include "cpu/codec.hpp"
#include "cpu/prefetch.hpp"

namespace thalweg::cpu::THALWEG_ISA {

template <class T>
using States = std::array<T*, max_states>;

template <class R, class T>
void update(const core::Constants& constants, const Tile& tile, const Prefetcher<T>& prefetch, T* weights,
            const T* grads, const States<T>& states) {
  constexpr std::size_t used = core::state_count<R>;
  const core::Stage<R, T> stage = core::stage_of<R, T>(constants);
  const auto run = [=, firsts = states[0], seconds = states[1], thirds = states[2]](int at, int length)
                       THALWEG_INLINE_LAMBDA {
                         THALWEG_INDEPENDENT_ITERATIONS
                         for (std::int64_t i = at; i < at + std::int64_t{length}; ++i) {
                           T weight = weights[i];
                           T first = firsts[i];
                           T second = used > 1 ? seconds[i] : 0;
                           T third = used > 2 ? thirds[i] : 0;
                           stage(weight, grads[i], first, second, third);
                           weights[i] = weight;
                           firsts[i] = first;
                           if constexpr (used > 1) {
                             seconds[i] = second;
                           }
                           if constexpr (used > 2) {
                             thirds[i] = third;
                           }
                         }
                       };
  const std::int64_t first = tile.first;
  const int count = tile.count;
  int at = 0;
  for (; at + Prefetcher<T>::stride <= count; at += Prefetcher<T>::stride) {
    prefetch(first + at);
    run(at, Prefetcher<T>::stride);
  }
  run(at, count - at);
}

template <class T>
void add_sample(const Operand& accumulator, const Tile& tile, const T* weights, T share) {
  Buffer<T> buffer;
  T* averages = gather(accumulator, tile, buffer.data());
  const int count = tile.count;
  THALWEG_INDEPENDENT_ITERATIONS
  for (int i = 0; i < count; ++i) {
    averages[i] = core::averaged(averages[i], weights[i], share);
  }
  scatter(accumulator, tile, averages);
}

template <class T>
void only_average(const core::Job& job, const core::Tables& tables, Range blocks) {
  Buffer<T> buffer;
  for_each_tile(job, tables.geometry, blocks, [&](const BlockTile& tile) {
    const T* weights = nullptr;
    core::for_each_sample(job, tables, [&](const Operand& accumulator, double share) {
      weights = weights != nullptr ? weights : load_weights(job, tile, buffer.data());
      add_sample(accumulator, tile, weights, static_cast<T>(share));
    });
  });
}

template <class T>
void step_as(const core::Job& job, const core::Constants& constants, const core::Tables& tables,
             Range blocks) {
  if (job.rule == core::Job::no_rule) {
    return only_average<T>(job, tables, blocks);
  }
  void (*rule)(const core::Constants&, const Tile&, const Prefetcher<T>&, T*, const T*, const States<T>&) =
      nullptr;
  core::with_rule(job.rule, [&]<class R>() { rule = &update<R, T>; });

  Prefetcher<T> prefetch;
  if (size_of(job) > tile_size) {
    for (const Operand* operand :
         {&job.weight, &job.grad, &job.remainder, &job.state[0], &job.state[1], &job.state[2]}) {
      prefetch.add(*operand);
    }
    core::for_each_sample(job, tables,
                          [&](const Operand& accumulator, double) { prefetch.add(accumulator); });
  }

  Buffer<T> weight_buffer;
  Buffer<T> grad_buffer;
  std::array<Buffer<T>, max_states> state_buffers;
  States<T> states;
  const auto longest = static_cast<std::size_t>(formats::smaller<std::int64_t>(tile_size, size_of(job)));
  for (std::size_t s = 0; s < max_states; ++s) {
    // A state that the options do not use stays in its buffer, so one loop serves all of a rule's forms.
    states[s] = state_buffers[s].data();
    if (job.state[s].data == nullptr) {
      ::memset(states[s], 0, longest * sizeof(T));
    }
  }

  for_each_tile(job, tables.geometry, blocks, [&](const BlockTile& tile) {
    T* weights = load_weights(job, tile, weight_buffer.data());
    const T* grads = load(job.grad, tile, grad_buffer.data());
    for (int s = 0; s < static_cast<int>(max_states); ++s) {
      if (job.state[s].data != nullptr) {
        states[s] = load_state(job, s, tile, state_buffers[s].data());
      }
    }
    rule(constants, tile, prefetch, weights, grads, states);
    core::for_each_sample(job, tables, [&](const Operand& accumulator, double share) {
      add_sample(accumulator, tile, weights, static_cast<T>(share));
    });
    store_weights(job, tile, weights, constants.remainder_noise);
    for (int s = 0; s < static_cast<int>(max_states); ++s) {
      if (job.state[s].data == nullptr) {
        continue;
      }
      if (job.state[s].dtype == dtype_of<T>()) {
        scatter(job.state[s], tile, states[s]);
      } else {
        store_narrow_state(job, s, tile, states[s], constants.state_noise[s]);
      }
    }
  });
}

inline void step(const core::Job& job, const core::Constants& constants, const core::Tables& tables,
                 Range blocks) {
  job.weight.dtype == DType::float64 ? step_as<double>(job, constants, tables, blocks)
                                     : step_as<float>(job, constants, tables, blocks);
}

inline void recode(const core::Job& job, const std::int64_t* geometry, Range blocks) {
  Buffer<double> buffer;
  for_each_tile(job, geometry, blocks, [&](const BlockTile& tile) {
    const double* values = load_state(job, 0, tile, buffer.data());
    if (size_of(job.state[1].dtype) >= size_of(DType::float32)) {
      return store(job.state[1], tile, values);
    }
    store_narrow_state(job, 1, tile, values, Noise::draw(0, job.id, 0));
  });
}

}  // namespace thalweg::cpu::THALWEG_ISA
