#pragma once

// Steps a chunk of a job. A transposed matrix goes a patch at a time: some columns of a band of rows are
// copied into the order of the blocks, so that each line of the cache is fetched once.

#include <memory>
#include <new>

#include "cpu/runner.hpp"

namespace thalweg::cpu::THALWEG_ISA {

THALWEG_INLINE Pass pass_of(const core::Job& job) {
  const DType weight = job.weight.dtype;
  return weight == DType::float32    ? pass_for<DType::float32>(job)
         : weight == DType::float64  ? pass_for<DType::float64>(job)
         : weight == DType::bfloat16 ? pass_for<DType::bfloat16>(job)
                                     : pass_for<DType::float16>(job);
}

/// Shows a runner the job's transposed operands as flat ones, whose present patch lies in a buffer.
class Patches {
 public:
  /// This thread's buffer, which is too large for a small stack. It is null if memory has run out.
  static char* own_buffer() {
    struct alignas(64) Memory {
      std::array<char, buffer_bytes> bytes;
    };
    thread_local const std::unique_ptr<Memory> memory(new (std::nothrow) Memory);
    return reinterpret_cast<char*>(memory.get());
  }

  THALWEG_INLINE Patches(const core::Job& job, const core::Tables& tables)
      : job_(job), geometry_(tables.geometry) {
    add(job_.weight, job.rule != core::Job::no_rule);
    add(job_.grad, false);
    add(job_.remainder, true);
    for (Operand& state : job_.state) {
      add(state, true);
    }
    core::for_each_sample(job, tables, [&](const Operand& accumulator, double share) THALWEG_INLINE_LAMBDA {
      samples_[sample_count_] = {accumulator, share};
      add(samples_[sample_count_++].accumulator, true);
    });
  }

  /// Takes whole rows.
  void run(const core::Constants& constants, Range rows) {
    Runner runner(job_, geometry_);
    for (int s = 0; s < sample_count_; ++s) {
      runner.add_sample(samples_[s].accumulator, samples_[s].share);
    }
    const Pass pass = pass_of(job_);
    const std::int64_t length = job_.blocks.row_length;
    const std::int64_t band = formats::smaller(tallest, buffer_bytes / (bytes_ * (block_size + gap)));
    const std::int64_t widest = (buffer_bytes / (bytes_ * band) - gap) / block_size * block_size;
    for (std::int64_t row = rows.begin; row < rows.end; row += band) {
      for (std::int64_t column = 0; column < length; column += widest) {
        const Patch patch{row, formats::smaller(band, rows.end - row), column,
                          formats::smaller(widest, length - column), widest + gap};
        move<Direction::in>(patch);
        for (std::int64_t r = 0; r < patch.rows; ++r) {
          show(patch, r);
          const std::int64_t block = (row + r) * job_.blocks.per_row + column / block_size;
          runner.run(pass, constants, {block, block + core::divide_up(patch.columns, block_size)});
        }
        move<Direction::out>(patch);
      }
    }
  }

 private:
  struct Stream {
    Operand* shown;
    char* data;
    std::int64_t stride;  ///< From one column to the next.
    bool written;
  };
  struct Sample {
    Operand accumulator;
    double share;
  };
  struct Patch {
    std::int64_t row, rows, column, columns;
    std::int64_t pitch;  ///< From one row to the next, in the buffer.
  };

  static constexpr std::int64_t gap = 16;  ///< Rows a power of two apart would share a few sets of the cache.
  /// Each column may lie in a page of its own, so a patch is as tall as the second-level cache allows.
  /// Processors with AVX-512 have larger ones.
  static constexpr std::int64_t tallest = vector_bytes == 64 ? transposed_band : transposed_band / 2;
  static constexpr std::int64_t buffer_bytes = tallest * (512 + gap) * 4;

  THALWEG_INLINE void add(Operand& operand, bool written) {
    if (operand.data != nullptr && core::transposed_row(operand, geometry_) == job_.blocks.row_length) {
      streams_[stream_count_++] = {&operand, static_cast<char*>(operand.data),
                                   geometry_[operand.geometry + 2], written};
      bytes_ += size_of(operand.dtype);
      operand.geometry = Operand::flat;
    }
  }

  template <Direction Way>
  THALWEG_INLINE void move(const Patch& patch) {
    char* own = buffer_;
    for (int s = 0; s < stream_count_; ++s) {
      const Stream& stream = streams_[s];
      const std::int64_t bytes = size_of(stream.shown->dtype);
      if (Way == Direction::in || stream.written) {
        with_bits(stream.shown->dtype, [&]<class Bits>() THALWEG_INLINE_LAMBDA {
          transpose_patch<Way, Bits>(stream.data + (patch.column * stream.stride + patch.row) * bytes,
                                     stream.stride, own, patch.pitch, patch.rows, patch.columns);
        });
      }
      own += patch.rows * patch.pitch * bytes;
    }
  }

  THALWEG_INLINE void show(const Patch& patch, std::int64_t row) {
    const std::int64_t first = (patch.row + row) * job_.blocks.row_length + patch.column;
    auto own = reinterpret_cast<std::uintptr_t>(buffer_);
    for (int s = 0; s < stream_count_; ++s) {
      const std::int64_t bytes = size_of(streams_[s].shown->dtype);
      // NOLINTNEXTLINE(performance-no-int-to-ptr): element 0 lies outside the buffer
      streams_[s].shown->data = reinterpret_cast<void*>(own + (row * patch.pitch - first) * bytes);
      own += patch.rows * patch.pitch * bytes;
    }
  }

  core::Job job_;
  const std::int64_t* geometry_;
  int sample_count_ = 0;
  int stream_count_ = 0;
  std::int64_t bytes_ = 0;  ///< For each element.
  std::array<Sample, max_averages> samples_;
  std::array<Stream, max_streams> streams_;
  char* buffer_ = own_buffer();
};

[[gnu::noinline]] inline void step_in_place(const core::Job& job, const core::Constants& constants,
                                            const core::Tables& tables, Range blocks) {
  Runner runner(job, tables.geometry);
  core::for_each_sample(job, tables, [&](const Operand& accumulator, double share) THALWEG_INLINE_LAMBDA {
    runner.add_sample(accumulator, share);
  });
  if (job.rule != core::Job::no_rule || runner.has_samples()) {
    runner.run(pass_of(job), constants, blocks);
  }
}

[[gnu::noinline]] inline void step_in_patches(const core::Job& job, const core::Constants& constants,
                                              const core::Tables& tables, Range rows) {
  Patches(job, tables).run(constants, rows);
}

inline void step(const core::Job& job, const core::Constants& constants, const core::Tables& tables,
                 Range blocks) {
  const std::int64_t per_row = job.blocks.per_row;
  if (job.rule != core::Job::no_rule && core::has_transposed_rows(job, tables.geometry) &&
      blocks.begin % per_row == 0 && blocks.end % per_row == 0 && Patches::own_buffer() != nullptr) {
    step_in_patches(job, constants, tables, {blocks.begin / per_row, blocks.end / per_row});
  } else {
    step_in_place(job, constants, tables, blocks);
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
