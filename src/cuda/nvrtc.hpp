#pragma once

// NVRTC, NVIDIA's compiler in a library, which is opened when it is first needed.

#include <cstddef>
#include <span>
#include <vector>

#include "cuda/library.hpp"

namespace thalweg::cuda {

/// One kernel's text, which may include the embedded headers.
struct Source {
  std::string name;  ///< Of its `extern "C"` function.
  std::string text;
  bool flushes = false;  ///< Subnormal float32 values become zero, as in the CPU's step.
  /// The thread blocks that should fit on a multiprocessor, or as many as do with no spilled registers. The
  /// text gets it as THALWEG_RESIDENT.
  int resident = 1;

  auto operator<=>(const Source&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

struct Header {
  const char* name;
  const char* text;
};

/// The headers of the rules, formats and kernels, which cmake/embed.cmake puts into the library.
extern const std::span<const Header> embedded_headers;

class Nvrtc {
 public:
  /// Takes a path, or a name to search for. Throws std::runtime_error if that is not a working NVRTC.
  explicit Nvrtc(const std::string& library);

  /// The best one for this driver and a GPU of this compute capability, such as 90. Throws
  /// std::runtime_error, which says what to install, if none serves them.
  [[nodiscard]] static Nvrtc find(Release driver, int capability);
  /// All that open, best first: the one that THALWEG_NVRTC names and no other, or else one that the process
  /// has loaded, as PyTorch does its own, and then the system's.
  [[nodiscard]] static std::vector<Nvrtc> installed();

  [[nodiscard]] Release release() const { return release_; }
  [[nodiscard]] const std::string& path() const { return path_; }

  /// Machine code for this compute capability. For one that is new to NVRTC, it is PTX, which the driver
  /// finishes. Threads may call this at once.
  [[nodiscard]] std::string compile(const Source& source, int capability) const;

 private:
  void check(int status) const;

  void* library_;
  int (*version_)(int* major, int* minor) = Symbol(library_, "nvrtcVersion");
  const char* (*error_string_)(int status) = Symbol(library_, "nvrtcGetErrorString");
  int (*count_capabilities_)(int* count) = Symbol(library_, "nvrtcGetNumSupportedArchs");
  int (*get_capabilities_)(int* capabilities) = Symbol(library_, "nvrtcGetSupportedArchs");
  int (*create_)(void** program, const char* text, const char* name, int headers, const char* const* texts,
                 const char* const* names) = Symbol(library_, "nvrtcCreateProgram");
  int (*destroy_)(void** program) = Symbol(library_, "nvrtcDestroyProgram");
  int (*compile_)(void* program, int count, const char* const* options) = Symbol(library_,
                                                                                 "nvrtcCompileProgram");

  struct Output {
    int (*size)(void* program, std::size_t* size);
    int (*get)(void* program, char* bytes);
  };
  Output log_{Symbol(library_, "nvrtcGetProgramLogSize"), Symbol(library_, "nvrtcGetProgramLog")};
  Output ptx_{Symbol(library_, "nvrtcGetPTXSize"), Symbol(library_, "nvrtcGetPTX")};
  Output cubin_{Symbol(library_, "nvrtcGetCUBINSize"), Symbol(library_, "nvrtcGetCUBIN")};
  [[nodiscard]] std::string read(void* program, Output output) const;

  Release release_;
  std::string path_;
  std::vector<int> capabilities_;  ///< In rising order.
};

}  // namespace thalweg::cuda
