#pragma once

// Tiles: short stretches of an operand with any strides and dtype, copied to where they lie one after another
// in the first-level cache.

#include "cpu/filters.hpp"
#include "cpu/loops.hpp"
#include "formats/half.hpp"

// Promises that a loop's arrays do not overlap. Unlike `omp simd`, it lets GCC keep locals that are passed
// by reference in registers.
#if defined(__clang__)
#define THALWEG_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define THALWEG_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace thalweg::cpu::THALWEG_ISA {

using core::Operand;

inline constexpr int tile_size = 512;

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

/// Calls visit(tile) over a range of elements.
template <class Visit>
THALWEG_INLINE void for_each_tile(const std::int64_t* geometry, Range range, const Visit& visit) {
  for (std::int64_t first = range.begin; first < range.end; first += tile_size) {
    visit(Tile{geometry, first,
               static_cast<int>(formats::smaller<std::int64_t>(tile_size, range.end - first))});
  }
}

/// Calls visit(i, offset) for each element of a strided operand's tile.
template <class Visit>
THALWEG_INLINE void for_each_offset(const Operand& operand, const Tile& tile, const Visit& visit) {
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
    const auto visit_run = [=](std::int64_t by) THALWEG_INLINE_LAMBDA {
      THALWEG_INDEPENDENT_ITERATIONS
      for (std::int64_t k = 0; k < run; ++k) {
        visit(i + k, offset + k * by);
      }
    };
    stride == 0 ? visit_run(0) : stride == 1 ? visit_run(1) : visit_run(stride);  // Two of them vectorise.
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

/// Copies a tile's elements, which are as wide as `Bits`, to or from a buffer.
template <Direction Way, class Bits>
void copy_as(const Operand& operand, const Tile& whole, char* buffer) {
  auto* const data = static_cast<char*>(operand.data);
  const auto move = [](char* in_buffer, char* in_tensor, std::size_t bytes) THALWEG_INLINE_LAMBDA {
    Way == Direction::in ? ::memcpy(in_buffer, in_tensor, bytes) : ::memcpy(in_tensor, in_buffer, bytes);
  };
  constexpr std::int64_t bytes = sizeof(Bits);
  if (operand.geometry == Operand::flat) {
    return move(buffer, data + whole.first * bytes, whole.count * bytes);
  }
  const core::Filters filters = core::filters_of(operand, whole.geometry);
  for (Tile tile = whole; tile.count > 0;) {
    // What the vector code leaves, up to the end of a filter, goes element by element.
    int done = transpose<Way, Bits>(filters, data, tile.first, tile.count, buffer);
    if (done == 0) {
      const std::int64_t length = filters.taps * filters.channels;
      done = can_transpose<Bits>(filters)
                 ? formats::smaller<std::int64_t>(tile.count, length - tile.first % length)
                 : tile.count;
      for_each_offset(operand, {tile.geometry, tile.first, done}, [=](std::int64_t i, std::int64_t offset) {
        move(buffer + i * bytes, data + offset * bytes, bytes);
      });
    }
    buffer += done * bytes;
    tile = {tile.geometry, tile.first + done, tile.count - done};
  }
}

template <Direction Way>
THALWEG_INLINE void copy(const Operand& operand, const Tile& tile, void* buffer) {
  const int bytes = size_of(operand.dtype);
  (bytes == 1   ? copy_as<Way, std::uint8_t>
   : bytes == 2 ? copy_as<Way, std::uint16_t>
   : bytes == 4 ? copy_as<Way, std::uint32_t>
                : copy_as<Way, std::uint64_t>)(operand, tile, static_cast<char*>(buffer));
}

/// Where a tile's stored elements go: in place, or in `buffer` if they are strided.
template <class Stored>
THALWEG_INLINE Stored* place(const Operand& operand, const Tile& tile, Stored* buffer) {
  return operand.geometry == Operand::flat ? static_cast<Stored*>(operand.data) + tile.first : buffer;
}

template <class Stored>
THALWEG_INLINE Stored* gather(const Operand& operand, const Tile& tile, Stored* buffer) {
  if (operand.geometry != Operand::flat) {
    copy<Direction::in>(operand, tile, buffer);
  }
  return place(operand, tile, buffer);
}

template <class Stored, class T, class Convert>
THALWEG_INLINE T* read_as(const Operand& operand, const Tile& tile, T* __restrict buffer,
                          const Convert& convert) {
  Buffer<Stored> staging;
  const Stored* stored = gather(operand, tile, staging.data());
  const int count = tile.count;
  for (int i = 0; i < count; ++i) {
    buffer[i] = static_cast<T>(convert(stored[i]));
  }
  return buffer;
}

template <class Stored, class Convert>
THALWEG_INLINE void write_as(const Operand& operand, const Tile& tile, const Convert& element) {
  Buffer<Stored> staging;
  Stored* stored = place(operand, tile, staging.data());
  const int count = tile.count;
  THALWEG_INDEPENDENT_ITERATIONS
  for (int i = 0; i < count; ++i) {
    stored[i] = element(i);
  }
  if (operand.geometry != Operand::flat) {
    copy<Direction::out>(operand, tile, stored);
  }
}

/// Reads at most `tile_size` elements of any floating dtype. Returns the tensor's own memory if that already
/// is such a run, and `buffer` otherwise.
template <class T>
T* read(const Operand& operand, const Tile& tile, T* buffer) {
  using Other = std::conditional_t<std::is_same_v<T, float>, double, float>;
  switch (operand.dtype) {
    case dtype_of<T>():
      return gather(operand, tile, buffer);
    case dtype_of<Other>():
      return read_as<Other>(operand, tile, buffer, [](Other x) { return x; });
    case DType::bfloat16:
      return read_as<std::uint16_t>(operand, tile, buffer,
                                    [](std::uint16_t x) { return formats::widen<formats::Bf16>(x); });
    default:
      return read_as<std::uint16_t>(operand, tile, buffer,
                                    [](std::uint16_t x) { return formats::widen<formats::Fp16>(x); });
  }
}

/// Writes at most `tile_size` elements to any floating dtype, rounding to nearest.
template <class T>
void write(const Operand& operand, const Tile& tile, const T* values) {
  switch (operand.dtype) {
    case DType::float64:
      return write_as<double>(operand, tile, [=](int i) { return static_cast<double>(values[i]); });
    case DType::float32:
      return write_as<float>(operand, tile, [=](int i) { return static_cast<float>(values[i]); });
    case DType::bfloat16:
      return write_as<std::uint16_t>(operand, tile,
                                     [=](int i) { return formats::nearest<formats::Bf16>(values[i]); });
    default:
      return write_as<std::uint16_t>(operand, tile,
                                     [=](int i) { return formats::nearest<formats::Fp16>(values[i]); });
  }
}

/// Asks for a flat operand's next tile.
THALWEG_INLINE void prefetch_after(const Operand& operand, const Tile& tile) {
  const std::int64_t bytes = size_of(operand.dtype);
  const std::uintptr_t next =
      reinterpret_cast<std::uintptr_t>(operand.data) + (tile.first + tile_size) * bytes;
  for (std::int64_t line = 0; operand.geometry == Operand::flat && line < tile_size * bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(next + line));  // NOLINT(performance-no-int-to-ptr)
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
