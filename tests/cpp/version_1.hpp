#pragma once

// What the tests and the fuzzer know of version 1 of the state file. The fixtures are never written again.

#include <string>
#include <vector>

#include "thalweg/thalweg.hpp"

namespace thalweg::test {

/// zlib's CRC-32, a bit at a time.
inline std::uint32_t plain_crc32(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) {
      crc = (crc & 1) != 0 ? (crc >> 1) ^ 0xedb88320U : crc >> 1;
    }
  }
  return ~crc;
}

/// Puts the right checksum in the last four bytes.
inline std::string repaired(std::string file) {
  file.resize(file.size() < 4 ? 0 : file.size() - 4);
  const std::uint32_t crc = plain_crc32(file);
  for (int shift = 0; shift < 32; shift += 8) {
    file += static_cast<char>(crc >> shift);
  }
  return file;
}

/// The run that tests/fixtures/optimizer-v1.thalweg holds, with its weights, after three steps.
struct SavedRun {
  std::vector<Rule> rules{Sgd{.lr = 0.1, .momentum = 0.9},
                          Nag{.lr = 0.1},
                          Adagrad{},
                          Rmsprop{.momentum = 0.5, .centered = true},
                          Adadelta{},
                          Adam{.amsgrad = true},
                          Adamax{},
                          Nadam{},
                          Radam{},
                          Lion{}};
  std::vector<double> weights = std::vector<double>(2 * rules.size(), 1);
  std::array<double, 2> grad{1, -2};
  Optimizer optimizer{rules[0], {.max_grad_norm = 10}};
  Average& swa = optimizer.follow(Swa{});
  Average& ema;

  explicit SavedRun(bool warmup = true) : ema(optimizer.follow(Ema{.decay = 0.5, .warmup = warmup})) {
    for (std::size_t i = 0; i < rules.size(); ++i) {
      optimizer.add(name_of(rules[i]), std::span(weights).subspan(2 * i, 2), std::span(grad),
                    i == 0 ? 0 : optimizer.add_group(rules[i]));
    }
  }

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      optimizer.step([] {});
    }
  }
};

}  // namespace thalweg::test
