#pragma once

// Channels-last filters, whose memory is (tap, channel) where storage blocks run (channel, tap). A block's
// threads take neighbouring channels of one tap at a time, and then swap elements through shared memory.

#include "cuda/device/run.hpp"

namespace thalweg::cuda {

/// One thread's part in that, for runs of type R and elements of at most `Bytes`. All of a warp must call.
template <class R, int Taps, int Bytes>
class Transpose {
  static constexpr int lanes = R::lanes;
  /// The most channels that a block touches, rounded up so that they and the lanes divide evenly.
  static constexpr int span = [] {
    const int touched = block_size % Taps == 0 ? block_size / Taps : (block_size + 2 * (Taps - 1)) / Taps;
    int rounded = 1;
    while (rounded < touched) {
      rounded += rounded < lanes ? rounded : lanes;
    }
    return rounded;
  }();
  static constexpr int slots = (span * Taps + lanes - 1) / lanes;
  static constexpr int margin = (Taps + 15) / 16 * 16;  ///< The first channel starts before the block does.
  static constexpr int room = margin + (span * Taps + 15) / 16 * 16;

 public:
  template <class S>
  using Fetched = std::array<S, slots>;

  /// For the block of `count` elements that starts at `column` of this filter.
  THALWEG_INLINE Transpose(const Layout& layout, unsigned filter, unsigned column, int count)
      : layout_(layout),
        position_(R::lane() % span * Taps + own_tap() - static_cast<int>(column % Taps)),
        count_(count) {
    const unsigned channel = formats::smaller(column / Taps + R::lane() % span, layout.channels - 1);
    offset_ = std::int64_t{filter} * layout.filter_stride + (channel + own_tap() * layout.channels);
    more_channels_ = layout.channels - 1 - channel;
  }

  /// It costs less to read some elements that are not in the block, and drop them, than to test each.
  template <class S>
  [[nodiscard]] THALWEG_INLINE Fetched<S> fetch(const Operand& operand) const {
    return R::template each<slots>([&](int s) { return exists(s) ? *address<S>(operand, s) : S{}; });
  }

  template <class S>
  [[nodiscard]] THALWEG_INLINE typename R::template Raw<S> arrange(const Fetched<S>& fetched) const {
    __syncwarp();
    THALWEG_UNROLL
    for (int s = 0; s < slots; ++s) {
      if (exists(s)) {
        block<S>()[position(s)] = fetched[s];
      }
    }
    __syncwarp();
    typename R::template Raw<S> raw;
    THALWEG_UNROLL
    for (int p = 0; p < R::packets; ++p) {
      raw[p] = packet<S>(p);
    }
    return raw;
  }

  template <class S>
  THALWEG_INLINE void write(const Operand& operand, const typename R::template Raw<S>& raw) const {
    __syncwarp();
    THALWEG_UNROLL
    for (int p = 0; p < R::packets; ++p) {
      packet<S>(p) = raw[p];
    }
    __syncwarp();
    const auto to = R::template each<slots>([&](int s) { return address<S>(operand, s); });
    THALWEG_UNROLL
    for (int s = 0; s < slots; ++s) {
      if (is_in_block(s)) {
        *to[s] = block<S>()[position(s)];
      }
    }
  }

 private:
  // A slot's tap and channel are each a constant and a term of the thread's own.
  THALWEG_INLINE static int own_tap() { return R::lane() / span; }
  THALWEG_INLINE static constexpr int tap(int s) { return s * lanes / span; }
  THALWEG_INLINE static constexpr int channel(int s) { return s * lanes % span; }

  THALWEG_INLINE static bool exists(int s) {
    return (s + 1) * lanes <= span * Taps || own_tap() + tap(s) < Taps;
  }
  [[nodiscard]] THALWEG_INLINE int position(int s) const { return position_ + channel(s) * Taps + tap(s); }
  [[nodiscard]] THALWEG_INLINE bool is_in_block(int s) const {
    return exists(s) && static_cast<unsigned>(position(s)) < static_cast<unsigned>(count_);
  }

  template <class S>
  [[nodiscard]] THALWEG_INLINE S* address(const Operand& operand, int s) const {
    S* first_slot = static_cast<S*>(operand.data) + offset_;
    asm("" : "+l"(first_slot));  // Or the compiler would do each slot's sum in 64 bits.
    return in_global_memory(first_slot) +
           (formats::smaller<unsigned>(channel(s), more_channels_) + tap(s) * layout_.channels);
  }

  THALWEG_INLINE static Piece* buffer() {
    __shared__ std::array<std::array<Piece, room * Bytes / sizeof(Piece)>, threads_per_block / lanes> buffers;
    return &buffers[threadIdx.x / lanes][0];
  }
  template <class S>
  THALWEG_INLINE static S* block() {
    return reinterpret_cast<S*>(buffer()) + margin;
  }
  template <class S>
  THALWEG_INLINE static Packet<S, R::packet>& packet(int p) {
    return reinterpret_cast<Packet<S, R::packet>*>(block<S>())[p * lanes + R::lane()];
  }

  const Layout&
      layout_;  ///< Read afresh for the stores, so that no addresses are kept in registers till then.
  std::int64_t offset_;     ///< Of the first slot.
  unsigned more_channels_;  ///< In the filter, after the first slot's.
  int position_;            ///< Of the first slot's element, in the block.
  int count_;
};

}  // namespace thalweg::cuda
