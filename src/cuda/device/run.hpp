#pragma once

// One thread's share of a storage block, moved between memory and registers.

#include <type_traits>

#include "cuda/device/lanes.hpp"
#include "cuda/device/thread.hpp"
#include "formats/blocks.hpp"

namespace thalweg::cuda {

using core::Operand;

/// What holds one element in memory.
template <DType D>
using Stored =
    std::conditional_t<D == DType::float64, double,
                       std::conditional_t<D == DType::float32, float,
                                          std::conditional_t<size_of(D) == 2, std::uint16_t, std::uint8_t>>>;

template <DType D>
using HalfOf = std::conditional_t<D == DType::bfloat16, formats::Bf16, formats::Fp16>;

template <class T, DType D>
THALWEG_INLINE T widened(Stored<D> stored) {
  if constexpr (is_16_bit_float(D)) {
    return formats::widen<HalfOf<D>, TwoLanes>(TwoLanes::Halves::of(stored))[0];
  } else {
    return static_cast<T>(stored);
  }
}

/// One of a gradient's 8-bit codes.
THALWEG_INLINE float decoded(std::uint8_t code, float scale) {
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): the sign is meant to spread
  const auto lane = static_cast<std::uint16_t>(static_cast<std::int8_t>(code));
  return formats::SignedBlocks::decode<formats::OneLane>(lane, formats::Grid::of(scale))[0];
}

/// Calls `visit.template operator()<D>()` for a floating dtype.
template <class Visit>
THALWEG_INLINE void with_floating(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::float64:
      return visit.template operator()<DType::float64>();
    case DType::bfloat16:
      return visit.template operator()<DType::bfloat16>();
    case DType::float16:
      return visit.template operator()<DType::float16>();
    default:
      return visit.template operator()<DType::float32>();
  }
}

/// Neighbouring elements that one instruction moves.
template <class S, int Count>
struct alignas(Count * sizeof(S) < 16 ? Count * sizeof(S) : 16) Packet {
  static constexpr bool packs = sizeof(S) < 4 && Count > 1;
  static constexpr int per_word = packs ? 4 / sizeof(S) : 1;
  static_assert(Count % per_word == 0);

  std::array<std::conditional_t<packs, std::uint32_t, S>, Count / per_word> words;

  [[nodiscard]] THALWEG_INLINE S get(int i) const {
    if constexpr (packs) {
      return static_cast<S>(words[i / per_word] >> (i % per_word * 8 * sizeof(S)));
    } else {
      return words[i];
    }
  }
};

/// The compiler would split some plain stores into one for each word.
template <class P>
THALWEG_INLINE void store(P* to, const P& packet) {
  if constexpr (sizeof(P) == 16) {
    const auto words = formats::same_bits<std::array<std::uint32_t, 4>>(packet);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  } else {
    *to = packet;
  }
}

inline __noinline__ std::int64_t strided_offset(std::int32_t geometry, const std::int64_t* table,
                                                std::int64_t element) {
  return core::offset_of({nullptr, geometry}, in_global_memory(table), element);
}

template <class S>
THALWEG_INLINE S element_of(const Operand& operand, const std::int64_t* geometry, std::int64_t element) {
  const S* data = in_global_memory(static_cast<const S*>(operand.data));
  return data[operand.geometry == Operand::flat ? element
                                                : strided_offset(operand.geometry, geometry, element)];
}

/// element(0), element(1) and so on, in registers.
template <int N, class Element>
THALWEG_INLINE auto each(const Element& element) {
  std::array<decltype(element(0)), N> values;
  THALWEG_UNROLL
  for (int i = 0; i < N; ++i) {
    values[i] = element(i);
  }
  return values;
}

using Halves = TwoLanes::Halves;

/// Where a stored byte lies in its 16-bit lane.
enum class Byte : std::uint8_t { low, high, sign_extended };

/// `Width` elements in packets of `Count`. The threads of a storage block take its packets in turn, so their
/// accesses coalesce. Packets of one element suit any address and any length.
template <int Width, int Count, bool Strided>
struct Run {
  static constexpr int width = Width;
  static constexpr int packet = Count;
  static constexpr int packets = Width / Count;
  static constexpr int lanes = block_size / Width;  ///< The threads that share a storage block.
  static_assert(lanes <= warp_size && (Count == 1 || !Strided));

  /// As they lie in memory. A thread has all its loads in flight before it decodes the first.
  template <class S>
  using Raw = std::array<Packet<S, Count>, packets>;

  const std::int64_t* geometry;
  std::int64_t first;
  int available;  ///< The elements from `first` to the end of the block. It may be negative.

  THALWEG_INLINE static int lane() { return static_cast<int>(threadIdx.x % lanes); }

  /// This thread's run of the block that starts at `first` and has `count` elements.
  THALWEG_INLINE static Run of(const std::int64_t* geometry, std::int64_t first, int count) {
    return {geometry, first + lane() * Count, count - lane() * Count};
  }

  /// How far the i-th element is from the first.
  THALWEG_INLINE static constexpr int place(int i) { return i / Count * lanes * Count + i % Count; }

  [[nodiscard]] THALWEG_INLINE bool has_packet(int p) const { return place(p * Count) < available; }

  /// 0xffff for each of elements 2j and 2j + 1 that the block has.
  [[nodiscard]] THALWEG_INLINE Halves has_pair(int j) const {
    return Halves::of((has_packet(2 * j / Count) ? 0xffff : 0) |
                      (has_packet((2 * j + 1) / Count) ? 0xffff0000 : 0));
  }

  template <int N = Width, class Element>
  THALWEG_INLINE static auto each(const Element& element) {
    return cuda::each<N>(element);
  }

  template <class Element>
  THALWEG_INLINE static auto each_pair(const Element& element) {
    return each<Width / 2>(element);
  }

  template <class S>
  THALWEG_INLINE static S get(const Raw<S>& raw, int i) {
    return raw[i / Count].get(i % Count);
  }

  /// For elements that are not packed into words.
  template <class S>
  THALWEG_INLINE static Raw<S> pack(const std::array<S, Width>& values) {
    return each<packets>(
        [&](int p) { return Packet<S, Count>{each<Count>([&](int i) { return values[p * Count + i]; })}; });
  }

  /// Elements 2j and 2j + 1, of one or two bytes.
  template <class S, Byte In = Byte::low>
  THALWEG_INLINE static Halves get_pair(const Raw<S>& raw, int j) {
    constexpr unsigned first = In == Byte::low ? 0x4140 : In == Byte::high ? 0x1404 : 0x9180;
    constexpr unsigned second = first + (In == Byte::low ? 0x0202 : In == Byte::high ? 0x2020 : 0x2222);
    if constexpr (Count == 1) {
      const std::uint32_t both = get<S>(raw, 2 * j) | std::uint32_t{get<S>(raw, 2 * j + 1)} << 8 * sizeof(S);
      return Halves::of(sizeof(S) == 2 ? both : permuted<first>(both));
    } else {
      const std::uint32_t word = raw[2 * j / Count].words[2 * j % Count * sizeof(S) / 4];
      return Halves::of(sizeof(S) == 2 ? word : j % 2 == 0 ? permuted<first>(word) : permuted<second>(word));
    }
  }

  template <class S, Byte In = Byte::low>
  THALWEG_INLINE static Raw<S> pack_pairs(const std::array<Halves, Width / 2>& pairs) {
    if constexpr (Count == 1) {
      return pack<S>(each([&](int i) {
        return static_cast<S>(pairs[i / 2].bits >> (i % 2 * 16 + (In == Byte::high ? 8 : 0)));
      }));
    } else {
      constexpr int words = Count * sizeof(S) / 4;
      const auto word = [&](int w) {
        if constexpr (sizeof(S) == 2) {
          return pairs[w].bits;
        } else {
          return permuted<(In == Byte::high ? 0x7531 : 0x6420)>(pairs[2 * w].bits, pairs[2 * w + 1].bits);
        }
      };
      return each<packets>(
          [&](int p) { return Packet<S, Count>{each<words>([&](int w) { return word(p * words + w); })}; });
    }
  }

  /// Gives zeros past the end.
  template <class S>
  [[nodiscard]] THALWEG_INLINE Raw<S> read(const Operand& operand) const {
    Raw<S> raw{};
    THALWEG_UNROLL
    for (int p = 0; p < packets; ++p) {
      if (has_packet(p)) {
        raw[p] = *address<S>(operand, p);
      }
    }
    return raw;
  }

  template <class S>
  THALWEG_INLINE void write(const Operand& operand, const Raw<S>& raw) const {
    THALWEG_UNROLL
    for (int p = 0; p < packets; ++p) {
      if (has_packet(p)) {
        store(address<S>(operand, p), raw[p]);
      }
    }
  }

 private:
  template <class S>
  [[nodiscard]] THALWEG_INLINE Packet<S, Count>* address(const Operand& operand, int p) const {
    S* data = in_global_memory(static_cast<S*>(operand.data));
    const bool flat = !Strided || operand.geometry == Operand::flat;
    return reinterpret_cast<Packet<S, Count>*>(
        flat ? data + first + place(p * Count)
             : data + strided_offset(operand.geometry, geometry, first + place(p * Count)));
  }
};

}  // namespace thalweg::cuda
