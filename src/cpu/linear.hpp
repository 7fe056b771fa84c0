#pragma once

// Sums of squares, linear combinations and Gram matrices, all in float64. Part of kernels.cpp.

#include "cpu/codec.hpp"

namespace thalweg::cpu::THALWEG_ISA {

/// A sum kept in a fixed number of lanes, so that it vectorises and every instruction set adds in one order.
/// Initialise it with `{}`.
class LaneSum {
 public:
  template <class T>
  THALWEG_INLINE void add_products(const T* a, const T* b, int count) {
    std::array<double, lanes> sums = sums_;
    int i = 0;
    for (; i + lanes <= count; i += lanes) {
      THALWEG_INDEPENDENT_ITERATIONS
      for (int lane = 0; lane < lanes; ++lane) {
        sums[lane] += static_cast<double>(a[i + lane]) * static_cast<double>(b[i + lane]);
      }
    }
    sums_ = sums;
    for (; i < count; ++i) {
      tail_ += static_cast<double>(a[i]) * static_cast<double>(b[i]);
    }
  }

  [[nodiscard]] THALWEG_INLINE double total() const {
    double total = tail_;
    for (const double sum : sums_) {
      total += sum;
    }
    return total;
  }

 private:
  static constexpr int lanes = 32;
  std::array<double, lanes> sums_;
  double tail_;
};

/// Calls visit(values) with a tile as float64 if it is stored so, and otherwise as float32, which is exact.
template <class Visit>
THALWEG_INLINE void with_values(const Operand& operand, const Tile& tile, const Visit& visit) {
  if (operand.dtype == DType::float64) {
    Buffer<double> buffer;
    visit(load(operand, tile, buffer.data()));
  } else {
    Buffer<float> buffer;
    visit(load(operand, tile, buffer.data()));
  }
}

inline double sum_squares(const Operand& operand, const std::int64_t* geometry, Range elements) {
  LaneSum sum{};
  for_each_tile(geometry, elements, [&](const Tile& tile) {
    with_values(operand, tile, [&](const auto* values) { sum.add_products(values, values, tile.count); });
  });
  return sum.total();
}

inline void combine(const Operand* operands, const double* coefficients, int inputs,
                    const std::int64_t* geometry, Range elements) {
  Buffer<double> buffer;
  double* const sums = buffer.data();
  for_each_tile(geometry, elements, [&](const Tile& tile) {
    const int count = tile.count;
    for (int i = 0; i < count; ++i) {
      sums[i] = -0.0;  // Adding to +0 would lose the sign of a negative zero.
    }
    for (int k = 0; k < inputs; ++k) {
      with_values(operands[k + 1], tile, [=, coefficient = coefficients[k]](const auto* values) {
        THALWEG_INDEPENDENT_ITERATIONS
        for (int i = 0; i < count; ++i) {
          sums[i] += coefficient * static_cast<double>(values[i]);
        }
      });
    }
    store(operands[0], tile, sums);
  });
}

inline void gram(const Operand* operands, int points, const std::int64_t* geometry, Range elements,
                 double* out) {
  Buffer<double> origin_buffer;
  std::array<Buffer<double>, Engine::max_gram_points> differences;
  std::array<LaneSum, Engine::max_gram_points*(Engine::max_gram_points + 1) / 2> sums;  // The lower triangle.
  const auto entry = [](int p, int q) { return p * (p + 1) / 2 + q; };
  for (int i = 0; i < entry(points, 0); ++i) {
    sums[i] = {};
  }
  for_each_tile(geometry, elements, [&](const Tile& tile) {
    const int count = tile.count;
    const double* origin = load(operands[0], tile, origin_buffer.data());
    for (int p = 0; p < points; ++p) {
      double* difference = differences[p].data();
      with_values(operands[p + 1], tile, [=](const auto* values) {
        THALWEG_INDEPENDENT_ITERATIONS
        for (int i = 0; i < count; ++i) {
          difference[i] = static_cast<double>(values[i]) - origin[i];
        }
      });
      for (int q = 0; q <= p; ++q) {
        sums[entry(p, q)].add_products(difference, differences[q].data(), count);
      }
    }
  });
  for (int p = 0; p < points; ++p) {
    for (int q = 0; q <= p; ++q) {
      out[q * points + p] = out[p * points + q] = sums[entry(p, q)].total();
    }
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
