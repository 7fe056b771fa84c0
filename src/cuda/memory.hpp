#pragma once

// CUDA memory, with no CUDA types. Every failed call throws std::runtime_error.

#include <cstddef>
#include <memory>

#include "thalweg/engine.hpp"

namespace thalweg::cuda {

enum class Residence : std::uint8_t {
  device,
  pinned_host,  ///< In the CPU's memory, where kernels reach it over the bus.
};

using Memory = std::unique_ptr<void, std::function<void(void*)>>;

/// Allowed while a graph is being captured.
[[nodiscard]] Memory allocate(int device, std::size_t bytes, Residence residence = Residence::device);

/// A zero in pinned memory. It is never freed, since freeing pinned memory waits for the whole GPU.
[[nodiscard]] std::int64_t* new_pinned_counter(int device);

/// Copies between two devices, at least one of them CUDA, in order with the work on both streams.
/// It waits only if the target is the CPU.
void copy(void* to, Device to_device, const void* from, Device from_device, std::size_t bytes,
          const Execution& execution);

struct Queue {
  int device;
  void* stream;

  Queue(int device, const Execution& execution)
      : device(device), stream(execution.stream ? execution.stream(device) : nullptr) {}
};

}  // namespace thalweg::cuda
