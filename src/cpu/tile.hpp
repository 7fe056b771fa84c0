#pragma once

// Tiles: short stretches of an operand with any strides and dtype, copied to where they lie one after another
// in the first-level cache.

#include "cpu/codec.hpp"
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

/// Spreads three vectors of the row or column factors of 3 × 3 filters over the nine of their elements.
template <class Bits, bool Rows>
struct Spreader {
  static constexpr int lanes = vector_bytes / sizeof(Bits);

  static constexpr int factor_of(int element) { return Rows ? element / 3 : element / 9 * 3 + element % 3; }
  /// The first of the two vectors that hold an output's factors.
  static constexpr int source(int output) { return factor_of(output * lanes / 9 * 9) / lanes > 0 ? 1 : 0; }
  template <int Output>
  static constexpr int lane(int i) {
    return factor_of(Output * lanes + i) - source(Output) * lanes;
  }

  THALWEG_INLINE static void spread(const char* factors, char* out) {
    const auto in = load<std::array<Vector<Bits>, 3>>(factors);
    [&]<int... O>(std::integer_sequence<int, O...>) THALWEG_INLINE_LAMBDA {
      (store(out + O * vector_bytes, shuffle<lane<O>>(in[source(O)], in[source(O) + 1])), ...);
    }
    (std::make_integer_sequence<int, 9>());
  }
};

/// Reads a tile if it is of the row or column factors of 3 × 3 filters, and says whether it was.
template <class Bits>
THALWEG_INLINE bool spread_factors(const Operand& operand, const Tile& tile, char* buffer) {
  const std::int64_t* geometry = tile.geometry + operand.geometry;
  const bool are_rows = geometry[0] == 2 && geometry[1] == 3 && geometry[2] == 0 && geometry[4] == 1;
  const bool are_columns = geometry[0] == 3 && geometry[1] == 3 && geometry[2] == 1 && geometry[3] == 3 &&
                           geometry[4] == 0 && geometry[6] == 3;
  if (!are_rows && !are_columns) {
    return false;
  }
  const auto* factors = static_cast<const char*>(operand.data) + tile.first / 9 * 3 * sizeof(Bits);
  const auto spread = [&](int i, int from) THALWEG_INLINE_LAMBDA {
    store(buffer + i * sizeof(Bits), load<Bits>(factors + from * sizeof(Bits)));
  };
  using Four = Vector<Bits, 4 * sizeof(Bits)>;
  int i = 0;
  int tap = static_cast<int>(tile.first % 9);
  for (; i < tile.count; tap = 0, factors += 3 * sizeof(Bits)) {
    constexpr int many = 9 * vector_bytes / sizeof(Bits);
    for (; tap == 0 && i + many <= tile.count; i += many, factors += std::ptrdiff_t{3} * vector_bytes) {
      are_rows ? Spreader<Bits, true>::spread(factors, buffer + i * sizeof(Bits))
               : Spreader<Bits, false>::spread(factors, buffer + i * sizeof(Bits));
    }
    if (tap == 0 && i + 9 < tile.count) {  // The fourth lane is the next filter's, and is written over.
      const auto three = load<Four>(factors);
#pragma GCC unroll 3
      for (int row = 0; row < 3; ++row, i += 3) {
        store(buffer + i * sizeof(Bits),
              are_rows ? Four{} + load<Bits>(factors + row * sizeof(Bits)) : three);
      }
      continue;
    }
    for (; tap < 9 && i < tile.count; ++tap, ++i) {
      spread(i, are_rows ? tap / 3 : tap % 3);
    }
  }
  return true;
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
  if constexpr (Way == Direction::in && sizeof(Bits) == 4) {
    if (spread_factors<Bits>(operand, whole, buffer)) {
      return;
    }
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

/// Calls `visit.template operator()<Bits>()` with the unsigned type of this width.
template <class Visit>
THALWEG_INLINE void with_bits(DType dtype, const Visit& visit) {
  const int bytes = size_of(dtype);
  bytes == 1   ? visit.template operator()<std::uint8_t>()
  : bytes == 2 ? visit.template operator()<std::uint16_t>()
  : bytes == 4 ? visit.template operator()<std::uint32_t>()
               : visit.template operator()<std::uint64_t>();
}

template <Direction Way>
THALWEG_INLINE void copy(const Operand& operand, const Tile& tile, void* buffer) {
  with_bits(operand.dtype, [&]<class Bits>() THALWEG_INLINE_LAMBDA {
    copy_as<Way, Bits>(operand, tile, static_cast<char*>(buffer));
  });
}

/// In whole vectors, so it may run on past the end.
THALWEG_INLINE void clear_roughly(char* buffer, std::int64_t begin, std::int64_t end) {
#pragma GCC unroll 1
  for (; begin < end; begin += vector_bytes) {
    asm("" : "+r"(begin));  // Otherwise GCC calls memset, for one vector.
    store(buffer + begin, Lanes::Halves{});
  }
}

/// Copies rows of so many bytes to or from a buffer, where zeros pad them to `pitch`. It moves whole vectors,
/// so another row must be copied after these.
template <Direction Way>
[[gnu::noinline]] void copy_leading_rows(char* tensor, char* buffer, std::int64_t rows, std::int64_t bytes,
                                         std::int64_t pitch) {
  for (; rows > 0; --rows, tensor += bytes, buffer += pitch) {
#pragma GCC unroll 1
    for (std::int64_t at = 0; at < bytes; at += vector_bytes) {
      if constexpr (Way == Direction::in) {
        store(buffer + at, load<Lanes::Halves>(tensor + at));
      } else {
        store(tensor + at, load<Lanes::Halves>(buffer + at));
      }
    }
    if constexpr (Way == Direction::in) {
      clear_roughly(buffer, bytes, pitch);
    }
  }
}

/// Copies a patch between a tensor, whose columns are `stride` elements apart, and a buffer, whose rows are
/// `pitch` apart.
template <Direction Way, class Bits>
void transpose_patch(char* tensor, std::int64_t stride, char* buffer, std::int64_t pitch, std::int64_t rows,
                     std::int64_t columns) {
  constexpr std::int64_t bytes = sizeof(Bits);
  constexpr int n = 16 / bytes;
  using V = Vector<Bits, 16>;
  const auto in_tensor = [=](std::int64_t r, std::int64_t c) { return tensor + (c * stride + r) * bytes; };
  const auto in_buffer = [=](std::int64_t r, std::int64_t c) { return buffer + (r * pitch + c) * bytes; };
  for (std::int64_t c = 0; c < columns; c += n) {
    for (std::int64_t next = c + 16; next < formats::smaller(c + 16 + n, columns); ++next) {
      for (std::int64_t r = 0; r < rows; r += 64 / bytes) {
        __builtin_prefetch(in_tensor(r, next), 0, 2);  // In the first level, columns would evict each other.
      }
      __builtin_prefetch(in_tensor(rows - 1, next), 0, 2);
    }
    std::int64_t r = 0;
    for (; r + n <= rows && c + n <= columns; r += n) {
      std::array<V, n> square;
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) {
        square[i] = load<V>(Way == Direction::in ? in_tensor(r, c + i) : in_buffer(r + i, c));
      }
      square = transposed(square);
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) {
        store(Way == Direction::in ? in_buffer(r + i, c) : in_tensor(r, c + i), square[i]);
      }
    }
    for (; r < rows; ++r) {
      for (std::int64_t k = c; k < formats::smaller(c + n, columns); ++k) {
        Way == Direction::in ? store(in_buffer(r, k), load<Bits>(in_tensor(r, k)))
                             : store(in_tensor(r, k), load<Bits>(in_buffer(r, k)));
      }
    }
  }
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

/// Asks for some elements, which may lie past the end of the memory.
THALWEG_INLINE void prefetch_elements(const void* data, std::int64_t bytes, std::int64_t first,
                                      std::int64_t count) {
  prefetch_bytes(reinterpret_cast<std::uintptr_t>(data) + first * bytes, count * bytes);
}

/// Asks for a flat operand's next tile.
THALWEG_INLINE void prefetch_after(const Operand& operand, const Tile& tile) {
  if (operand.geometry == Operand::flat) {
    prefetch_elements(operand.data, size_of(operand.dtype), tile.first + tile_size, tile_size);
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
