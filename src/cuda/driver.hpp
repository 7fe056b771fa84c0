#pragma once

// NVIDIA's driver, which is opened when it is first needed. So a build needs no CUDA toolkit, and runs where
// there is no GPU.

#include <cstddef>

#include "cuda/library.hpp"

namespace thalweg::cuda {

/// The calls that we make, as cuda.h declares them. A handle or a device address is a `void*`.
struct Driver {
  static constexpr int compute_capability_major = 75;  ///< For `attribute`.
  static constexpr int compute_capability_minor = 76;
  static constexpr unsigned portable_and_mapped = 3;  ///< For `allocate_host`.
  static constexpr unsigned without_timing = 2;       ///< For `create_event`.
  static constexpr int relaxed_capture = 2;           ///< For `exchange_capture_mode`.

  void* library;
  Release release{};  ///< The newest that it serves.

  int (*init)(unsigned flags) = Symbol(library, "cuInit");
  int (*error_string)(int status, const char** text) = Symbol(library, "cuGetErrorString");
  int (*device_count)(int* count) = Symbol(library, "cuDeviceGetCount");
  int (*device)(int* device, int index) = Symbol(library, "cuDeviceGet");
  int (*device_name)(char* name, int length, int device) = Symbol(library, "cuDeviceGetName");
  int (*attribute)(int* value, int attribute, int device) = Symbol(library, "cuDeviceGetAttribute");
  int (*retain_context)(void** context, int device) = Symbol(library, "cuDevicePrimaryCtxRetain");
  int (*context_id)(void* context, unsigned long long* id) = Symbol(library, "cuCtxGetId");
  int (*push_context)(void* context) = Symbol(library, "cuCtxPushCurrent_v2");
  int (*pop_context)(void** context) = Symbol(library, "cuCtxPopCurrent_v2");
  int (*exchange_capture_mode)(int* mode) = Symbol(library, "cuThreadExchangeStreamCaptureMode");
  int (*load_module)(void** module, const void* image) = Symbol(library, "cuModuleLoadData");
  int (*get_function)(void** function, void* module, const char* name) = Symbol(library,
                                                                                "cuModuleGetFunction");
  int (*launch)(void* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** arguments,
                void** extra) = Symbol(library, "cuLaunchKernel");
  int (*allocate)(void** memory, std::size_t bytes) = Symbol(library, "cuMemAlloc_v2");
  int (*free)(void* memory) = Symbol(library, "cuMemFree_v2");
  int (*allocate_host)(void** memory, std::size_t bytes, unsigned flags) = Symbol(library, "cuMemHostAlloc");
  int (*free_host)(void* memory) = Symbol(library, "cuMemFreeHost");
  int (*copy)(void* to, const void* from, std::size_t bytes, void* stream) = Symbol(library, "cuMemcpyAsync");
  int (*copy_between)(void* to, void* to_context, const void* from, void* from_context, std::size_t bytes,
                      void* stream) = Symbol(library, "cuMemcpyPeerAsync");
  int (*synchronize)(void* stream) = Symbol(library, "cuStreamSynchronize");
  int (*create_event)(void** event, unsigned flags) = Symbol(library, "cuEventCreate");
  int (*record_event)(void* event, void* stream) = Symbol(library, "cuEventRecord");
  int (*wait_event)(void* stream, void* event, unsigned flags) = Symbol(library, "cuStreamWaitEvent");
  int (*destroy_event)(void* event) = Symbol(library, "cuEventDestroy_v2");

  /// Throws std::runtime_error unless the status is success.
  void check(int status, const char* doing) const;
};

/// Throws std::runtime_error, which says what to install, if there is no driver that works.
[[nodiscard]] const Driver& driver();

}  // namespace thalweg::cuda
