#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "cuda/driver.hpp"
#include "cuda/nvrtc.hpp"

namespace thalweg::cuda {

/// What the driver says of a device. Asking makes no context on it.
struct Card {
  int handle = 0;
  std::string name;
  int capability = 0;  ///< 90 for 9.0.

  /// Throws std::runtime_error if there is no such device.
  explicit Card(int index);
};

/// A kernel that is loaded on one device.
using Kernel = void*;

/// A device's primary context, which is the one that the CUDA runtime and PyTorch use, and the kernels loaded
/// in it. All threads and engines share it, and it lasts as long as the process.
class Gpu {
 public:
  [[nodiscard]] static Gpu& of(int device);

  [[nodiscard]] void* context() const { return context_; }

  /// Makes the context current in this thread while it lasts.
  class Current {
   public:
    explicit Current(const Gpu& gpu);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();
  };

  /// Allows calls that would otherwise spoil a graph that is being captured, while it lasts.
  class DespiteCapture {
   public:
    DespiteCapture() { driver().exchange_capture_mode(&mode_); }
    DespiteCapture(const DespiteCapture&) = delete;
    DespiteCapture& operator=(const DespiteCapture&) = delete;
    ~DespiteCapture() { driver().exchange_capture_mode(&mode_); }

   private:
    int mode_ = Driver::relaxed_capture;
  };

  /// Loads these kernels. Those that are new to the process are compiled first, side by side.
  [[nodiscard]] std::vector<Kernel> load(std::span<const Source> sources);

  /// Whether a kernel's arguments may take more than 4 KB.
  [[nodiscard]] bool takes_large_arguments();

  /// Queues a kernel that has one argument.
  void launch(Kernel kernel, std::int64_t blocks, int threads, void* stream, const void* argument) const;

  Gpu(Card card, void* context) : card_(std::move(card)), context_(context) {}

 private:
  const Nvrtc& nvrtc();

  Card card_;
  void* context_;
  std::optional<Nvrtc> nvrtc_;
  std::map<Source, Kernel> kernels_;
};

}  // namespace thalweg::cuda
