#pragma once

// Encodes 8-bit blocks a group at a time. For one block, finding the extremes across a vector's lanes and
// fitting a grid take a long chain of instructions. In a group, each block has a lane of that work.

#include "cpu/lanes.hpp"
#include "formats/blocks.hpp"
#include "formats/noise.hpp"
#include "thalweg/format.hpp"

namespace thalweg::cpu::THALWEG_ISA {

using Halves = Lanes::Halves;
inline constexpr int width = Lanes::width;
inline constexpr int vectors_per_block = block_size / width;

/// Gives the noise of one vector of elements after another.
class NoiseLanes {
 public:
  THALWEG_INLINE NoiseLanes(formats::Noise noise, std::int64_t first)
      : next_(Lanes::halves(noise.at(first)) + Lanes::halves(noise.slope) * Lanes::positions()),
        advance_(Lanes::halves(width * noise.slope)),
        slope_(noise.slope) {}

  THALWEG_INLINE Halves next() {
    const Halves now = next_;
    next_ += advance_;
    return now;
  }

  THALWEG_INLINE void go_back(int elements) { next_ -= Lanes::halves(elements * slope_); }

 private:
  Halves next_;
  Halves advance_;
  int slope_;
};

/// Some blocks that follow one another, as `next` moves through a run.
class BlockGroup {
 public:
  static constexpr int most = 16;

  /// The run's length, its rows' length and its first column, each in elements that fill whole vectors.
  THALWEG_INLINE BlockGroup(std::int64_t count, std::int64_t row_length, std::int64_t column, int padding = 0)
      : padding_(padding),
        count_(count / width),
        row_length_(row_length / width),
        left_in_row_((row_length - column) / width) {}

  [[gnu::noinline]] bool next() {
    at = end_ * width;
    first = at - rows_ * padding_;
    vectors = {};
    padded_ = 0;
    int b = 0;
    for (; b < most && end_ < count_; ++b) {
      vectors[b] = static_cast<int>(formats::smaller<std::int64_t>(vectors_per_block, left_in_row_));
      end_ += vectors[b];
      left_in_row_ -= vectors[b];
      if (left_in_row_ == 0) {
        left_in_row_ = row_length_;
        padded_ |= (padding_ > 0 ? 1U : 0U) << b;
        ++rows_;
      }
    }
    blocks = b;
    return b > 0;
  }

  /// After a block. An element's noise follows its place in the tensor, which padding has none in. Returns
  /// whether the block ended a padded row.
  THALWEG_INLINE bool skip_padding(int block, NoiseLanes& noise) const {
    if ((padded_ >> block & 1) != 0) [[unlikely]] {
      noise.go_back(padding_);
      return true;
    }
    return false;
  }

  std::int64_t at = 0;     ///< The first element's place in the run.
  std::int64_t first = 0;  ///< Likewise, with no padding counted.
  int blocks = 0;
  std::array<int, most> vectors{};  ///< In each block, and 0 past the last.

 private:
  int padding_;
  unsigned padded_ = 0;  ///< A bit for each block that ends in padding.
  std::int64_t rows_ = 0;
  std::int64_t count_;  ///< This and the rest count vectors.
  std::int64_t row_length_;
  std::int64_t left_in_row_;
  std::int64_t end_ = 0;
};

/// A group's values, as `round_for_block` gives them.
using Held = std::array<Halves, std::size_t{BlockGroup::most} * vectors_per_block>;

/// Sets the scales of eight blocks from `first` on, and returns the end of their values.
template <class Codec>
THALWEG_INLINE const Halves* fit_eight(const BlockGroup& group, int first, const Halves* held,
                                       float* scales) {
  std::array<Halves, 8> largest;
  std::array<Halves, 8> smallest;
#pragma GCC unroll 1
  for (int b = 0; b < 8; ++b) {
    formats::Extremes<Lanes, Codec> extremes;
    const int vectors = group.vectors[first + b];
    for (int v = 0; v < vectors_per_block && v < vectors; ++v) {
      extremes.add(Codec::magnitude(held[v]));
    }
    held += vectors;
    largest[b] = extremes.under_largest;
    smallest[b] = extremes.under_smallest;
  }
  const auto under_largest = Lanes::least_of_each(largest);
  const auto under_smallest = Lanes::least_of_each(smallest);
#pragma GCC unroll 1  // Unrolled, it would not be vectorised.
  for (int b = 0; b < 8; ++b) {
    scales[b] = formats::fit<Codec>({under_largest[b], under_smallest[b]}).scale();
  }
  return held;
}

/// It is not inlined, so that all passes share it and it takes none of their registers.
template <class Codec>
[[gnu::noinline]] void encode_group(const BlockGroup& group, const Held& held, formats::Noise first_noise,
                                    typename Codec::Code* codes, float* scales) {
  std::array<float, BlockGroup::most> fitted;
  const Halves* from = held.data();
  for (int b = 0; b < group.blocks; b += 8) {
    from = fit_eight<Codec>(group, b, from, &fitted[b]);
  }
  NoiseLanes noise(first_noise, 0);
  from = held.data();
  for (int b = 0, blocks = group.blocks; b < blocks; ++b) {
    scales[b] = fitted[b];
    const formats::Grid grid = formats::Grid::of(fitted[b]);
    const int vectors = group.vectors[b];
    for (int v = 0; v < vectors_per_block && v < vectors; ++v) {
      Lanes::store_bytes(codes + v * width, Codec::template encode<Lanes>(from[v], grid, noise.next()));
    }
    group.skip_padding(b, noise);
    from += vectors;
    codes += vectors * width;
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
