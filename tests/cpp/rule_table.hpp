#pragma once

// The one table of rules that drives the C++ tests.

#include <array>
#include <optional>
#include <vector>

#include "thalweg/thalweg.hpp"

namespace thalweg::test {

struct Form {
  const char* name;
  Rule rule;
  /// θ after 1, 3 and 20 steps on θ² from 1.
  std::optional<std::array<double, 3>> known{};
};

inline const std::vector<Form>& forms() {
  constexpr double lr = 0.1;
  constexpr double eps = 0.01;
  using Known = std::array<double, 3>;
  static const std::vector<Form> table{
      {"descent", Sgd{.lr = lr}, Known{0.8, 0.512, 0.011529215}},
      {"momentum", Sgd{.lr = lr, .momentum = 0.9}, Known{0.8, 0.062, -0.349252617}},
      {"look-ahead", Nag{.lr = lr}, Known{0.8, 0.17792, -0.035818408}},
      {"nesterov", Sgd{.lr = lr, .momentum = 0.9, .nesterov = true}, Known{0.62, -0.108352, -0.039497454}},
      {"difference", Nag{.lr = lr, .form = Nag::Form::difference}, Known{0.62, -0.108352, -0.039497454}},
      {"adagrad", Adagrad{.lr = lr, .eps = eps}, Known{0.900497512, 0.781323135, 0.377900472}},
      {"adagrad inside", Adagrad{.lr = lr, .eps = eps, .eps_inside_root = true},
       Known{0.900124766, 0.780643021, 0.376793272}},
      {"rmsprop", Rmsprop{.lr = lr, .alpha = 0.9, .eps = eps}, Known{0.688694408, 0.376235686, 0.000097927}},
      {"rmsprop inside", Rmsprop{.lr = lr, .alpha = 0.9, .eps = eps, .eps_inside_root = true},
       Known{0.687652476, 0.374283552, 0.000097164}},
      {"adadelta", Adadelta{.lr = lr, .eps = eps}, Known{0.968765248, 0.905812942, 0.467314167}},
      {"adam", Adam{.lr = lr, .eps = eps}, Known{0.900497512, 0.703136163, -0.269705999}},
      {"adam inside", Adam{.lr = lr, .eps = eps, .eps_inside_root = true},
       Known{0.900124766, 0.701996159, -0.270399908}},
      {"adam uncorrected", Adam{.lr = lr, .eps = eps, .bias_correction = false},
       Known{0.726945881, -0.041104279, -0.231891052}},
      {"adamax", Adamax{.lr = lr, .eps = 0}, Known{0.9, 0.715499472, -0.093283149}},
      {"nadam constant", Nadam{.lr = lr, .eps = eps, .momentum_decay = std::nullopt},
       Known{0.810945274, 0.559103911, -0.183398563}},
      {"amsgrad paper", Adam{.lr = lr, .eps = eps, .amsgrad = true, .bias_correction = false},
       Known{0.726945881, -0.041104279, -0.231801042}},
      {"amsgrad", Adam{.lr = lr, .eps = eps, .amsgrad = true}, Known{0.900497512, 0.703136163, -0.269677493}},
      {"dampened", Sgd{.momentum = 0.9, .dampening = 0.3, .weight_decay = 0.1, .maximize = true}},
      {"adagrad decayed", Adagrad{.lr_decay = 0.01, .initial_accumulator_value = 0.25}},
      {"rmsprop centered", Rmsprop{.momentum = 0.5, .centered = true}},
      {"adamw", AdamW{}},
      {"nadam", Nadam{.weight_decay = 0.1}},
      {"radam", Radam{.betas = {0.9, 0.9}}},
      {"lion", Lion{.weight_decay = 0.1}},
      // From PyTorch 2.16, schedulefree 1.4 and prodigyopt 1.1.
      {"adafactor", Adafactor{.lr = lr}, Known{0.9, 0.739892248, 0.221697355}},
      {"schedule-free", AdamWScheduleFree{.lr = lr, .eps = eps, .warmup_steps = 2},
       Known{0.950248756, 0.817034288, 0.155973056}},
      {"prodigy", Prodigy{.eps = eps, .d0 = 0.002, .growth_rate = 1.2},
       Known{0.994538918, 0.975260739, -0.374408223}},
      {"adafactor absolute", Adafactor{.weight_decay = 0.1, .beta1 = 0.9, .scale_parameter = false}},
      {"ademamix", AdEMAMix{.t_alpha = 4, .t_beta3 = 6, .weight_decay = 0.1, .cautious_weight_decay = true}},
  };
  return table;
}

}  // namespace thalweg::test
