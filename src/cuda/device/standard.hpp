#pragma once

// NVRTC comes with no standard library. This is what the kernels, rules and formats use of it, and it stands
// in for each standard header that they include. `array` and `optional` are laid out as the host's are.

// NOLINTBEGIN(modernize-avoid-c-arrays)
namespace std {

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using uintptr_t = uint64_t;
using size_t = decltype(sizeof 0);

template <class A, class B>
inline constexpr bool is_same_v = false;
template <class A>
inline constexpr bool is_same_v<A, A> = true;

template <bool First, class A, class B>
struct conditional {
  using type = A;
};
template <class A, class B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool First, class A, class B>
using conditional_t = typename conditional<First, A, B>::type;

template <class T>
T&& declval();

template <class T>
struct numeric_limits;
template <>
struct numeric_limits<double> {
  static constexpr double max() { return 0x1.fffffffffffffp1023; }
  static constexpr double lowest() { return -max(); }
  /// NVRTC has no such constant. Only the ranges and defaults of options name it, and a GPU reads neither.
  static constexpr double infinity() { return max(); }
};

template <class T, size_t N>
struct array {
  T items[N];

  constexpr T& operator[](size_t i) { return items[i]; }
  constexpr const T& operator[](size_t i) const { return items[i]; }
  bool operator==(const array&) const = default;
};
template <class T, class... More>
array(T, More...) -> array<T, 1 + sizeof...(More)>;

template <class T>
inline constexpr size_t tuple_size_v = 0;
template <class T, size_t N>
inline constexpr size_t tuple_size_v<array<T, N>> = N;

template <class T>
class optional {
 public:
  constexpr optional() = default;
  constexpr optional(T value) : value_(value), present_(true) {}
  constexpr explicit operator bool() const { return present_; }
  constexpr const T& operator*() const { return value_; }
  [[nodiscard]] constexpr T value_or(T other) const { return present_ ? value_ : other; }

 private:
  T value_{};
  bool present_ = false;
};

/// Only declarations name it.
template <class T>
class span;

/// Only a list of types.
template <class... Types>
struct variant;

template <class List>
inline constexpr size_t variant_size_v = 0;
template <class... Types>
inline constexpr size_t variant_size_v<variant<Types...>> = sizeof...(Types);

template <size_t I, class List>
struct variant_alternative;
template <class First, class... Rest>
struct variant_alternative<0, variant<First, Rest...>> {
  using type = First;
};
template <size_t I, class First, class... Rest>
struct variant_alternative<I, variant<First, Rest...>> : variant_alternative<I - 1, variant<Rest...>> {};
template <size_t I, class List>
using variant_alternative_t = typename variant_alternative<I, List>::type;

}  // namespace std
// NOLINTEND(modernize-avoid-c-arrays)
