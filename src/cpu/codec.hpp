#pragma once

// Moves `Lanes::width` elements at a time between a storage format and registers.
//
// A codec is made for one `Run`, and visits its elements in order: `load`, then `store`. A blocked state is
// also told when each block opens, and writes only when a group of them closes.

#include "cpu/block_group.hpp"
#include "cpu/loops.hpp"

namespace thalweg::cpu::THALWEG_ISA {

template <class T>
using Values = std::array<Vector<T>, width * sizeof(T) / vector_bytes>;

/// The address is an integer, since it may lie past a tensor's end.
THALWEG_INLINE void prefetch_bytes(std::uintptr_t address, std::size_t bytes) {
  for (std::size_t line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line));  // NOLINT(performance-no-int-to-ptr)
  }
}

/// The processor's own prefetching stops at each page, and cannot keep up with six streams.
template <class Stored>
THALWEG_INLINE void prefetch(const Stored* elements, std::int64_t at) {
  constexpr std::uintptr_t distance = 768;  // In bytes. At 4,096, plain SGD is up to 10% slower.
  prefetch_bytes(reinterpret_cast<std::uintptr_t>(elements) + at * sizeof(Stored) + distance,
                 width * sizeof(Stored));
}

/// Plain numbers. With `Interleaved`, floats are held in the order of `Lanes`' parts, as decoded ones are.
template <class T, bool Interleaved>
struct Plain {
  static constexpr bool reorders = Interleaved && std::is_same_v<T, float>;

  THALWEG_INLINE static Values<T> load(const T* from) {
    Values<T> values;
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = THALWEG_ISA::load<Vector<T>>(from + i * vector_bytes / sizeof(T));
    }
    if constexpr (reorders) {
      return Lanes::interleaved(values);
    }
    return values;
  }
  THALWEG_INLINE static void store(T* to, Values<T> values) {
    if constexpr (reorders) {
      values = Lanes::gathered(values);
    }
    for (std::size_t i = 0; i < values.size(); ++i) {
      THALWEG_ISA::store(to + i * vector_bytes / sizeof(T), values[i]);
    }
  }
};

/// The narrow formats decode to floats, and encode from them. Doubles are always in the order of memory.
template <class T>
THALWEG_INLINE Values<T> from_floats(Values<float> floats) {
  if constexpr (std::is_same_v<T, float>) {
    return floats;
  } else {
    const auto pieces = same_bits<std::array<Vector<float, vector_bytes / 2>, 4>>(Lanes::gathered(floats));
    Values<T> values;
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = __builtin_convertvector(pieces[i], Vector<T>);
    }
    return values;
  }
}

THALWEG_INLINE Values<float> to_floats(Values<float> values) { return values; }
THALWEG_INLINE Values<float> to_floats(Values<double> values) {
  using Piece = Vector<float, vector_bytes / 2>;
  std::array<Piece, 4> pieces;
  for (std::size_t i = 0; i < values.size(); ++i) {
    pieces[i] = __builtin_convertvector(values[i], Piece);
  }
  return Lanes::interleaved(same_bits<Values<float>>(pieces));
}

inline constexpr std::size_t max_streams = 3 + max_states + max_averages;

/// While copies of short rows are stepped, it prefetches the rows that will be copied next.
class NextRows {
 public:
  THALWEG_INLINE void clear() { count_ = 0; }
  THALWEG_INLINE void add(const void* first, std::int64_t row_bytes) {
    tensors_[count_++] = {reinterpret_cast<std::uintptr_t>(first), static_cast<std::uintptr_t>(row_bytes)};
  }

  THALWEG_INLINE void prefetch_one() {
#pragma GCC unroll 1
    for (int t = 0; t < count_; ++t) {
      prefetch_bytes(tensors_[t].row, tensors_[t].bytes);
      tensors_[t].row += tensors_[t].bytes;
    }
  }

 private:
  struct Tensor {
    std::uintptr_t row, bytes;
  };

  int count_ = 0;
  std::array<Tensor, max_streams> tensors_;
};

/// Elements that lie one after another in memory, in whole vectors.
struct Run {
  struct Sample {
    void* average;
    double share;
  };

  std::int64_t first;  ///< The first element's place in its job.
  std::int64_t count;
  std::int64_t column;  ///< This and the next say where blocks end.
  std::int64_t row_length;
  int padding;  ///< The elements at the end of each row that are not the tensor's.
  void* weight;
  void* grad;
  void* remainder;
  std::array<void*, max_states> state;
  std::array<float*, max_states> scales;
  /// Where to prefetch for the weight and the gradient, which differs if those are copies.
  const void* weight_ahead;
  const void* grad_ahead;
  mutable NextRows next_rows;
  bool wide_grad;  ///< The gradient is in the working dtype, and not the weight's.
  int sample_count;
  std::array<Sample, max_averages> samples;
};

using Pass = void (*)(const Run&, const core::Constants&);

/// The loop for a job with such weights. pass.hpp defines it, and each dtype has a file of its own in loops/.
template <DType Weight>
Pass pass_for(const core::Job& job);

/// float32 or float64 weights, and their gradients.
template <class T, bool Interleaved>
class PlainWeights {
 public:
  using Value = T;
  static constexpr bool interleaved = Interleaved;
  static constexpr bool lags = false;

  THALWEG_INLINE PlainWeights(const Run& run, const core::Constants& /*constants*/)
      : weights_(static_cast<T*>(run.weight)),
        grads_(static_cast<const T*>(run.grad)),
        weights_ahead_(static_cast<const T*>(run.weight_ahead)),
        grads_ahead_(static_cast<const T*>(run.grad_ahead)) {}

  [[nodiscard]] THALWEG_INLINE Values<T> load(std::int64_t at) const {
    prefetch(weights_ahead_, at);
    return Plain<T, Interleaved>::load(weights_ + at);
  }
  [[nodiscard]] THALWEG_INLINE Values<T> gradient(std::int64_t at, bool /*wide*/) const {
    prefetch(grads_ahead_, at);
    return Plain<T, Interleaved>::load(grads_ + at);
  }
  THALWEG_INLINE void store(std::int64_t at, Values<T> values, Halves /*noise*/) {
    Plain<T, Interleaved>::store(weights_ + at, values);
  }

 private:
  T* weights_;
  const T* grads_;
  const T* weights_ahead_;
  const T* grads_ahead_;
};

/// 16-bit weights, their remainders and their gradients. With no remainders, they are rounded stochastically.
/// That is a branch and not another loop, since the loops are most of the build's time.
template <class Half, class Remainder>
class SplitWeights {
 public:
  using Value = float;
  static constexpr bool interleaved = true;
  /// Whether a pass stores each vector one turn late, so that encoding does not wait for a division.
  static constexpr bool lags = vector_bytes == 32;

  THALWEG_INLINE SplitWeights(const Run& run, const core::Constants&)
      : weights_(static_cast<std::uint16_t*>(run.weight)),
        remainders_(static_cast<Remainder*>(run.remainder)),
        grads_(run.grad),
        weights_ahead_(static_cast<const std::uint16_t*>(run.weight_ahead)),
        grads_ahead_(run.grad_ahead) {}

  [[nodiscard]] THALWEG_INLINE Values<float> load(std::int64_t at) const {
    prefetch(weights_ahead_, at);
    const auto weights = THALWEG_ISA::load<Halves>(weights_ + at);
    if (remainders_ == nullptr) {
      return formats::widen<Half, Lanes>(weights);
    }
    prefetch(remainders_, at);
    if constexpr (sizeof(Remainder) == 1) {
      return formats::join<Half, Lanes>({weights, Lanes::load_high_bytes(remainders_ + at)});
    } else {
      return formats::join<Half, Lanes>({weights, THALWEG_ISA::load<Halves>(remainders_ + at)});
    }
  }

  [[nodiscard]] THALWEG_INLINE Values<float> gradient(std::int64_t at, bool wide) const {
    if (wide) [[unlikely]] {
      prefetch(static_cast<const float*>(grads_ahead_), at);
      return Plain<float, true>::load(static_cast<const float*>(grads_) + at);
    }
    prefetch(static_cast<const std::uint16_t*>(grads_ahead_), at);
    return formats::widen<Half, Lanes>(
        THALWEG_ISA::load<Halves>(static_cast<const std::uint16_t*>(grads_) + at));
  }

  THALWEG_INLINE void store(std::int64_t at, Values<float> values, Halves noise) {
    if (remainders_ == nullptr) {
      THALWEG_ISA::store(weights_ + at, formats::round_stochastically<Lanes, Half>(values, noise));
      return;
    }
    const auto [weights, remainders] = formats::split<Half, Remainder, Lanes>(values, noise);
    THALWEG_ISA::store(weights_ + at, weights);
    if constexpr (sizeof(Remainder) == 1) {
      Lanes::store_high_bytes(remainders_ + at, remainders);
    } else {
      THALWEG_ISA::store(remainders_ + at, remainders);
    }
  }

 private:
  std::uint16_t* weights_;
  Remainder* remainders_;
  const void* grads_;
  const std::uint16_t* weights_ahead_;
  const void* grads_ahead_;
};

/// A state that the options leave unused, and the base of those that have no blocks.
template <class T>
struct NoState {
  THALWEG_INLINE NoState(const Run& /*run*/, const core::Constants& /*constants*/, int /*state*/,
                         Held& /*held*/) {}
  THALWEG_INLINE static void open(int /*block*/) {}
  [[nodiscard]] THALWEG_INLINE static Values<T> load(std::int64_t /*at*/) { return {}; }
  THALWEG_INLINE static void store(std::int64_t /*at*/, int /*vector*/, Values<T> /*values*/,
                                   Halves /*noise*/) {}
  THALWEG_INLINE static void close(const BlockGroup& /*group*/) {}
};

template <class T, bool Interleaved>
class PlainState : public NoState<T> {
 public:
  THALWEG_INLINE PlainState(const Run& run, const core::Constants& constants, int state, Held& held)
      : NoState<T>(run, constants, state, held), elements_(static_cast<T*>(run.state[state])) {}

  [[nodiscard]] THALWEG_INLINE Values<T> load(std::int64_t at) const {
    prefetch(elements_, at);
    return Plain<T, Interleaved>::load(elements_ + at);
  }
  THALWEG_INLINE void store(std::int64_t at, int /*vector*/, Values<T> values, Halves /*noise*/) {
    Plain<T, Interleaved>::store(elements_ + at, values);
  }

 private:
  T* elements_;
};

template <class T>
class Bf16State : public NoState<T> {
 public:
  THALWEG_INLINE Bf16State(const Run& run, const core::Constants& constants, int state, Held& held)
      : NoState<T>(run, constants, state, held), elements_(static_cast<std::uint16_t*>(run.state[state])) {}

  [[nodiscard]] THALWEG_INLINE Values<T> load(std::int64_t at) const {
    prefetch(elements_, at);
    return from_floats<T>(formats::widen<formats::Bf16, Lanes>(THALWEG_ISA::load<Halves>(elements_ + at)));
  }
  THALWEG_INLINE void store(std::int64_t at, int /*vector*/, Values<T> values, Halves noise) {
    THALWEG_ISA::store(elements_ + at, formats::round_stochastically<Lanes>(to_floats(values), noise));
  }

 private:
  std::uint16_t* elements_;
};

/// A block is kept as bfloat16 until its scale is known.
template <class T, class Codec, bool Writes = true>
class BlockedState {
 public:
  THALWEG_INLINE BlockedState(const Run& run, const core::Constants& constants, int state, Held& held)
      : codes_(static_cast<typename Codec::Code*>(run.state[state])),
        scales_(run.scales[state]),
        noise_(constants.code_noise[state].from(run.first)),
        held_(held) {}

  /// `block` and `vector` count from the start of the group.
  THALWEG_INLINE void open(int block) { grid_ = formats::Grid::of(scales_[block]); }

  [[nodiscard]] THALWEG_INLINE Values<T> load(std::int64_t at) const {
    prefetch(codes_, at);
    return from_floats<T>(Codec::template decode<Lanes>(Lanes::load_bytes(codes_ + at), grid_));
  }

  THALWEG_INLINE void store(std::int64_t /*at*/, int vector, Values<T> values, Halves noise) {
    held_[vector] = formats::round_for_block<Lanes>(to_floats(values), noise);
  }

  THALWEG_INLINE void close(const BlockGroup& group) {
    if constexpr (Writes) {
      encode_group<Codec>(group, held_, noise_.from(group.first), codes_ + group.at, scales_);
    }
    scales_ += group.blocks;
  }

 private:
  typename Codec::Code* codes_;
  float* scales_;
  formats::Noise noise_;
  formats::Grid grid_{};
  Held& held_;
};

template <Format F, class T, bool Interleaved>
using StateCodec = std::conditional_t<
    F == Format::none, NoState<T>,
    std::conditional_t<F == Format::bfloat16, Bf16State<T>,
                       std::conditional_t<traits_of(F).blocked, BlockedState<T, formats::BlocksOf<F>>,
                                          PlainState<T, Interleaved>>>>;

template <DType Weight, bool Quantized, bool Interleaved>
using WeightsOf = std::conditional_t<
    is_16_bit_float(Weight),
    SplitWeights<std::conditional_t<Weight == DType::bfloat16, formats::Bf16, formats::Fp16>,
                 std::conditional_t<Quantized, std::int8_t, std::int16_t>>,
    PlainWeights<std::conditional_t<Weight == DType::float64, double, float>, Interleaved>>;

/// Calls step(at, vector) over a run whose states include blocked ones.
template <class Step, class... States>
THALWEG_INLINE void for_each_in_blocks(const Run& run, const Step& step, NoiseLanes& noises,
                                       States&... states) {
  for (BlockGroup group(run.count, run.row_length, run.column, run.padding); group.next();) {
    std::int64_t at = group.at;
    for (int block = 0, vector = 0; block < group.blocks; ++block) {
      (states.open(block), ...);
#pragma GCC unroll 1
      for (const int end = vector + group.vectors[block]; vector < end; ++vector, at += width) {
        step(at, vector);
      }
      if (group.skip_padding(block, noises)) [[unlikely]] {
        run.next_rows.prefetch_one();
      }
    }
    (states.close(group), ...);
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
