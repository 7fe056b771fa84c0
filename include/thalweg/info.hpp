#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace thalweg {

[[nodiscard]] const char* version();

/// The instruction sets that this build has and this processor runs, from plainest to widest. All give
/// the same bits.
[[nodiscard]] std::vector<std::string> instruction_sets();

/// The one in use: the widest, unless the environment variable THALWEG_ISA or `set_instruction_set` names
/// another. A name that is not in `instruction_sets()` throws std::invalid_argument.
[[nodiscard]] std::string instruction_set();
void set_instruction_set(std::string_view name);

/// The GPU architectures that this build has kernels for; empty if it was built without CUDA.
[[nodiscard]] std::string cuda_architectures();

/// The CUDA devices that this build can use: 0 without CUDA or without a driver.
[[nodiscard]] int cuda_device_count();

}  // namespace thalweg
