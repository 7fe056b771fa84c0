#pragma once

// Every choice of state that a rule's options can make. A back end may compile a loop for each.

#include <algorithm>
#include <utility>

#include "thalweg/rule.hpp"

namespace thalweg::core {

struct Form {
  std::size_t rule = 0;  ///< Its index in `Rule`.
  std::array<rules::MinPrecision, max_states> states{};

  template <class R>
  static constexpr Form of(std::size_t rule, const R& options) {
    Form form{rule};
    std::ranges::transform(options.state(), form.states.begin(), &rules::StateSpec::min_precision);
    return form;
  }
  bool operator==(const Form&) const = default;
};

/// Calls visit(form) for the rules from this index on.
template <std::size_t I = 0, class Visit>
constexpr void for_each_form(const Visit& visit) {
  if constexpr (I < std::variant_size_v<Rule>) {
    using R = std::variant_alternative_t<I, Rule>;
    if constexpr (requires { R::forms(); }) {
      for (const R& options : R::forms()) {
        visit(Form::of(I, options));
      }
    } else {
      visit(Form::of(I, R{}));
    }
    for_each_form<I + 1>(visit);
  }
}

inline constexpr std::size_t form_count = [] {
  std::size_t count = 0;
  for_each_form([&](Form) { ++count; });
  return count;
}();

inline constexpr std::array<Form, form_count> forms = [] {
  std::array<Form, form_count> all;
  std::size_t next = 0;
  for_each_form([&](Form form) { all[next++] = form; });
  return all;
}();

}  // namespace thalweg::core
