#pragma once

// Sums of squares, linear combinations and Gram matrices, all in float64.

#include "cpu/gradient.hpp"

namespace thalweg::cpu::THALWEG_ISA {

/// `Count` sums, each kept in a fixed number of lanes, so that they vectorise and every instruction set adds
/// in one order. Initialise it with `{}`.
template <std::size_t Count, int Lanes>
class LaneSums {
 public:
  using Terms = std::array<double, Count>;

  /// Adds terms(i), for each i below `count`.
  template <class MakeTerms>
  THALWEG_INLINE void add(int count, const MakeTerms& terms) {
    auto sums = sums_;
    const auto add_to_lane = [&](int lane, int i) THALWEG_INLINE_LAMBDA {
      const Terms these = terms(i);
      for (std::size_t k = 0; k < Count; ++k) {
        sums[k][lane] += these[k];
      }
    };
    int i = 0;
    for (; i + Lanes <= count; i += Lanes) {
      THALWEG_INDEPENDENT_ITERATIONS
      for (int lane = 0; lane < Lanes; ++lane) {
        add_to_lane(lane, i + lane);
      }
    }
    for (; i < count; ++i) {
      add_to_lane(0, i);
    }
    sums_ = sums;
  }

  [[nodiscard]] THALWEG_INLINE double total(std::size_t k) const {
    double total = 0;
    for (const double sum : sums_[k]) {
      total += sum;
    }
    return total;
  }

 private:
  std::array<std::array<double, Lanes>, Count> sums_;
};

/// Calls visit(values) with a tile as float64 if it is stored so, and otherwise as float32, which is exact.
template <class Visit>
THALWEG_INLINE void with_values(const Operand& operand, const Tile& tile, const Visit& visit) {
  if (operand.dtype == DType::float64) {
    Buffer<double> buffer;
    visit(read(operand, tile, buffer.data()));
  } else {
    Buffer<float> buffer;
    visit(read(operand, tile, buffer.data()));
  }
}

template <class T>
THALWEG_INLINE double sum_squares_as(const core::Job& job, const std::int64_t* geometry, Range elements) {
  LaneSums<1, 32> sum{};
  Buffer<T> buffer;
  for_each_tile(geometry, elements, [&](const Tile& tile) {
    sum.add(tile.count, [values = read_gradient(job, tile, buffer.data())](int i) THALWEG_INLINE_LAMBDA {
      const double value = values[i];
      return std::array{value * value};
    });
  });
  return sum.total(0);
}

/// A transposed gradient with no gaps is summed in the order of memory.
inline double sum_squares(const core::Job& given, const std::int64_t* geometry, Range elements) {
  core::Job job = given;
  if (const std::int64_t length = core::transposed_row(job.grad, geometry);
      length > 0 && geometry[job.grad.geometry + 2] * length == size_of(job)) {
    job.grad.geometry = Operand::flat;
  }
  return job.grad.dtype == DType::float64 ? sum_squares_as<double>(job, geometry, elements)
                                          : sum_squares_as<float>(job, geometry, elements);
}

inline void combine(const Operand* operands, const double* coefficients, int inputs,
                    formats::DitherNoise dither, const std::int64_t* geometry, Range elements) {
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
    if (!dither.present) {
      write(operands[0], tile, sums);
    } else if (const std::int64_t first = tile.first; operands[0].dtype == DType::bfloat16) {
      write_as<std::uint16_t>(operands[0], tile, [=](int i) {
        return formats::nearest<formats::Bf16>(sums[i], dither.at(first + i));
      });
    } else {
      write_as<std::uint16_t>(operands[0], tile, [=](int i) {
        return formats::nearest<formats::Fp16>(sums[i], dither.at(first + i));
      });
    }
  });
}

inline void gram(const Operand* operands, int points, const std::int64_t* geometry, Range elements,
                 double* out) {
  std::array<Buffer<double>, 3> buffers;
  std::array<LaneSums<gram_columns, 16>, Engine::max_gram_points> sums;
  for (int p = 0; p < points; ++p) {
    sums[p] = {};
  }
  for_each_tile(geometry, elements, [&](const Tile& tile) {
    const int count = tile.count;
    const double* origin = read(operands[0], tile, buffers[2].data());
    double* const u = buffers[0].data();
    double* const v = buffers[1].data();
    for (int p = 0; p < 2; ++p) {
      with_values(operands[formats::smaller(p + 1, points)], tile,
                  [=, difference = p == 0 ? u : v](const auto* values) {
                    THALWEG_INDEPENDENT_ITERATIONS
                    for (int i = 0; i < count; ++i) {
                      difference[i] = static_cast<double>(values[i]) - origin[i];
                    }
                  });
    }
    for (int p = 0; p < points; ++p) {
      with_values(operands[p + 1], tile, [&](const auto* values) {
        sums[p].add(count, [=](int i) THALWEG_INLINE_LAMBDA {
          const double d = static_cast<double>(values[i]) - origin[i];
          return std::array{d * u[i], d * v[i], d * d};
        });
      });
    }
  });
  for (int i = 0; i < points * gram_columns; ++i) {
    out[i] = sums[i / gram_columns].total(i % gram_columns);
  }
}

}  // namespace thalweg::cpu::THALWEG_ISA
