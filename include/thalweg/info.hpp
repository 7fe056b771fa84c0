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

/// What was found of CUDA, in words. A part that is missing is "none: " and the reason.
struct CudaInfo {
  struct Gpu {
    std::string name;
    int capability;  ///< 90 for compute capability 9.0.
    std::string
        problem;  ///< Why no kernel can be compiled for it, and what to install. Empty if all is well.
  };

  std::string nvrtc;
  std::string driver;
  std::vector<Gpu> devices;
};

[[nodiscard]] CudaInfo cuda_info();

/// How many CUDA devices, from the first, can take a step. `cuda_info` says why that is 0.
[[nodiscard]] int cuda_device_count();

}  // namespace thalweg
