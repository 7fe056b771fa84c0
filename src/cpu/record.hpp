#pragma once

// A step that also sums squares. The weights are read before and after each short stretch, while that is in
// the cache, so the passes themselves know nothing of it.

#include "cpu/reduction.hpp"
#include "cpu/step.hpp"

namespace thalweg::cpu::THALWEG_ISA {

template <class T>
void record_as(const core::Job& job, const core::Constants& constants, const core::Tables& tables,
               Range blocks, double* squares) {
  constexpr std::int64_t stretch = BlockGroup::most;
  std::array<T, stretch * block_size> before;
  Buffer<T> buffer;
  std::array<double, 1> gradient{};
  std::array<double, 2> weights{};
  for (std::int64_t block = blocks.begin; block < blocks.end; block += stretch) {
    const Range own{block, formats::smaller(block + stretch, blocks.end)};
    const Range elements{core::place_of(job.blocks, own.begin).first,
                         formats::smaller(core::place_of(job.blocks, own.end).first, size_of(job))};
    for_each_tile(tables.geometry, elements, [&](const Tile& tile) {
      ::memcpy(&before[tile.first - elements.begin], read_weights(job, tile, buffer.data()),
               tile.count * sizeof(T));
      const T* g = read_gradient(job, tile, buffer.data());
      add_terms<T>(gradient, tile.count,
                   [=](int i) THALWEG_INLINE_LAMBDA { return std::array{g[i] * g[i]}; });
    });
    if (!tables.decision->skip) {
      step(job, constants, tables, own);
    }
    for_each_tile(tables.geometry, elements, [&](const Tile& tile) {
      const T* old = &before[tile.first - elements.begin];
      const T* now = read_weights(job, tile, buffer.data());
      add_terms<T>(weights, tile.count, [=](int i) THALWEG_INLINE_LAMBDA {
        return std::array{(now[i] - old[i]) * (now[i] - old[i]), now[i] * now[i]};
      });
    });
  }
  squares[0] = gradient[0];
  squares[1] = weights[0];
  squares[2] = weights[1];
}

inline void record(const core::Job& job, const core::Constants& constants, const core::Tables& tables,
                   Range blocks, double* squares) {
  job.weight.dtype == DType::float64 ? record_as<double>(job, constants, tables, blocks, squares)
                                     : record_as<float>(job, constants, tables, blocks, squares);
}

}  // namespace thalweg::cpu::THALWEG_ISA
