#pragma once

// Cuts a chunk of a job into runs for its pass. Flat tensors are worked on where they lie. The pass sees a
// copy of anything else: a strided tensor, a gradient of another dtype or in blocks, or short rows and the
// last elements of long ones, which are padded with zeros to a whole vector.

#include "cpu/gradient.hpp"
#include "kernels/stage.hpp"

namespace thalweg::cpu::THALWEG_ISA {

class Runner {
 public:
  /// If it `decodes`, the weight is written and the state is not.
  THALWEG_INLINE Runner(const core::Job& job, const std::int64_t* geometry, bool decodes = false)
      : job_(job), geometry_(geometry), blocked_(job.grad_scales != nullptr) {
    run_.weight = run_.grad = run_.remainder = nullptr;
    run_.state = {};
    run_.sample_count = 0;
    run_.wide_grad = job.weight.dtype != (blocked_ ? DType::bfloat16 : job.grad.dtype);
    const bool stepped = job.rule != core::Job::no_rule;
    add(job.weight, run_.weight, stepped || decodes);
    add(job.grad, run_.grad, false, run_.wide_grad ? working_dtype(job.weight.dtype) : job.weight.dtype);
    add(job.remainder, run_.remainder, stepped);
    for (std::size_t s = 0; s < max_states; ++s) {
      add(job.state[s], run_.state[s], !decodes && (!job.factored || s >= 2));
      has_scales_ = has_scales_ || job.scales[s] != nullptr;
    }
    blocked_ = blocked_ || has_scales_;
  }

  THALWEG_INLINE void add_sample(const Operand& accumulator, double share) {
    Run::Sample& sample = run_.samples[run_.sample_count++];
    sample.share = share;
    add(accumulator, sample.average, true);
  }

  [[nodiscard]] THALWEG_INLINE bool has_samples() const { return run_.sample_count > 0; }

  THALWEG_INLINE void run(Pass pass, const core::Constants& constants, Range range) {
    const Blocks& blocks = job_.blocks;
    const std::int64_t longest = copied_bytes_ == 0 ? size_of(job_) : longest_copy();
    for (std::int64_t block = range.begin; block < range.end;) {
      const auto [first, column] = core::place_of(blocks, block);
      if (const std::int64_t rows = column == 0 ? rows_to_pad(range.end - block) : 0; rows > 1) {
        take(pass, constants, {first, 0, block}, blocks.row_length, rows);
        block += rows * blocks.per_row;
        continue;
      }
      // Otherwise whole rows go together only if each ends with a vector.
      const bool many_rows = blocks.rows > 1 && blocks.row_length % width == 0 && column == 0;
      const std::int64_t rows =
          many_rows ? formats::smaller((range.end - block) / blocks.per_row, longest / blocks.row_length) : 0;
      std::int64_t count = rows * blocks.row_length;
      if (rows == 0) {
        count = formats::smaller(formats::smaller(blocks.row_length - column, longest),
                                 (range.end - block) * block_size);
      }
      const std::int64_t whole = count % width == 0 ? count
                                 : blocked_         ? count / block_size * block_size
                                                    : count / width * width;
      if (whole > 0) {
        take(pass, constants, {first, column, block}, whole);
      }
      if (whole < count) {
        take(pass, constants, {first + whole, column + whole, block + whole / block_size}, count - whole);
      }
      block += rows > 0 ? rows * blocks.per_row : core::divide_up(count, block_size);
    }
  }

 private:
  struct Stream {
    const Operand* operand;
    void** in_run;
    DType dtype;  ///< As the pass reads it.
    bool written;
    bool copied;
  };
  struct Start {
    std::int64_t element, column, block;
  };

  static constexpr std::int64_t longest_padded_row = 3 * std::int64_t{block_size};
  static constexpr std::int64_t scratch_bytes = 48 << 10;
  static_assert(scratch_bytes >= max_streams * block_size * sizeof(double));

  THALWEG_INLINE void add(const Operand& operand, void*& in_run, bool written) {
    add(operand, in_run, written, operand.dtype);
  }
  THALWEG_INLINE void add(const Operand& operand, void*& in_run, bool written, DType dtype) {
    if (operand.data != nullptr) {
      const bool copied = operand.geometry != Operand::flat || dtype != operand.dtype;
      streams_[stream_count_++] = {&operand, &in_run, dtype, written, copied};
      copied_bytes_ += copied ? size_of(dtype) : 0;
      all_bytes_ += size_of(dtype);
    }
  }

  /// Whole blocks, which for channels-last filters are whole channels too.
  [[nodiscard]] THALWEG_INLINE std::int64_t longest_copy() const {
    const std::int64_t fitting = block_size * core::filters_of(job_, geometry_).taps;
    const std::int64_t most = scratch_bytes / copied_bytes_ / block_size * block_size;
    const std::int64_t wanted = fitting == 0 ? 2048 : fitting * core::divide_up(2048, fitting);
    return formats::smaller(wanted, most);
  }

  /// How many short rows of 8-bit state to copy at once. Alone, each would be a run and a group of blocks.
  [[nodiscard]] THALWEG_INLINE std::int64_t rows_to_pad(std::int64_t blocks_left) const {
    const std::int64_t length = job_.blocks.row_length;
    if (!has_scales_ || length % width == 0 || length > longest_padded_row || length < vector_bytes) {
      return 0;
    }
    const std::int64_t fitting = scratch_bytes / (all_bytes_ * (length + width));
    return formats::smaller(
        formats::smaller<std::int64_t>(blocks_left, 2 * BlockGroup::most) / job_.blocks.per_row, fitting);
  }

  /// Copies rows of `length` elements between a tensor and a buffer in which they are `padded` apart.
  template <Direction Way>
  THALWEG_INLINE void copy_rows(const Stream& stream, Tile row, std::int64_t rows, std::int64_t padded,
                                char* buffer) const {
    const Operand& operand = *stream.operand;
    const std::int64_t bytes = size_of(stream.dtype);
    if (!stream.copied && rows > 1) {
      copy_leading_rows<Way>(static_cast<char*>(operand.data) + row.first * bytes, buffer, rows - 1,
                             row.count * bytes, padded * bytes);
      row.first += (rows - 1) * row.count;
      buffer += (rows - 1) * padded * bytes;
      rows = 1;
    }
    for (; rows > 0; --rows, row.first += row.count, buffer += padded * bytes) {
      if (Way == Direction::out || stream.dtype == operand.dtype) {
        copy<Way>(operand, row, buffer);
      } else if (job_.grad_scales != nullptr) {
        decode_gradient(stream.dtype, row, buffer);
      } else {
        stream.dtype == DType::float64 ? convert<double>(operand, row, buffer)
                                       : convert<float>(operand, row, buffer);
      }
      if constexpr (Way == Direction::in) {
        clear_roughly(buffer, row.count * bytes, padded * bytes);
      }
    }
  }

  template <class T>
  THALWEG_INLINE void convert(const Operand& operand, const Tile& tile, void* buffer) const {
    for_each_tile(geometry_, {tile.first, tile.first + tile.count},
                  [&](const Tile& part) THALWEG_INLINE_LAMBDA {
                    read(operand, part, static_cast<T*>(buffer) + (part.first - tile.first));
                  });
  }

  THALWEG_INLINE void decode_gradient(DType dtype, const Tile& tile, void* out) const {
    if (dtype == DType::bfloat16) {
      read_blocks(job_, tile.first, tile.count, static_cast<std::uint16_t*>(out));
    } else if (dtype == DType::float32) {
      read_blocks(job_, tile.first, tile.count, static_cast<float*>(out));
    } else {
      read_blocks(job_, tile.first, tile.count, static_cast<double*>(out));
    }
  }

  /// Takes `count` elements, or several whole rows of that many. If one stretch does not fill whole vectors,
  /// it is at most a block.
  THALWEG_INLINE void take(Pass pass, const core::Constants& constants, Start start, std::int64_t count,
                           std::int64_t rows = 1) {
    const std::int64_t padded = core::divide_up(count, width) * width;
    const Tile tile{geometry_, start.element, static_cast<int>(count)};
    const auto is_copied = [&](const Stream& stream) { return stream.copied || padded != count; };
    char* free = scratch_.data();
    run_.next_rows.clear();
    for (int s = 0; s < stream_count_; ++s) {
      const Stream& stream = streams_[s];
      const std::int64_t bytes = size_of(stream.dtype);
      if (!is_copied(stream)) {
        *stream.in_run = static_cast<char*>(stream.operand->data) + start.element * bytes;
        continue;
      }
      *stream.in_run = free;
      copy_rows<Direction::in>(stream, tile, rows, padded, free);
      free += rows * padded * bytes;
      if (rows > 1 && !stream.copied) {
        run_.next_rows.add(static_cast<char*>(stream.operand->data) + (start.element + rows * count) * bytes,
                           count * bytes);
      }
    }

    run_.first = start.element;
    run_.count = rows * padded;
    run_.padding = static_cast<int>(padded - count);
    run_.column = start.column;
    run_.row_length = job_.blocks.row_length + padded - count;
    if (padded == count && run_.row_length % width != 0) {
      run_.row_length = start.column + count;
    }
    for (std::size_t s = 0; s < max_states; ++s) {
      run_.scales[s] = job_.scales[s] != nullptr ? job_.scales[s] + start.block : nullptr;
    }
    run_.weight_ahead = ahead(job_.weight, run_.weight, start.element);
    run_.grad_ahead = ahead(job_.grad, run_.grad, start.element);
    pass(run_, constants);

    for (int s = 0; s < stream_count_; ++s) {
      if (const Stream& stream = streams_[s]; stream.written && is_copied(stream)) {
        copy_rows<Direction::out>(stream, tile, rows, padded, static_cast<char*>(*stream.in_run));
      }
    }
  }

  /// While a copy of a channels-last filter is stepped, the next is fetched.
  [[nodiscard]] THALWEG_INLINE const void* ahead(const Operand& operand, const void* in_run,
                                                 std::int64_t element) const {
    const core::Filters filters = core::filters_of(operand, geometry_);
    if (filters.taps == 0) {
      return in_run;
    }
    const std::int64_t offset = (element + filters.stride) * size_of(operand.dtype);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the tensor's end
    return reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(operand.data) + offset);
  }

  const core::Job& job_;
  const std::int64_t* geometry_;
  bool blocked_;
  bool has_scales_ = false;
  int stream_count_ = 0;
  std::int64_t copied_bytes_ = 0;  ///< For each element.
  std::int64_t all_bytes_ = 0;
  Run run_;
  std::array<Stream, max_streams> streams_;
  alignas(64) std::array<char, scratch_bytes + vector_bytes> scratch_;
};

}  // namespace thalweg::cpu::THALWEG_ISA
