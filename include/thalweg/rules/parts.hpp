#pragma once

// What rules are written with. A rule is a struct of options with four more members:
//
//   name             for messages
//   options(visit)   each option's name and allowed range
//   state()          the tensors that it keeps for each parameter
//   at<T>(counters)  one step's coefficients, worked out in double. The result is called as (weight,
//   gradient,
//                    state...), after clipping and weight decay, on values of a type V: one T on a GPU, and
//                    a SIMD vector of them on the CPU.
//
// If its options change which state it keeps, `forms()` lists one example of each choice.

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "thalweg/inline.hpp"

namespace thalweg::rules {

/// The values that an option may take. NaN is in no range.
struct Range {
  double low;
  double high;
  bool includes_high;

  [[nodiscard]] constexpr bool contains(double value) const {
    return value >= low && (includes_high ? value <= high : value < high);
  }
};

inline constexpr Range finite{std::numeric_limits<double>::lowest(), std::numeric_limits<double>::max(),
                              true};
inline constexpr Range non_negative{0, finite.high, true};
inline constexpr Range below_one{0, 1, false};
inline constexpr Range up_to_one{0, 1, true};

/// The narrowest storage that can carry a state, which `state_bits = 8` selects.
enum class Narrowest : std::uint8_t {
  unused,     ///< These options keep no such state: the element update must ignore the value it is given.
  signed8,    ///< A decaying mean.
  positive8,  ///< A decaying mean of squares.
  bits16,     ///< A sum or a running maximum, in which 8-bit rounding noise would pile up.
  bits32,     ///< A term of a difference that nearly cancels.
};

struct State {
  const char* name = nullptr;
  Narrowest narrowest = Narrowest::unused;
  double initial = 0;
};

/// A parameter's own scalars.
struct Counters {
  double step;     ///< This step's number, from 1.
  double product;  ///< A running product, from 1, kept for a rule that has a `product_name`.
};

/// What operators cannot do on a SIMD vector. The CPU back end defines it for its own.
template <class V>
struct VectorMath;

/// x in every lane.
template <class V, class T>
THALWEG_INLINE V all(T x) {
  return V(x - V{});  // Adding would turn −0 into 0.
}

template <class V>
THALWEG_INLINE V root(V x) {
  if constexpr (std::is_same_v<V, float>) {
    return ::sqrtf(x);
  } else if constexpr (std::is_same_v<V, double>) {
    return ::sqrt(x);
  } else {
    return VectorMath<V>::root(x);
  }
}

template <class V>
THALWEG_INLINE V magnitude(V x) {
  if constexpr (std::is_same_v<V, float>) {
    return ::fabsf(x);
  } else if constexpr (std::is_same_v<V, double>) {
    return ::fabs(x);
  } else {
    return VectorMath<V>::magnitude(x);
  }
}

/// The larger value, or NaN if either is.
template <class V>
THALWEG_INLINE V maximum(V a, V b) {
  const V larger = a > b ? a : b;
  return a == a ? larger : a;  // NOLINT(misc-redundant-expression): false for NaN alone
}

/// a / b, where a zero denominator means no step.
template <class V>
THALWEG_INLINE V quotient(V a, V b) {
  const V result = a / b;
  return b == 0 ? V{} : result;
}

/// mean ← β·mean + (1 − β)·x, for x or its square.
template <class T>
struct Mean {
  T keep, take;

  THALWEG_INLINE static Mean with_decay(double beta) { return {T(beta), T(1 - beta)}; }
  template <class V>
  THALWEG_INLINE void add(V& mean, V x) const {
    mean = keep * mean + take * x;
  }
  template <class V>
  THALWEG_INLINE void add_square(V& mean, V x) const {
    mean = keep * mean + take * x * x;
  }
};

/// √(v/correction) + ε, or √(v/correction + ε).
template <class T>
struct Denominator {
  T inside, factor, outside;
  bool usual;  ///< ε is outside and keeps it from 0, which saves three instructions.

  THALWEG_INLINE static Denominator with(double eps, bool eps_inside_root, double correction = 1) {
    return {T(eps_inside_root ? eps * correction : 0), T(1 / ::sqrt(correction)),
            T(eps_inside_root ? 0 : eps), !eps_inside_root && eps > 1e-30};
  }

  template <class V>
  THALWEG_INLINE V divide(V x, V v) const {
    if (usual) [[likely]] {
      return x / (root(v) * factor + outside);
    }
    return quotient(x, root(v + inside) * factor + outside);
  }
};

}  // namespace thalweg::rules
