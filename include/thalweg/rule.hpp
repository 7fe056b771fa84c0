#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <variant>

#include "thalweg/rules/adadelta.hpp"
#include "thalweg/rules/adafactor.hpp"
#include "thalweg/rules/adagrad.hpp"
#include "thalweg/rules/adam.hpp"
#include "thalweg/rules/adamax.hpp"
#include "thalweg/rules/ademamix.hpp"
#include "thalweg/rules/lion.hpp"
#include "thalweg/rules/nadam.hpp"
#include "thalweg/rules/nag.hpp"
#include "thalweg/rules/prodigy.hpp"
#include "thalweg/rules/radam.hpp"
#include "thalweg/rules/rmsprop.hpp"
#include "thalweg/rules/schedule_free.hpp"
#include "thalweg/rules/sgd.hpp"

namespace thalweg {

/// Any update rule with its options. This is the one list of rules: every back end reads it.
using Rule = std::variant<Sgd, Nag, Adagrad, Rmsprop, Adadelta, Adam, Adamax, Nadam, Radam, Lion, Adafactor,
                          AdamWScheduleFree, Prodigy, AdEMAMix>;

/// The most state tensors that a rule may keep for one parameter.
inline constexpr std::size_t max_states = 3;

/// Throws std::invalid_argument with the option's name, its value and its allowed range.
void validate(const Rule& rule);

/// The same, but `lr` may be negative, as it is when a PyTorch scheduler runs past 0.
void validate_running(const Rule& rule);

/// The rule's `cautious_weight_decay`, or null if it has none.
[[nodiscard]] bool* cautious_weight_decay_of(Rule& rule);

[[nodiscard]] const char* name_of(const Rule& rule);

/// The rule's state under its present options, padded with unused entries.
[[nodiscard]] std::array<rules::StateSpec, max_states> state_of(const Rule& rule);

/// A number that two rules share if they are of one kind and keep the same state.
[[nodiscard]] int form_of(const Rule& rule);

/// Prodigy's `slice_p`, which sets the size of its state too. 0 for other rules.
[[nodiscard]] std::int64_t slice_of(const Rule& rule);

/// The names of the numbers that the rule keeps for a whole group. Most rules have none.
[[nodiscard]] std::span<const char* const> scalars_of(const Rule& rule);

}  // namespace thalweg
