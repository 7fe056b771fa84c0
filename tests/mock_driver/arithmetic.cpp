// What each computing instruction means, from NVIDIA's "Parallel Thread Execution ISA".

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "ptx.hpp"

namespace thalweg::mock_driver {
namespace {

using Bits = std::uint64_t;

template <class T, bool Flushes>
T from_bits(Bits bits) {
  if constexpr (std::is_same_v<T, float>) {
    const auto word = static_cast<std::uint32_t>(bits);
    return std::bit_cast<float>(Flushes && (word & 0x7f800000) == 0 ? word & 0x80000000 : word);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else {
    return static_cast<T>(bits);
  }
}

template <bool Flushes, class T>
Bits to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    // A GPU makes only one NaN, which is not the CPU's.
    const auto flushed = from_bits<float, Flushes>(std::bit_cast<std::uint32_t>(value));
    return std::isnan(value) ? 0x7fffffff : std::bit_cast<std::uint32_t>(flushed);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<Bits>(value);
  } else {
    return static_cast<Bits>(value);
  }
}

/// Makes a `Function` of a lambda with one to three arguments of type T.
template <class T, bool Flushes = false, class Lambda>
Function on(Lambda /*lambda*/) {
  return [](Register& result, const Register& a, const Register& b, const Register& c) {
    constexpr auto get = from_bits<T, Flushes>;
    for (int i = 0; i < lanes; ++i) {
      if constexpr (std::is_invocable_v<Lambda, T>) {
        result[i] = to_bits<Flushes>(Lambda{}(get(a[i])));
      } else if constexpr (std::is_invocable_v<Lambda, T, T>) {
        result[i] = to_bits<Flushes>(Lambda{}(get(a[i]), get(b[i])));
      } else {
        result[i] = to_bits<Flushes>(Lambda{}(get(a[i]), get(b[i]), get(c[i])));
      }
    }
  };
}

using Table = std::map<std::string, Function>;

template <class T, bool Flushes>
Table comparisons() {
  const auto of = [](auto lambda) { return on<T, Flushes>(lambda); };
  Table table{{"setp.eq", of([](T a, T b) { return a == b; })},
              {"setp.ne", of([](T a, T b) { return a < b || a > b; })},
              {"setp.lt", of([](T a, T b) { return a < b; })},
              {"setp.le", of([](T a, T b) { return a <= b; })},
              {"setp.gt", of([](T a, T b) { return a > b; })},
              {"setp.ge", of([](T a, T b) { return a >= b; })}};
  if constexpr (std::is_floating_point_v<T>) {
    table.merge(Table{{"setp.equ", of([](T a, T b) { return !(a < b || a > b); })},
                      {"setp.neu", of([](T a, T b) { return a != b; })},
                      {"setp.ltu", of([](T a, T b) { return !(a >= b); })},
                      {"setp.leu", of([](T a, T b) { return !(a > b); })},
                      {"setp.gtu", of([](T a, T b) { return !(a <= b); })},
                      {"setp.geu", of([](T a, T b) { return !(a < b); })},
                      {"setp.num", of([](T a, T b) { return !std::isunordered(a, b); })},
                      {"setp.nan", of([](T a, T b) { return std::isunordered(a, b); })}});
  }
  return table;
}

/// With no rounding mode in its name, a sum or a product may be fused with another, so those are refused.
template <class T, bool Flushes>
Table floating() {
  const auto of = [](auto lambda) { return on<T, Flushes>(lambda); };
  Table table{
      {"add.rn", of([](T a, T b) { return a + b; })},
      {"sub.rn", of([](T a, T b) { return a - b; })},
      {"mul.rn", of([](T a, T b) { return a * b; })},
      {"div.rn", of([](T a, T b) { return a / b; })},
      {"fma.rn", of([](T a, T b, T c) { return std::fma(a, b, c); })},
      {"rcp.rn", of([](T a) { return 1 / a; })},
      {"sqrt.rn", of([](T a) { return std::sqrt(a); })},
      {"abs", of([](T a) { return std::abs(a); })},
      {"neg", of([](T a) { return -a; })},
      {"min", of([](T a, T b) { return a == b && std::signbit(a) ? a
                                       : a == b                  ? b
                                                                 : std::fmin(a, b); })},
      {"max", of([](T a, T b) { return a == b && std::signbit(b) ? a
                                       : a == b                  ? b
                                                                 : std::fmax(a, b); })},
      {"copysign", of([](T a, T b) { return std::copysign(b, a); })},
      {"cvt.f64", of([](T a) { return static_cast<double>(a); })},
      {"cvt.rn.f32", of([](T a) { return static_cast<float>(a); })}};
  if constexpr (std::is_same_v<T, double>) {
    table.merge(Table{
        // It reads and writes only the high word. Only pow() has it, and goes on to refine it.
        {"rcp.approx", on<Bits>([](Bits a) {
           return std::bit_cast<Bits>(1 / std::bit_cast<double>(a >> 32 << 32)) >> 32 << 32;
         })},
        {"cvt.rzi.f64", of([](T a) { return std::trunc(a); })},
        {"cvt.rzi.s64", of([](T a) {
           return static_cast<std::int64_t>(std::isnan(a) ? 0 : std::clamp(a, -0x1p63, 0x1.fp62));
         })},
        {"cvt.rzi.u64",
         of([](T a) { return static_cast<Bits>(std::isnan(a) ? 0 : std::clamp(a, 0.0, 0x1.fp63)); })}});
  }
  table.merge(comparisons<T, Flushes>());
  return table;
}

template <class T>
Table integer() {
  static constexpr unsigned width = 8 * sizeof(T);
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>;
  const auto of = [](auto lambda) { return on<T>(lambda); };
  const auto raw = [](auto lambda) { return on<Bits>(lambda); };
  Table table{
      {"add", raw([](Bits a, Bits b) { return a + b; })},
      {"sub", raw([](Bits a, Bits b) { return a - b; })},
      {"neg", raw([](Bits a) { return -a; })},
      {"mul.lo", raw([](Bits a, Bits b) { return a * b; })},
      {"mad.lo", raw([](Bits a, Bits b, Bits c) { return a * b + c; })},
      {"mul.hi", of([](T a, T b) { return Wide{a} * b >> width; })},
      {"mul.wide", of([](T a, T b) { return Wide{a} * b; })},
      {"mad.wide", raw([](Bits a, Bits b, Bits c) { return Wide{T(a)} * T(b) + c; })},
      {"div", of([](T a, T b) { return b == 0 ? 0 : Wide{a} / b; })},  // An idle lane may hold anything.
      {"rem", of([](T a, T b) { return b == 0 ? 0 : Wide{a} % b; })},
      {"min", of([](T a, T b) { return std::min(a, b); })},
      {"max", of([](T a, T b) { return std::max(a, b); })},
      {"and", raw([](Bits a, Bits b) { return a & b; })},
      {"or", raw([](Bits a, Bits b) { return a | b; })},
      {"xor", raw([](Bits a, Bits b) { return a ^ b; })},
      {"not", raw([](Bits a) { return ~a; })},
      {"bfi", raw([](Bits field, Bits base, Bits place) {
         const Bits mask = ((Bits{1} << (place >> 8 & 63)) - 1) << (place & 63);
         return (base & ~mask) | (field << (place & 63) & mask);
       })},
      {"popc", of([](T a) { return std::popcount(std::make_unsigned_t<T>(a)); })},
      {"shl", raw([](Bits a, Bits b) { return std::uint32_t(b) < width ? a << (b & 63) : 0; })},
      {"shr", raw([](Bits a, Bits b) { return Wide{T(a)} >> std::min(std::uint32_t(b), width); })},
      {"cvt.rn.f32", of([](T a) { return static_cast<float>(a); })},
      {"cvt.rn.f64", of([](T a) { return static_cast<double>(a); })}};
  for (const char* name : {"cvt.u16", "cvt.u32", "cvt.u64", "cvt.s16", "cvt.s32", "cvt.s64"}) {
    table[name] = of([](T a) { return a; });
  }
  table.merge(comparisons<T, false>());
  return table;
}

/// Applies a lambda to each half of a word.
template <class T, class Lambda>
Function halves(Lambda /*lambda*/) {
  return on<Bits>([](Bits a, Bits b) {
    return Bits{std::uint16_t(Lambda{}(T(a), T(b)))} | Bits{std::uint16_t(Lambda{}(T(a >> 16), T(b >> 16)))}
                                                           << 16;
  });
}

template <class T>
Table pairs() {
  return {{"add", halves<T>([](T a, T b) { return a + b; })},
          {"min", halves<T>([](T a, T b) { return std::min(a, b); })},
          {"max", halves<T>([](T a, T b) { return std::max(a, b); })}};
}

Table words() {
  Table table = integer<std::uint32_t>();
  table["prmt"] = on<std::uint32_t>([](Bits a, Bits b, Bits choices) {
    Bits result = 0;
    for (int i = 0; i < 4; ++i) {
      const Bits byte = (b << 32 | a) >> 8 * (choices >> 4 * i & 7) & 0xff;
      result |= ((choices >> 4 * i & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return result;
  });
  table["bfe"] = on<std::uint32_t>(
      [](Bits a, Bits from, Bits count) { return a >> (from & 63) & ((Bits{1} << (count & 63)) - 1); });
  return table;
}

float from_half(std::uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const auto mantissa = static_cast<float>(bits & 0x3ff);
  const float special = mantissa == 0 ? INFINITY : NAN;
  const float finite = exponent == 0 ? std::ldexp(mantissa, -24) : std::ldexp(1024 + mantissa, exponent - 25);
  return (bits >> 15 != 0 ? -1.0F : 1.0F) * (exponent == 31 ? special : finite);
}

/// By the operands' type, and then by the rest of the name.
const std::map<std::string, Table>& tables() {
  static const std::map<std::string, Table> all{
      {"pred", integer<std::uint8_t>()},
      {"s8", integer<std::int8_t>()},
      {"u8", integer<std::uint8_t>()},
      {"b16", integer<std::uint16_t>()},
      {"u16", integer<std::uint16_t>()},
      {"s16", integer<std::int16_t>()},
      {"b32", words()},
      {"u32", words()},
      {"s32", integer<std::int32_t>()},
      {"b64", integer<std::uint64_t>()},
      {"u64", integer<std::uint64_t>()},
      {"s64", integer<std::int64_t>()},
      {"u16x2", pairs<std::uint16_t>()},
      {"s16x2", pairs<std::int16_t>()},
      {"f16", {{"cvt.f32", on<std::uint16_t>([](std::uint16_t a) { return from_half(a); })}}},
      {"f32", floating<float, false>()},
      {"f32 ftz", floating<float, true>()},
      {"f64", floating<double, false>()},
      {"f64 ftz", floating<double, true>()}};
  return all;
}

}  // namespace

Function arithmetic(const Name& name) {
  const std::string& verb = name.parts.front();
  if (verb == "mov" || (verb == "cvta" && name.has("global"))) {
    return on<Bits>([](Bits a) { return a; });
  }
  if (verb == "selp") {
    return on<Bits>([](Bits a, Bits b, Bits condition) { return (condition & 1) != 0 ? a : b; });
  }
  std::string rest = verb;
  for (std::size_t i = 1; i + 1 < name.parts.size(); ++i) {
    rest += name.parts[i] == "ftz" ? "" : "." + name.parts[i];
  }
  const auto table = tables().find(name.parts.back() + (name.has("ftz") ? " ftz" : ""));
  return table != tables().end() && table->second.contains(rest) ? table->second.at(rest) : nullptr;
}

}  // namespace thalweg::mock_driver
