#pragma once

#include <nanobind/nanobind.h>

namespace thalweg::python {

/// Adds the table of state, its formats, and the checks of a group's options.
void bind_slots(nanobind::module_& module);

}  // namespace thalweg::python
