#pragma once

// One thread's run of consecutive elements, moved between memory and registers. Reading and decoding are
// apart so that a thread can have all its loads in flight before it needs the first.

#include <type_traits>

#include "cuda/thread.hpp"
#include "formats/half.hpp"
#include "kernels/job.hpp"

namespace thalweg::cuda {

using core::Operand;

/// Words that one instruction loads or stores.
template <int Words>
struct alignas(4 * Words) Packet {
  std::array<std::uint32_t, Words> words;
};

/// A pointer from a table could be to any address space, and generic accesses are slower.
template <class T>
THALWEG_INLINE T* in_global_memory(void* data) {
#if defined(__CUDA_ARCH__)
  __builtin_assume(__isGlobal(data));
#endif
  return static_cast<T*>(data);
}

/// nvcc would split a plain assignment into one store for each word. `.ci/kernels` checks that it has not.
template <int Words>
THALWEG_INLINE void store_packet(Packet<Words>* to, const Packet<Words>& packet) {
#if defined(__CUDA_ARCH__)
  const auto& w = packet.words;
  if constexpr (Words == 4) {
    return __stwb(reinterpret_cast<uint4*>(to), make_uint4(w[0], w[1], w[2], w[3]));
  } else if constexpr (Words == 2) {
    return __stwb(reinterpret_cast<uint2*>(to), make_uint2(w[0], w[1]));
  }
#endif
  *to = packet;
}

THALWEG_OUT_OF_LINE std::int64_t strided_offset(std::int32_t geometry, const std::int64_t* table,
                                                std::int64_t element) {
  return core::offset_of({nullptr, geometry}, table, element);
}

/// Up to `Width` elements that are worked on as T. With `Plain`, every operand is flat and stored as T.
template <class T, int Width, bool Plain = false>
struct Run {
  using Values = std::array<T, Width>;
  using Raw = std::array<std::uint32_t, Width * sizeof(T) / 4>;

  const std::int64_t* geometry;
  std::int64_t first;
  int count;  ///< From 0 to Width.

  /// A run that starts at `first` and has at most `available` elements, which may be negative.
  THALWEG_INLINE static Run at(const std::int64_t* geometry, std::int64_t first, std::int64_t available) {
    const std::int64_t count =
        formats::smaller<std::int64_t>(formats::larger<std::int64_t>(available, 0), Width);
    return {geometry, first, static_cast<int>(count)};
  }

  template <class Stored>
  THALWEG_INLINE static Stored get(const Raw& raw, int i) {
    if constexpr (sizeof(Stored) == 8) {
      return formats::same_bits<Stored>(raw[2 * i] | static_cast<std::uint64_t>(raw[2 * i + 1]) << 32);
    } else if constexpr (sizeof(Stored) == 4) {
      return formats::same_bits<Stored>(raw[i]);
    } else {
      constexpr int per_word = 4 / sizeof(Stored);
      return static_cast<Stored>(raw[i / per_word] >> (i % per_word * (32 / per_word)));
    }
  }

  /// `raw` must start as zeros.
  template <class Stored>
  THALWEG_INLINE static void set(Raw& raw, int i, Stored value) {
    if constexpr (sizeof(Stored) == 8) {
      const auto bits = formats::same_bits<std::uint64_t>(value);
      raw[2 * i] = static_cast<std::uint32_t>(bits);
      raw[2 * i + 1] = static_cast<std::uint32_t>(bits >> 32);
    } else if constexpr (sizeof(Stored) == 4) {
      raw[i] = formats::same_bits<std::uint32_t>(value);
    } else {
      constexpr int per_word = 4 / sizeof(Stored);
      const auto bits = static_cast<std::uint32_t>(static_cast<std::make_unsigned_t<Stored>>(value));
      raw[i / per_word] |= bits << (i % per_word * (32 / per_word));
    }
  }

  /// The stored bits, with zeros past `count`. A float64 gradient beside a narrower weight is rounded.
  template <class Stored>
  [[nodiscard]] THALWEG_INLINE Raw read_as(const Operand& operand) const {
    constexpr bool fits = sizeof(Stored) <= sizeof(T);
    using Held = std::conditional_t<fits, Stored, T>;
    const auto* data = in_global_memory<const Stored>(operand.data);
    Raw raw{};
    if constexpr (fits) {
      if (is_whole<Stored>(operand)) {
        constexpr int words = packet_words<Stored>;
        THALWEG_UNROLL
        for (int p = 0; p < packets<Stored>; ++p) {
          const Packet<words> packet = reinterpret_cast<const Packet<words>*>(data + first)[p];
          THALWEG_UNROLL
          for (int w = 0; w < words; ++w) {
            raw[p * words + w] = packet.words[w];
          }
        }
        return raw;
      }
    }
    THALWEG_UNROLL
    for (int i = 0; i < Width; ++i) {
      if (i < count) {
        set<Held>(raw, i, static_cast<Held>(data[offset(operand, i)]));
      }
    }
    return raw;
  }

  [[nodiscard]] THALWEG_INLINE Raw read(const Operand& operand) const {
    if constexpr (Plain) {
      return read_as<T>(operand);
    } else {
      switch (size_of(operand.dtype)) {
        case 1:
          return read_as<std::uint8_t>(operand);
        case 2:
          return read_as<std::uint16_t>(operand);
        case 4:
          return read_as<float>(operand);
        default:
          return read_as<double>(operand);
      }
    }
  }

  /// Decodes what `read` gave for a floating dtype.
  THALWEG_INLINE static Values widen(DType dtype, const Raw& raw) {
    if (!Plain && dtype == DType::bfloat16) {
      return each([&](int i) { return formats::widen<formats::Bf16>(get<std::uint16_t>(raw, i)); });
    }
    if (!Plain && dtype == DType::float16) {
      return each([&](int i) { return formats::widen<formats::Fp16>(get<std::uint16_t>(raw, i)); });
    }
    if (!Plain && dtype == DType::float32) {
      return each([&](int i) { return get<float>(raw, i); });
    }
    return each([&](int i) { return get<T>(raw, i); });
  }

  [[nodiscard]] THALWEG_INLINE Values load(const Operand& operand) const {
    return widen(operand.dtype, read(operand));
  }

  /// Stores element(i) for each i.
  template <class Stored, class Element>
  THALWEG_INLINE void write(const Operand& operand, const Element& element) const {
    Raw raw{};
    THALWEG_UNROLL
    for (int i = 0; i < Width; ++i) {
      set<Stored>(raw, i, element(i));
    }
    auto* data = in_global_memory<Stored>(operand.data);
    if (is_whole<Stored>(operand)) {
      constexpr int words = packet_words<Stored>;
      THALWEG_UNROLL
      for (int p = 0; p < packets<Stored>; ++p) {
        Packet<words> packet;
        THALWEG_UNROLL
        for (int w = 0; w < words; ++w) {
          packet.words[w] = raw[p * words + w];
        }
        store_packet(reinterpret_cast<Packet<words>*>(data + first) + p, packet);
      }
      return;
    }
    THALWEG_UNROLL
    for (int i = 0; i < Width; ++i) {
      if (i < count) {
        data[offset(operand, i)] = get<Stored>(raw, i);
      }
    }
  }

  THALWEG_INLINE void store(const Operand& operand, const Values& values) const {
    write<T>(operand, [&](int i) { return values[i]; });
  }

  template <class Element>
  THALWEG_INLINE static Values each(const Element& element) {
    Values values;
    THALWEG_UNROLL
    for (int i = 0; i < Width; ++i) {
      values[i] = static_cast<T>(element(i));
    }
    return values;
  }

 private:
  template <class Stored>
  static constexpr int packet_words = Width * sizeof(Stored) < 16 ? Width * sizeof(Stored) / 4 : 4;
  template <class Stored>
  static constexpr int packets = Width * sizeof(Stored) / 4 / packet_words<Stored>;

  /// Whether the run is full, flat and aligned for its widest access.
  template <class Stored>
  [[nodiscard]] THALWEG_INLINE bool is_whole(const Operand& operand) const {
    const auto address = reinterpret_cast<std::uintptr_t>(operand.data) + first * sizeof(Stored);
    return count == Width && (Plain || operand.geometry == Operand::flat) &&
           address % (4 * packet_words<Stored>) == 0;
  }

  [[nodiscard]] THALWEG_INLINE std::int64_t offset(const Operand& operand, int i) const {
    return Plain || operand.geometry == Operand::flat ? first + i
                                                      : strided_offset(operand.geometry, geometry, first + i);
  }
};

}  // namespace thalweg::cuda
