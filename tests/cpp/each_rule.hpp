#pragma once

#include <utility>
#include <vector>

#include "thalweg/rule.hpp"

namespace thalweg::test {

/// Every rule with its defaults, and then the options that make a rule keep other state.
inline std::vector<Rule> each_rule() {
  auto all = []<std::size_t... I>(std::index_sequence<I...>) {
    return std::vector<Rule>{Rule(std::in_place_index<I>)...};
  }
  (std::make_index_sequence<std::variant_size_v<Rule>>());
  all.insert(all.end(),
             {Sgd{.momentum = 0.9}, Nag{.form = Nag::Form::difference},
              Rmsprop{.momentum = 0.5, .centered = true}, Adam{.amsgrad = true}, Adafactor{.beta1 = 0.9}});
  return all;
}

}  // namespace thalweg::test
