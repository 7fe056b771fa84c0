#pragma once

// Reads a gradient, which may be 8-bit blocks, into the first-level cache.

#include "cpu/codec.hpp"
#include "cpu/tile.hpp"

namespace thalweg::cpu::THALWEG_ISA {

/// Decodes a stretch that may start and end anywhere. std::uint16_t stands for bfloat16, which is exact too.
template <class T>
void read_blocks(const core::Job& job, std::int64_t first, int count, T* out) {
  const std::int8_t* codes = static_cast<const std::int8_t*>(job.grad.data) + first;
  const std::int64_t length = job.blocks.row_length;
  std::int64_t column = first % length;
  const float* scale = job.grad_scales + first / length * job.blocks.per_row + column / block_size;
  const auto decode = [](const std::int8_t* from, formats::Grid grid, T* to) THALWEG_INLINE_LAMBDA {
    if constexpr (std::is_same_v<T, std::uint16_t>) {
      store(to, formats::SignedBlocks::as_bf16<Lanes>(Lanes::load_bytes(from), grid));
    } else {
      Plain<T, true>::store(
          to, from_floats<T>(formats::SignedBlocks::decode<Lanes>(Lanes::load_bytes(from), grid)));
    }
  };
  for (int at = 0; at < count; ++scale) {
    const formats::Grid grid = formats::Grid::of(*scale);
    const auto own = static_cast<int>(formats::smaller(block_size - column % block_size, length - column));
    const int end = formats::smaller(at + own, count);
    prefetch(codes, at + 2048);
    prefetch(codes, at + 2048 + 64);
    // A vector may run on into the next block, which then writes over that.
    for (; at < end && at + width <= count; at += width) {
      decode(codes + at, grid, out + at);
    }
    if (at < end) {
      std::array<std::int8_t, width> last{};
      std::array<T, width> values;
      ::memcpy(last.data(), codes + at, end - at);
      decode(last.data(), grid, values.data());
      ::memcpy(out + at, values.data(), (end - at) * sizeof(T));
    }
    at = end;
    column = column + own < length ? column + own : 0;
  }
}

template <class T>
THALWEG_INLINE const T* read_gradient(const core::Job& job, const Tile& tile, T* buffer) {
  if (job.grad_scales != nullptr) {
    read_blocks(job, tile.first, tile.count, buffer);
    return buffer;
  }
  prefetch_after(job.grad, tile);
  return read(job.grad, tile, buffer);
}

}  // namespace thalweg::cpu::THALWEG_ISA
