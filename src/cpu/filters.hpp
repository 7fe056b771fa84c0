#pragma once

// Channels-last filters, whose memory is (tap, channel) where 8-bit blocks run (channel, tap). A vector's
// worth of channels is transposed in registers, by perfect shuffles: interleaving the two halves of the taps
// × n elements, log₂ n times over, turns the second order into the first.

#include "cpu/lanes.hpp"
#include "kernels/job.hpp"

namespace thalweg::cpu::THALWEG_ISA {

enum class Direction : std::uint8_t { in, out };

template <class Bits, int Taps>
struct Transposer {
  using V = Vector<Bits>;
  using Rows = std::array<V, Taps>;
  static constexpr int lanes = vector_bytes / sizeof(Bits);
  static constexpr int n = Lanes::piece_bytes / sizeof(Bits);  ///< Each piece is transposed by itself.

  /// Half `A` of one vector with half `B` of another.
  template <int A, int B>
  static constexpr int zipping(int i) {
    return i % 2 * lanes + i / n * n + (A + i % 2 * (B - A)) * n / 2 + i % n / 2;
  }
  /// The even or odd elements of one vector, and then those of another.
  template <int A, int B>
  static constexpr int unzipping(int i) {
    const bool second = i % n >= n / 2;
    return (second ? lanes + B : A) + i / n * n + i % (n / 2) * 2;
  }

  template <int... I>
  THALWEG_INLINE static Rows zipped(const Rows& x, std::integer_sequence<int, I...> /*rows*/) {
    return {shuffle<zipping<I % 2, (Taps + I) % 2>>(x[I / 2], x[(Taps + I) / 2])...};
  }
  template <int... I>
  THALWEG_INLINE static Rows unzipped(const Rows& x, std::integer_sequence<int, I...> /*rows*/) {
    return {shuffle<unzipping<2 * I / Taps, (2 * I + 1) / Taps>>(x[2 * I % Taps], x[(2 * I + 1) % Taps])...};
  }

  /// Moves `lanes` channels. In the tensor, one tap is `stride` bytes after another.
  template <Direction Way>
  THALWEG_INLINE static void move(char* tensor, std::int64_t stride, char* buffer) {
    constexpr auto each_row = std::make_integer_sequence<int, Taps>();
    const auto in_buffer = [&](int piece, int tap) {
      return buffer + (piece * Taps + tap) * Lanes::piece_bytes;
    };
    Rows rows;
#pragma GCC unroll 32
    for (int tap = 0; tap < Taps; ++tap) {
      if constexpr (Way == Direction::in) {
        rows[tap] = load<V>(tensor + tap * stride);
      } else {
        rows[tap] = Lanes::load_pieces<V>(in_buffer(0, tap), in_buffer(1, tap));
      }
    }
#pragma GCC unroll 8
    for (int done = 1; done < n; done *= 2) {
      rows = Way == Direction::in ? unzipped(rows, each_row) : zipped(rows, each_row);
    }
#pragma GCC unroll 32
    for (int tap = 0; tap < Taps; ++tap) {
      if constexpr (Way == Direction::in) {
        Lanes::store_pieces(in_buffer(0, tap), in_buffer(1, tap), rows[tap]);
      } else {
        store(tensor + tap * stride, rows[tap]);
      }
    }
  }

  template <Direction Way>
  static void move_channels(char* tensor, std::int64_t stride, std::int64_t vectors, char* buffer) {
    for (std::int64_t v = 0; v < vectors; ++v) {
      move<Way>(tensor + v * vector_bytes, stride, buffer + v * Taps * vector_bytes);
    }
  }
};

template <int N, int Half>
constexpr int alternating(int i) {
  return i % 2 * N + Half * N / 2 + i / 2;
}

/// A square of N vectors of N lanes, by the same shuffles.
template <class V, std::size_t N>
THALWEG_INLINE std::array<V, N> transposed(std::array<V, N> x) {
#pragma GCC unroll 4
  for (std::size_t done = 1; done < N; done *= 2) {
    const std::array<V, N> old = x;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < N / 2; ++i) {
      x[2 * i] = shuffle<alternating<N, 0>>(old[i], old[i + N / 2]);
      x[2 * i + 1] = shuffle<alternating<N, 1>>(old[i], old[i + N / 2]);
    }
  }
  return x;
}

using MoveChannels = void (*)(char* tensor, std::int64_t stride, std::int64_t vectors, char* buffer);

/// Null unless the filters are 1 × 3, 2 × 2, 3 × 3, 5 × 5 or 3 × 3 × 3, and the elements have 16 or 32 bits.
template <Direction Way, class Bits>
THALWEG_INLINE MoveChannels mover_for(std::int64_t taps) {
  MoveChannels found = nullptr;
  if constexpr (sizeof(Bits) == 2 || sizeof(Bits) == 4) {
    [&]<int... Taps>(std::integer_sequence<int, Taps...>) THALWEG_INLINE_LAMBDA {
      ((found = taps == Taps ? &Transposer<Bits, Taps>::template move_channels<Way> : found), ...);
    }
    (std::integer_sequence<int, 3, 4, 9, 25, 27>());
  }
  return found;
}

template <class Bits>
THALWEG_INLINE bool can_transpose(const core::Filters& filters) {
  return mover_for<Direction::in, Bits>(filters.taps) != nullptr &&
         filters.channels * sizeof(Bits) >= vector_bytes;
}

/// Moves a leading part of some elements, in whole vectors of one filter's channels, and returns how many.
template <Direction Way, class Bits>
THALWEG_INLINE int transpose(const core::Filters& filters, char* data, std::int64_t first, int count,
                             char* buffer) {
  constexpr std::int64_t bytes = sizeof(Bits);
  constexpr std::int64_t lanes = vector_bytes / bytes;
  const MoveChannels move = mover_for<Way, Bits>(filters.taps);
  if (move == nullptr || first % filters.taps != 0) {
    return 0;
  }
  const std::int64_t filter = first / filters.taps / filters.channels;
  const std::int64_t channel = first / filters.taps % filters.channels;
  const std::int64_t vectors = formats::smaller(count / filters.taps, filters.channels - channel) / lanes;
  move(data + (filter * filters.stride + channel) * bytes, filters.channels * bytes, vectors, buffer);
  return static_cast<int>(vectors * lanes * filters.taps);
}

}  // namespace thalweg::cpu::THALWEG_ISA
