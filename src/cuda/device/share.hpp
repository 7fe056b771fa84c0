#pragma once

// A thread's share of a storage block, in each kind of tensor. Each is fetched whole, then decoded and
// encoded two elements at a time, which keeps few registers alive, and then stored whole.

#include "cuda/device/transpose.hpp"
#include "formats/blocks.hpp"

namespace thalweg::cuda {

template <Variant V>
using Working = Stored<working_dtype(V.weight)>;

template <Variant V>
using Two = std::array<Working<V>, 2>;

/// Where the share lies.
template <Variant V>
struct Position {
  using R = Run<V.width, V.packet, V.strided>;
  using Noises = std::array<Halves, V.width / 2>;

  R run;
  Transpose<R, V.taps == 0 ? 1 : V.taps, V.grad == DType::float64 ? 8 : sizeof(Working<V>)> transpose;
  unsigned block;
  unsigned row, column;  ///< Of the block's first element.

  /// A block past the last is empty. Its threads go round too, since a warp's exchanges need all of it.
  THALWEG_INLINE static Position of(const Layout& layout, const std::int64_t* geometry, unsigned wanted) {
    const unsigned block = V.taps == 0 ? wanted : formats::smaller(wanted, layout.blocks - 1);
    const auto row = static_cast<unsigned>(std::uint64_t{block} * layout.multiplier >> layout.shift);
    const unsigned in_row = block - row * layout.per_row;
    const auto lacking = static_cast<int>(in_row + 1 < layout.per_row ? 0 : layout.shortfall);
    const int count = wanted < layout.blocks ? block_size - lacking : 0;
    const std::int64_t first = std::int64_t{block} * block_size - std::int64_t{row} * layout.shortfall;
    return {R::of(geometry, first, count),
            {layout, row, in_row * block_size, count},
            block,
            row,
            in_row * block_size};
  }

  [[nodiscard]] THALWEG_INLINE Noises draw(const formats::Noise& noise) const {
    // Only the low halves count.
    const auto slope = reinterpret_cast<const std::uint32_t&>(noise);
    const std::uint32_t start = slope * static_cast<std::uint32_t>(run.first) + (slope >> 16);
    Halves pair = Halves::of(permuted<0x5410>(start, start + slope * R::place(1)));
    return R::each_pair([&](int j) {
      return pair =
                 j == 0
                     ? pair
                     : pair + Halves::of(permuted<0x1010>(slope * (R::place(2 * j) - R::place(2 * j - 2))));
    });
  }
};

/// Calls visit(position) for this thread's share of each storage block of a chunk.
template <Variant V, class Visit>
THALWEG_INLINE void for_each_position(const Layout& layout, const std::int64_t* geometry, unsigned chunk,
                                      const Visit& visit) {
  constexpr int lanes = Position<V>::R::lanes;
  const unsigned first = chunk * chunk_blocks;
  const unsigned end = formats::smaller(first + chunk_blocks, layout.blocks);
  THALWEG_DO_NOT_UNROLL
  for (unsigned block = first; block < end; block += threads_per_block / lanes) {
    visit(Position<V>::of(layout, geometry, block + threadIdx.x / lanes));
  }
}

/// The elements of one operand, of one of `Variant::Part`, as they are stored.
template <Variant V, int Part, DType D>
class Elements {
  using R = typename Position<V>::R;
  using S = Stored<D>;
  static constexpr bool transposed = (V.transposed >> Part & 1) != 0;
  static constexpr bool narrow = sizeof(S) < 4;

  THALWEG_INLINE static auto fetch(const Position<V>& at, const Operand& operand) {
    if constexpr (transposed) {
      return at.transpose.template fetch<S>(operand);
    } else {
      return at.run.template read<S>(operand);
    }
  }

 public:
  THALWEG_INLINE Elements(const Position<V>& at, const Operand& operand) : fetched_(fetch(at, operand)) {}

  /// Call it once all of the thread's loads are in flight.
  THALWEG_INLINE void arrange(const Position<V>& at) {
    if constexpr (transposed) {
      old_ = at.transpose.template arrange<S>(fetched_);
    } else {
      old_ = fetched_;
    }
  }

  template <Byte In = Byte::low>
  [[nodiscard]] THALWEG_INLINE Halves bits(int j) const {
    return R::template get_pair<S, In>(old_, j);
  }

  /// For a floating dtype.
  [[nodiscard]] THALWEG_INLINE Two<V> values(int j) const {
    if constexpr (narrow) {
      const auto floats = formats::widen<HalfOf<D>, TwoLanes>(bits(j));
      return {floats[0], floats[1]};
    } else {
      return {static_cast<Working<V>>(R::template get<S>(old_, 2 * j)),
              static_cast<Working<V>>(R::template get<S>(old_, 2 * j + 1))};
    }
  }

  /// What has been set.
  [[nodiscard]] THALWEG_INLINE Halves new_bits(int j) const { return new_[j]; }
  [[nodiscard]] THALWEG_INLINE Two<V> new_values(int j) const {
    if constexpr (narrow) {
      return formats::widen<HalfOf<D>, TwoLanes>(new_[j]);
    } else {
      return {new_[2 * j], new_[2 * j + 1]};
    }
  }

  THALWEG_INLINE void set_bits(int j, Halves bits) { new_[j] = bits; }
  THALWEG_INLINE void set_values(int j, Two<V> values) {
    new_[2 * j] = values[0];
    new_[2 * j + 1] = values[1];
  }

  template <Byte In = Byte::low>
  THALWEG_INLINE void store(const Position<V>& at, const Operand& operand) const {
    typename R::template Raw<S> raw;
    if constexpr (narrow) {
      raw = R::template pack_pairs<S, In>(new_);
    } else {
      raw = R::pack(new_);
    }
    if constexpr (transposed) {
      at.transpose.template write<S>(operand, raw);
    } else {
      at.run.template write<S>(operand, raw);
    }
  }

 private:
  decltype(fetch(std::declval<Position<V>>(), Operand{})) fetched_;
  typename R::template Raw<S> old_;
  std::conditional_t<narrow, std::array<Halves, V.width / 2>, std::array<S, V.width>> new_;
};

/// The gradient, in any floating dtype or in blocks.
template <Variant V>
class Gradient {
  static constexpr bool blocked = V.grad == DType::int8;

 public:
  THALWEG_INLINE Gradient(const Position<V>& at, const core::Job& job)
      : elements_(at, job.grad),
        scale_(blocked && at.run.has_packet(0) ? in_global_memory(job.grad_scales)[at.block] : 0) {}
  THALWEG_INLINE void arrange(const Position<V>& at) { elements_.arrange(at); }

  [[nodiscard]] THALWEG_INLINE Two<V> values(int j) const {
    if constexpr (blocked) {
      const auto floats = formats::SignedBlocks::decode<TwoLanes>(
          elements_.template bits<Byte::sign_extended>(j), formats::Grid::of(scale_));
      return {floats[0], floats[1]};
    } else {
      return elements_.values(j);
    }
  }

 private:
  Elements<V, Variant::grad_part, V.grad> elements_;
  float scale_;
};

template <class T>
THALWEG_INLINE formats::AllFloats<TwoLanes> floats_of(std::array<T, 2> values) {
  return {static_cast<float>(values[0]), static_cast<float>(values[1])};
}

/// Weights with a remainder.
template <Variant V, bool = V.remainder != Format::none>
class Weights {
  static constexpr DType remainder_dtype = traits_of(V.remainder).dtype;
  static constexpr Byte in = V.remainder == Format::remainder8 ? Byte::high : Byte::low;

 public:
  THALWEG_INLINE Weights(const Position<V>& at, const core::Job& job)
      : high_(at, job.weight), low_(at, job.remainder) {}
  THALWEG_INLINE void arrange(const Position<V>& at) {
    high_.arrange(at);
    low_.arrange(at);
  }
  [[nodiscard]] THALWEG_INLINE Two<V> get(int j) const {
    return formats::join<HalfOf<V.weight>, TwoLanes>({high_.bits(j), low_.template bits<in>(j)});
  }
  THALWEG_INLINE void set(int j, Two<V> values, Halves noise) {
    const auto halves = formats::split<HalfOf<V.weight>, Stored<remainder_dtype>, TwoLanes>(values, noise);
    high_.set_bits(j, halves.weight);
    low_.set_bits(j, halves.remainder);
  }
  [[nodiscard]] THALWEG_INLINE Two<V> as_stored(int j) const {
    return formats::join<HalfOf<V.weight>, TwoLanes>(
        {high_.new_bits(j), low_.new_bits(j) & (in == Byte::high ? 0xff00 : 0xffff)});
  }
  THALWEG_INLINE void store(const Position<V>& at, const core::Job& job) const {
    high_.store(at, job.weight);
    low_.template store<in>(at, job.remainder);
  }

 private:
  Elements<V, Variant::weight_part, V.weight> high_;
  Elements<V, Variant::remainder_part, remainder_dtype> low_;
};

/// Weights with none. If they have 16 bits, they are rounded stochastically.
template <Variant V>
class Weights<V, false> {
 public:
  THALWEG_INLINE Weights(const Position<V>& at, const core::Job& job) : elements_(at, job.weight) {}
  THALWEG_INLINE void arrange(const Position<V>& at) { elements_.arrange(at); }
  [[nodiscard]] THALWEG_INLINE Two<V> get(int j) const { return elements_.values(j); }
  THALWEG_INLINE void set(int j, Two<V> values, Halves noise) {
    if constexpr (is_16_bit_float(V.weight)) {
      elements_.set_bits(j, formats::round_stochastically<TwoLanes, HalfOf<V.weight>>(values, noise));
    } else {
      elements_.set_values(j, values);
    }
  }
  [[nodiscard]] THALWEG_INLINE Two<V> as_stored(int j) const { return elements_.new_values(j); }
  THALWEG_INLINE void store(const Position<V>& at, const core::Job& job) const {
    elements_.store(at, job.weight);
  }

 private:
  Elements<V, Variant::weight_part, V.weight> elements_;
};

/// State number I of the rule.
template <Variant V, int I, Format F = Variant(V).states[I]>
class StateCodec {
  using R = typename Position<V>::R;
  using Codec = formats::BlocksOf<F>;
  static constexpr bool blocked = traits_of(F).blocked;

 public:
  THALWEG_INLINE StateCodec(const Position<V>& at, const core::Job& job)
      : elements_(at, job.state[I]),
        scale_(blocked && at.run.has_packet(0) ? in_global_memory(job.scales[I])[at.block] : 0) {}
  THALWEG_INLINE void arrange(const Position<V>& at) { elements_.arrange(at); }

  [[nodiscard]] THALWEG_INLINE Two<V> get(int j) const {
    if constexpr (blocked) {
      constexpr Byte in = F == Format::positive8 ? Byte::low : Byte::sign_extended;
      const auto floats =
          Codec::template decode<TwoLanes>(elements_.template bits<in>(j), formats::Grid::of(scale_));
      return {floats[0], floats[1]};
    } else {
      return elements_.values(j);
    }
  }

  THALWEG_INLINE void set(int j, Two<V> values, Halves noise) {
    if constexpr (blocked) {
      rounded_[j] = formats::round_for_block<TwoLanes>(floats_of(values), noise);
    } else if constexpr (F == Format::bfloat16) {
      elements_.set_bits(j, formats::round_stochastically<TwoLanes>(floats_of(values), noise));
    } else {
      elements_.set_values(j, values);
    }
  }

  THALWEG_INLINE void store(const Position<V>& at, const core::Job& job, const core::Constants& constants) {
    if constexpr (blocked) {
      const formats::Grid grid = formats::fit(block_extremes(at.run));
      if (R::lane() == 0 && at.run.has_packet(0)) {
        in_global_memory(job.scales[I])[at.block] = grid.scale();
      }
      const auto noise = at.draw(constants.code_noise[I]);
      THALWEG_UNROLL
      for (int j = 0; j < V.width / 2; ++j) {
        elements_.set_bits(j, Codec::template encode<TwoLanes>(rounded_[j], grid, noise[j]));
      }
    }
    elements_.store(at, job.state[I]);
  }

 private:
  [[nodiscard]] THALWEG_INLINE formats::Extremes<formats::OneLane, Codec> block_extremes(const R& run) const {
    formats::Extremes<TwoLanes, Codec> extremes;
    THALWEG_UNROLL
    for (int j = 0; j < V.width / 2; ++j) {
      extremes.add(Codec::magnitude(rounded_[j]) & run.has_pair(j));
    }
    const auto lanes = TwoLanes::words(extremes.under_largest, extremes.under_smallest);
    unsigned both = __vminu2(lanes[0], lanes[1]);
    THALWEG_UNROLL
    for (int distance = R::lanes / 2; distance > 0; distance /= 2) {
      both = __vminu2(both, __shfl_xor_sync(whole_warp, both, distance));
    }
    __syncwarp();  // Every thread has read the old scale before one writes the new.
    return {static_cast<std::uint16_t>(both), static_cast<std::uint16_t>(both >> 16)};
  }

  Elements<V, Variant::first_state_part + I, traits_of(F).dtype> elements_;
  float scale_;
  std::array<Halves, V.width / 2> rounded_;
};

/// Factor I of one matrix: that of the block's row, or those of its columns.
template <Variant V, int I>
class Factor {
  using R = typename Position<V>::R;
  using T = Working<V>;

  THALWEG_INLINE static auto fetch(const Position<V>& at, const Operand& operand) {
    if constexpr (I == 0) {
      return at.run.has_packet(0) ? in_global_memory(static_cast<const T*>(operand.data))[at.row] : T{};
    } else {
      return R{nullptr, at.column + R::lane() * R::packet, at.run.available}.template read<T>(operand);
    }
  }

 public:
  THALWEG_INLINE Factor(const Position<V>& at, const core::Job& job) : fetched_(fetch(at, job.state[I])) {}
  THALWEG_INLINE void arrange(const Position<V>& /*at*/) {}
  [[nodiscard]] THALWEG_INLINE Two<V> get(int j) const {
    if constexpr (I == 0) {
      return {fetched_, fetched_};
    } else {
      return {R::template get<T>(fetched_, 2 * j), R::template get<T>(fetched_, 2 * j + 1)};
    }
  }

 private:
  decltype(fetch(std::declval<Position<V>>(), Operand{})) fetched_;
};

template <Variant V, int I>
class StateCodec<V, I, Format::none> {
 public:
  THALWEG_INLINE StateCodec(const Position<V>& /*at*/, const core::Job& /*job*/) {}
  THALWEG_INLINE void arrange(const Position<V>& /*at*/) {}
  [[nodiscard]] THALWEG_INLINE Two<V> get(int /*j*/) const { return {}; }
  THALWEG_INLINE void set(int /*j*/, Two<V> /*values*/, Halves /*noise*/) {}
  THALWEG_INLINE void store(const Position<V>& /*at*/, const core::Job& /*job*/,
                            const core::Constants& /*constants*/) {}
};

/// The first or second state, which may be a factor.
template <Variant V, int I>
using StateOrFactor = std::conditional_t<V.by_row, Factor<V, I>, StateCodec<V, I>>;

}  // namespace thalweg::cuda
