#include "thalweg/rule.hpp"

#include <algorithm>
#include <optional>

#include "kernels/forms.hpp"
#include "plan/message.hpp"

namespace thalweg {
namespace {

struct CheckRanges {
  const char* rule;

  void operator()(const char* name, double value, rules::Range range, const char* suffix = "") const {
    if (!range.contains(value)) {
      refuse(rule, ": ", name, suffix, " is ", value, "; it must be ",
             range.low == rules::finite.low ? (range.high == 0 ? "0 or less" : "finite")
             : range.high == rules::finite.high
                 ? message("in [", range.low, ", inf)")
                 : message("in [", range.low, ", ", range.high, range.includes_high ? "]" : ")"));
    }
  }
  template <std::size_t N>
  void operator()(const char* name, const std::array<double, N>& values, rules::Range range) const {
    for (std::size_t i = 0; i < N; ++i) {
      (*this)(name, values[i], range, std::array{"[0]", "[1]", "[2]"}[i]);
    }
  }
  void operator()(const char* name, const std::optional<double>& value, rules::Range range) const {
    if (value) {
      (*this)(name, *value, range);
    }
  }
  void operator()(const char* name, const std::optional<double>& first, double second,
                  rules::Range range) const {
    (*this)(name, first.value_or(range.low), range, "[0]");
    (*this)(name, second, range, "[1]");
  }
  void operator()(const char* /*name*/, bool /*flag*/) const {}
  template <class Enum, std::size_t N>
  void operator()(const char* name, Enum value, const std::array<const char*, N>& /*choices*/) const {
    if (static_cast<std::size_t>(value) >= N) {
      refuse(rule, ": ", name, " is ", static_cast<int>(value), "; it must be below ", N);
    }
  }
};

}  // namespace

void validate(const Rule& rule) {
  std::visit([](const auto& options) { CheckRanges{options.name}("lr", options.lr, rules::non_negative); },
             rule);
  validate_running(rule);
}

void validate_running(const Rule& rule) {
  std::visit(
      []<class R>(R options) {
        const CheckRanges check{options.name};
        options.options(check);
        if (rules::is_cautious(options) && !rules::is_decoupled(options)) {
          refuse(options.name, ": cautious_weight_decay needs ",
                 std::is_same_v<R, Sgd> ? "a momentum of 0" : "decoupled weight decay");
        }
        if constexpr (requires { options.conflict(); }) {
          if (const char* conflict = options.conflict()) {
            refuse(options.name, ": ", conflict);
          }
        }
      },
      rule);
}

bool* cautious_weight_decay_of(Rule& rule) {
  return std::visit(
      []<class R>(R& options) -> bool* {
        if constexpr (rules::MayBeCautious<R>) {
          return &options.cautious_weight_decay;
        }
        return nullptr;
      },
      rule);
}

const char* name_of(const Rule& rule) {
  return std::visit([](const auto& options) { return options.name; }, rule);
}

std::array<rules::StateSpec, max_states> state_of(const Rule& rule) {
  return std::visit(
      [](const auto& options) {
        const auto own = options.state();
        static_assert(std::tuple_size_v<decltype(own)> <= max_states);
        std::array<rules::StateSpec, max_states> padded{};
        std::copy(own.begin(), own.end(), padded.begin());
        return padded;
      },
      rule);
}

std::int64_t slice_of(const Rule& rule) {
  const Prodigy* prodigy = std::get_if<Prodigy>(&rule);
  return prodigy != nullptr ? static_cast<std::int64_t>(prodigy->slice_p) : 0;
}

std::span<const char* const> scalars_of(const Rule& rule) {
  return std::visit(
      []<class R>(const R&) -> std::span<const char* const> {
        if constexpr (rules::KeepsScalars<R>) {
          return R::scalar_names;
        }
        return {};
      },
      rule);
}

int form_of(const Rule& rule) {
  return std::visit(
      [&](const auto& options) {
        const auto found = std::ranges::find(core::forms, core::Form::of(rule.index(), options));
        if (found == core::forms.end()) {
          throw std::logic_error(message(options.name, "::forms() lacks the state that these options keep"));
        }
        return static_cast<int>(found - core::forms.begin());
      },
      rule);
}

}  // namespace thalweg
