#pragma once

#include <nanobind/nanobind.h>

namespace thalweg::python {

/// Adds the geometry of basis.hpp to the module.
void bind_plane(nanobind::module_& module);

}  // namespace thalweg::python
