#pragma once

// Tiles: short runs of elements that are decoded, worked on and encoded while they stay in the first-level
// cache. This header is part of kernels.cpp, and so is compiled once for each instruction set.

#include "cpu/kernels.hpp"
#include "formats/bits.hpp"

// Promises that a loop's arrays do not overlap. Unlike `omp simd`, it lets GCC keep locals that are passed
// by reference in registers, and move branches on options out of the loop.
#if defined(__clang__)
#define THALWEG_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define THALWEG_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

#define THALWEG_INLINE_LAMBDA __attribute__((always_inline))

namespace thalweg::cpu::THALWEG_ISA {

inline constexpr int tile_blocks = 4;
inline constexpr int tile_size = tile_blocks * block_size;

template <class T>
struct alignas(64) Buffer {
  std::array<T, tile_size> elements;

  THALWEG_INLINE T* data() { return elements.data(); }
};

struct Tile {
  const std::int64_t* geometry;
  std::int64_t first;
  int count;
};

/// Calls visit(i, offset) for each element of a strided operand's tile.
template <class Visit>
THALWEG_INLINE void for_each_offset(const core::Operand& operand, const Tile& tile, const Visit& visit) {
  const std::int64_t rank = tile.geometry[operand.geometry];
  const std::int64_t* pairs = tile.geometry + operand.geometry + 1;
  std::array<std::int64_t, TensorView::max_rank> index;
  std::int64_t offset = 0;
  std::int64_t rest = tile.first;
  index[0] = 0;
  for (std::int64_t d = 0; d < rank; ++d) {
    index[d] = rest % pairs[2 * d];
    rest /= pairs[2 * d];
    offset += index[d] * pairs[2 * d + 1];
  }
  const std::int64_t stride = pairs[1];
  for (std::int64_t i = 0; i < tile.count;) {
    const std::int64_t run = formats::smaller(tile.count - i, pairs[0] - index[0]);
    for (std::int64_t k = 0; k < run; ++k) {
      visit(i + k, offset + k * stride);
    }
    i += run;
    offset -= index[0] * stride;
    index[0] = 0;
    for (std::int64_t d = 1; d < rank; ++d) {
      offset += pairs[2 * d + 1];
      if (++index[d] < pairs[2 * d]) {
        break;
      }
      offset -= pairs[2 * d] * pairs[2 * d + 1];
      index[d] = 0;
    }
  }
}

/// Where to write a tile's stored elements: in place, or in `buffer` until `scatter`.
template <class Stored>
THALWEG_INLINE Stored* place(const core::Operand& operand, const Tile& tile, Stored* buffer) {
  return operand.geometry == core::Operand::flat ? static_cast<Stored*>(operand.data) + tile.first : buffer;
}

template <class Stored>
void copy_in(const core::Operand& operand, const Tile& tile, Stored* buffer) {
  const auto* data = static_cast<const Stored*>(operand.data);
  for_each_offset(operand, tile, [&](std::int64_t i, std::int64_t offset) { buffer[i] = data[offset]; });
}

template <class Stored>
void copy_out(const core::Operand& operand, const Tile& tile, Stored* buffer) {
  auto* data = static_cast<Stored*>(operand.data);
  for_each_offset(operand, tile, [&](std::int64_t i, std::int64_t offset) { data[offset] = buffer[i]; });
}

/// A tile's stored elements: in place, or copied to `buffer` if they are strided.
template <class Stored>
THALWEG_INLINE Stored* gather(const core::Operand& operand, const Tile& tile, Stored* buffer) {
  if (operand.geometry != core::Operand::flat) {
    copy_in(operand, tile, buffer);
  }
  return place(operand, tile, buffer);
}

template <class Stored>
THALWEG_INLINE void scatter(const core::Operand& operand, const Tile& tile, Stored* elements) {
  if (operand.geometry != core::Operand::flat) {
    copy_out(operand, tile, elements);
  }
}

/// A tile made of whole blocks, some of which may be cut short by the end of a row.
struct BlockTile : Tile {
  std::int64_t first_block;
  int blocks;
  std::array<int, tile_blocks> lengths;
};

/// Calls visit(block, where it starts in the tile, its length).
template <class Visit>
THALWEG_INLINE void for_each_block(const BlockTile& tile, const Visit& visit) {
  for (int b = 0, at = 0; b < tile.blocks; at += tile.lengths[b], ++b) {
    // With a constant length, a whole block's loops unroll and have no tails.
    tile.lengths[b] == block_size ? visit(tile.first_block + b, at, block_size)
                                  : visit(tile.first_block + b, at, tile.lengths[b]);
  }
}

/// Calls visit(tile) over a range of a job's blocks.
template <class Visit>
THALWEG_INLINE void for_each_tile(const core::Job& job, const std::int64_t* geometry, Range range,
                                  const Visit& visit) {
  const Blocks& blocks = job.blocks;
  auto [first, column] = core::place_of(blocks, range.begin);
  BlockTile tile{{geometry, first, 0}, range.begin, 0, {}};
  for (; tile.first_block < range.end; tile.first_block += tile.blocks, tile.first += tile.count) {
    tile.blocks = static_cast<int>(formats::smaller<std::int64_t>(tile_blocks, range.end - tile.first_block));
    tile.count = 0;
    for (int b = 0; b < tile.blocks; ++b) {
      tile.lengths[b] =
          static_cast<int>(formats::smaller<std::int64_t>(block_size, blocks.row_length - column));
      tile.count += tile.lengths[b];
      column = column + block_size < blocks.row_length ? column + block_size : 0;
    }
    visit(tile);
  }
}

/// Calls visit(tile) over a range of elements.
template <class Visit>
THALWEG_INLINE void for_each_tile(const std::int64_t* geometry, Range range, const Visit& visit) {
  for (std::int64_t first = range.begin; first < range.end; first += tile_size) {
    visit(Tile{geometry, first,
               static_cast<int>(formats::smaller<std::int64_t>(tile_size, range.end - first))});
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
