#pragma once

// Copies state between formats, a block at a time.

#include "cpu/codec.hpp"
#include "cpu/tile.hpp"
#include "formats/version_1.hpp"

namespace thalweg::cpu::THALWEG_ISA {

template <class Codec>
THALWEG_INLINE void decode_block(const Operand& operand, const Tile& tile, float scale, double* values) {
  using Code = typename Codec::Code;
  if (formats::version_1::has(scale)) {
    read_as<Code>(operand, tile, values, [=](Code code) { return formats::version_1::decode(code, scale); });
    return;
  }
  std::array<Code, block_size> codes{};
  copy<Direction::in>(operand, tile, codes.data());
  for (int at = 0; at < block_size; at += width) {
    const auto floats =
        Codec::template decode<Lanes>(Lanes::load_bytes(&codes[at]), formats::Grid::of(scale));
    Plain<double, false>::store(values + at, from_floats<double>(floats));
  }
}

/// `values` is padded with zeros.
template <class Codec>
THALWEG_INLINE void encode_block(const Operand& operand, const Tile& tile, float* scale, const double* values,
                                 const core::Constants& constants) {
  std::array<typename Codec::Code, block_size> codes;
  NoiseLanes noise(constants.fine_noise, tile.first);
  Held held;
  for (int v = 0; v < vectors_per_block; ++v) {
    held[v] = formats::round_for_block<Lanes>(to_floats(Plain<double, false>::load(values + v * width)),
                                              noise.next());
  }
  BlockGroup group(block_size, block_size, 0);
  group.next();
  encode_group<Codec>(group, held, constants.code_noise[0].from(tile.first), codes.data(), scale);
  copy<Direction::out>(operand, tile, codes.data());
}

THALWEG_INLINE void decode(const core::Job& job, const Tile& tile, std::int64_t block, double* values) {
  const Operand& from = job.state[0];
  switch (job.formats[0]) {
    case Format::signed8:
      return decode_block<formats::SignedBlocks>(from, tile, job.scales[0][block], values);
    case Format::positive8:
      return decode_block<formats::PositiveBlocks>(from, tile, job.scales[0][block], values);
    case Format::remainder16:
      read_as<std::int16_t>(from, tile, values, [](std::int16_t x) { return x; });
      return;
    case Format::remainder8:
      read_as<std::int8_t>(from, tile, values, [](std::int8_t x) { return x * 256; });
      return;
    default:
      ::memmove(values, read(from, tile, values), tile.count * sizeof(double));
  }
}

THALWEG_INLINE void encode(const core::Job& job, const Tile& tile, std::int64_t block, double* values,
                           const core::Constants& constants) {
  const Operand& to = job.state[1];
  switch (job.formats[1]) {
    case Format::signed8:
      return encode_block<formats::SignedBlocks>(to, tile, job.scales[1] + block, values, constants);
    case Format::positive8:
      for (int i = 0; i < tile.count; ++i) {
        values[i] = ::fabs(values[i]);  // The codec would take the sign of −0 for a NaN's.
      }
      return encode_block<formats::PositiveBlocks>(to, tile, job.scales[1] + block, values, constants);
    case Format::remainder16:
      return write_as<std::int16_t>(to, tile, [=](int i) { return static_cast<std::int16_t>(values[i]); });
    case Format::remainder8:  // It stops short of half the weight's last place, which is the next weight's.
      return write_as<std::int8_t>(to, tile, [=](int i) {
        return static_cast<std::int8_t>(formats::smaller((static_cast<int>(values[i]) + 128) >> 8, 127));
      });
    default:
      return write(to, tile, values);
  }
}

inline void recode(const core::Job& job, const core::Constants& constants, const std::int64_t* geometry,
                   Range blocks) {
  for (std::int64_t block = blocks.begin; block < blocks.end; ++block) {
    const auto [first, column] = core::place_of(job.blocks, block);
    const Tile tile{
        geometry, first,
        static_cast<int>(formats::smaller<std::int64_t>(block_size, job.blocks.row_length - column))};
    std::array<double, block_size> values{};
    decode(job, tile, block, values.data());
    encode(job, tile, block, values.data(), constants);
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
