#pragma once

// The step as a kernel. A thread block takes one chunk of one job, and a thread takes a run of each of its
// storage blocks: read everything → decode → rule → average → encode.

#include "cuda/run.hpp"
#include "formats/blocks.hpp"
#include "kernels/stage.hpp"

namespace thalweg::cuda {

inline constexpr int chunk_blocks = 64;
inline constexpr std::int64_t chunk_elements = std::int64_t{chunk_blocks} * block_size;

/// Some consecutive jobs, and which of them each thread block works on.
struct JobList {
  const core::Job* jobs;
  const std::int64_t* starts;  ///< Each job's first chunk. A job that another kernel takes has no chunks.
  std::int64_t count;

  struct Place {
    std::int64_t job;
    std::int64_t chunk;
  };
  [[nodiscard]] THALWEG_INLINE Place locate(std::int64_t block) const {
    const std::int64_t chunk = starts[0] + block;
    const std::int64_t job = core::owner_of(starts, count, chunk);
    return {job, chunk - starts[job]};
  }
};

/// Copies an object with the block's threads, a word each.
template <class T>
THALWEG_INLINE void copy_together(int index, const T& from, T& to) {
  static_assert(sizeof(T) % 4 == 0 && sizeof(T) / 4 <= threads_per_block);
  if (index < static_cast<int>(sizeof(T) / 4)) {
    reinterpret_cast<std::uint32_t*>(&to)[index] = reinterpret_cast<const std::uint32_t*>(&from)[index];
  }
}

template <class T, int Width, bool Plain>
struct Pass {
  JobList list;
  const core::Constants* constants;
  core::Tables tables;  ///< The verdict may be null.

  /// Keeps the job out of the streamed caches and out of the registers.
  struct Shared {
    core::Job job;
    core::Constants constants;
  };

  template <class Thread>
  THALWEG_INLINE void operator()(Thread& thread, Shared& shared) const {
    if (tables.verdict != nullptr && tables.verdict->skip) {
      return;
    }
    const JobList::Place place = list.locate(thread.block);
    copy_together(thread.index, list.jobs[place.job], shared.job);
    copy_together(thread.index, constants[place.job], shared.constants);
    thread.sync();

    const core::Job& job = shared.job;
    const std::int64_t end = formats::smaller((place.chunk + 1) * chunk_blocks, block_count(job));
    const int offset = thread.index % lanes * Width;
    // Threads past the end go round too, with empty runs: a warp's exchanges need all of it.
    THALWEG_DO_NOT_UNROLL
    for (std::int64_t base = place.chunk * chunk_blocks; base < end; base += threads_per_block / lanes) {
      const std::int64_t block = base + thread.index / lanes;
      const core::BlockPlace where = core::place_of(job.blocks, block);
      const R run = R::at(tables.geometry, where.first + offset,
                          block < end ? job.blocks.row_length - where.column - offset : 0);
      if (job.rule != core::Job::no_rule) {
        step(thread, shared, run, block);
      } else if (takes_a_sample(job)) {
        add_samples(job, run, decode_weights(job, run.read(job.weight), read_remainder(job, run)));
      }
    }
  }

 private:
  using R = Run<T, Width, Plain>;
  using Raw = typename R::Raw;
  using Values = typename R::Values;
  using Noise = formats::Noise;
  using Lane = formats::OneLane;
  static constexpr int lanes = block_size / Width;  ///< The threads that share a storage block.
  static constexpr bool splits = !Plain && std::is_same_v<T, float>;
  template <class Remainder>
  static constexpr int unused_bits = 16 - 8 * sizeof(Remainder);
  static_assert(lanes <= warp_size);

  template <class Thread>
  THALWEG_INLINE void step(Thread& thread, const Shared& shared, const R& run, std::int64_t block) const {
    const core::Job& job = shared.job;
    const Raw raw_weights = run.read(job.weight);
    const Raw raw_grads = run.read(job.grad);
    const Raw raw_remainders = read_remainder(job, run);
    std::array<Raw, max_states> raw_states{};
    std::array<float, max_states> scales{};
    THALWEG_UNROLL
    for (int s = 0; s < static_cast<int>(max_states); ++s) {
      if (job.state[s].data != nullptr) {
        raw_states[s] = run.read(job.state[s]);
      }
      if (!Plain && job.scales[s] != nullptr && run.count > 0) {
        scales[s] = job.scales[s][block];
      }
    }

    Values weights = decode_weights(job, raw_weights, raw_remainders);
    const Values grads = R::widen(job.grad.dtype, raw_grads);
    std::array<Values, max_states> states;
    THALWEG_UNROLL
    for (int s = 0; s < static_cast<int>(max_states); ++s) {
      states[s] = decode_state(job.formats[s], job.state[s].dtype, raw_states[s], scales[s]);
    }
    core::with_rule(job.rule, [&]<class Rule>() {
      const auto stage = core::stage_of<Rule, T>(shared.constants);
      THALWEG_UNROLL
      for (int i = 0; i < Width; ++i) {
        stage(weights[i], grads[i], states[0][i], states[1][i], states[2][i]);
      }
    });

    const Noise fine = shared.constants.fine_noise.from(run.first);
    store_weights(job, run, weights, fine);
    THALWEG_UNROLL
    for (int s = 0; s < static_cast<int>(max_states); ++s) {
      if (job.state[s].data != nullptr) {
        store_state(thread, job, s, run, block, states[s], fine,
                    shared.constants.code_noise[s].from(run.first));
      }
    }
    add_samples(job, run, weights);
  }

  THALWEG_INLINE static Raw read_remainder(const core::Job& job, const R& run) {
    return splits && job.remainder.data != nullptr ? run.read(job.remainder) : Raw{};
  }

  THALWEG_INLINE static Values decode_weights(const core::Job& job, const Raw& weights,
                                              const Raw& remainders) {
    if constexpr (splits) {
      if (job.remainder.data != nullptr) {
        Values values;
        core::with_split(job, [&]<class Half, class Remainder>() {
          values = R::each([&](int i) {
            const auto remainder = static_cast<std::uint16_t>(R::template get<Remainder>(remainders, i));
            return formats::join<Half, Lane>(
                {R::template get<std::uint16_t>(weights, i),
                 static_cast<std::uint16_t>(remainder << unused_bits<Remainder>)})[0];
          });
        });
        return values;
      }
    }
    return R::widen(job.weight.dtype, weights);
  }

  THALWEG_INLINE static void store_weights(const core::Job& job, const R& run, const Values& values,
                                           Noise noise) {
    if constexpr (splits) {
      if (job.remainder.data != nullptr) {
        return core::with_split(job, [&]<class Half, class Remainder>() {
          std::array<std::uint16_t, Width> weights;
          std::array<Remainder, Width> remainders;
          THALWEG_UNROLL
          for (int i = 0; i < Width; ++i) {
            const auto halves = formats::split<Half, Remainder, Lane>({values[i]}, noise.at(i));
            weights[i] = halves.weight;
            remainders[i] = static_cast<Remainder>(halves.remainder >> unused_bits<Remainder>);
          }
          run.template write<std::uint16_t>(job.weight, [&](int i) { return weights[i]; });
          run.template write<Remainder>(job.remainder, [&](int i) { return remainders[i]; });
        });
      }
    }
    run.store(job.weight, values);
  }

  template <class Codec>
  THALWEG_INLINE static Values decode_block(const Raw& raw, float scale) {
    const formats::Grid grid = formats::Grid::of(scale);
    return R::each([&](int i) {
      return Codec::template decode<Lane>(R::template get<typename Codec::Code>(raw, i), grid)[0];
    });
  }

  THALWEG_INLINE static Values decode_state(Format format, DType dtype, const Raw& raw, float scale) {
    if (!Plain && format == Format::signed8) {
      return decode_block<formats::SignedBlocks>(raw, scale);
    }
    if (!Plain && format == Format::positive8) {
      return decode_block<formats::PositiveBlocks>(raw, scale);
    }
    return R::widen(dtype, raw);
  }

  template <class Thread>
  THALWEG_INLINE static void store_state(Thread& thread, const core::Job& job, int slot, const R& run,
                                         std::int64_t block, const Values& values, Noise fine, Noise coarse) {
    const Operand& operand = job.state[slot];
    if (Plain || operand.dtype == dtype_of<T>()) {
      return run.store(operand, values);
    }
    if (job.formats[slot] == Format::bfloat16) {
      return run.template write<std::uint16_t>(operand, [&](int i) {
        return formats::round_stochastically<Lane>({static_cast<float>(values[i])}, fine.at(i));
      });
    }

    const bool is_signed = job.formats[slot] == Format::signed8;
    std::array<std::uint16_t, Width> rounded;
    formats::Extremes<Lane> extremes;
    THALWEG_UNROLL
    for (int i = 0; i < Width; ++i) {
      rounded[i] = formats::round_for_block<Lane>({static_cast<float>(values[i])}, fine.at(i));
      if (i < run.count) {
        extremes.add(is_signed ? formats::SignedBlocks::magnitude(rounded[i])
                               : formats::PositiveBlocks::magnitude(rounded[i]));
      }
    }
    // Every thread has read the old scale by the time that these exchanges end.
    THALWEG_UNROLL
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      auto& [largest, smallest] = extremes;
      const std::int32_t other = thread.exchange(largest << 16 | smallest, distance);
      largest = formats::smaller(largest, static_cast<std::uint16_t>(other >> 16));
      smallest = formats::smaller(smallest, static_cast<std::uint16_t>(other));
    }
    const auto encode = [&]<class Codec>(Codec) {
      const formats::Grid grid = formats::fit<Codec::top>(extremes);
      if (thread.index % lanes == 0 && run.count > 0) {
        job.scales[slot][block] = grid.scale();
      }
      run.template write<std::uint8_t>(operand, [&](int i) {
        return static_cast<std::uint8_t>(Codec::template encode<Lane>(rounded[i], grid, coarse.at(i)));
      });
    };
    is_signed ? encode(formats::SignedBlocks{}) : encode(formats::PositiveBlocks{});
  }

  [[nodiscard]] THALWEG_INLINE bool takes_a_sample(const core::Job& job) const {
    bool any = false;
    core::for_each_sample(job, tables, [&](const Operand&, double) { any = true; });
    return any;
  }

  THALWEG_INLINE void add_samples(const core::Job& job, const R& run, const Values& weights) const {
    core::for_each_sample(job, tables, [&](const Operand& accumulator, double share) {
      const Values old = R::widen(dtype_of<T>(), run.template read_as<T>(accumulator));
      run.store(accumulator,
                R::each([&](int i) { return core::averaged(old[i], weights[i], static_cast<T>(share)); }));
    });
  }
};

/// Flat float32 throughout: one 16-byte access for each tensor.
using PlainPass = Pass<float, 4, true>;
/// Any other float32 work. Eight elements make a 16-byte access of 16-bit weights.
using MixedPass = Pass<float, 8, false>;
using DoublePass = Pass<double, 4, false>;

}  // namespace thalweg::cuda
