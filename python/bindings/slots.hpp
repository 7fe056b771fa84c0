#pragma once

#include <nanobind/nanobind.h>

#include "thalweg/slot.hpp"

namespace thalweg::python {

/// The slots that a parameter's state holds. Tensor code always gets a count, which plain SGD does without.
[[nodiscard]] std::vector<Slot> held_slots(const Rule& rule, bool is_tensor_code, Storage storage);

void bind_slots(nanobind::module_& module);

}  // namespace thalweg::python
