#pragma once

// What rules are written with. A rule is a struct of options with four more members:
//
//   name             for messages
//   options(visit)   each option's name and allowed range
//   state()          the tensors that it keeps for each parameter
//   at<T>(counters)  one step's coefficients, worked out in double. The result is called as
//                    (weight, gradient, state...), after clipping and weight decay, on values of a type V:
//                    one T on a GPU, and a SIMD vector of them on the CPU.
//
// docs/adding-a-rule.md lists the optional ones.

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
inline constexpr Range non_positive{finite.low, 0, true};
inline constexpr Range up_to_infinity{0, std::numeric_limits<double>::infinity(), true};

/// The narrowest storage that can carry a state, which `state_bits = 8` selects.
enum class MinPrecision : std::uint8_t {
  unused,     ///< These options keep no such state: the element update must ignore the value it is given.
  signed8,    ///< A decaying mean.
  positive8,  ///< A decaying mean of squares.
  bits16,     ///< A sum or a running maximum, in which 8-bit rounding noise would pile up.
  bits32,     ///< A term of a difference that nearly cancels.
  factor,     ///< Not state, but a number for each row or column that the engine works out. It is only read.
};

struct StateSpec {
  const char* name = nullptr;
  MinPrecision min_precision = MinPrecision::unused;
  double initial = 0;
};

/// A parameter's own scalars.
struct Counters {
  double step;     ///< This step's number, from 1.
  double product;  ///< A running product, from 1, kept for a rule that has a `product_name`.
  /// For a rule with `scalar_names`, its group's scalars, already advanced. For a factored rule, the means of
  /// the squares of the whole tensor's weights and of its scaled gradient.
  const double* given = nullptr;
};

/// The numbers that a group may keep beside its parameters' state.
inline constexpr int max_scalars = 8;

/// Its first two states are `MinPrecision::factor`, for the last two dimensions of each tensor.
template <class R>
concept Factored = requires(R rule) {
  rule.blend(1.0);
};

/// It needs sums over all its tensors before it can step any.
template <class R>
concept Measuring = requires(R rule) {
  rule.slice_p;
};

/// With that member set, its decoupled decay reaches only weights that the update does not move away from 0
/// (Chen et al. 2025). Its update must not read the weight.
template <class R>
concept MayBeCautious = requires(R rule) {
  rule.cautious_weight_decay;
};

template <class R>
concept KeepsScalars = requires {
  R::scalar_names;
};

template <class R>
THALWEG_INLINE constexpr bool is_cautious(const R& rule) {
  if constexpr (MayBeCautious<R>) {
    return rule.cautious_weight_decay;
  } else {
    return false;
  }
}

/// Whether the weights are decayed directly, and not through the gradient.
template <class R>
THALWEG_INLINE constexpr bool is_decoupled(const R& rule) {
  if constexpr (requires { rule.decoupled_weight_decay; }) {
    return rule.decoupled_weight_decay;
  } else if constexpr (MayBeCautious<R>) {
    return rule.cautious_weight_decay && rule.momentum == 0;
  } else {
    return false;
  }
}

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
