#pragma once

#include <algorithm>

#include "cuda/gpu.hpp"
#include "cuda/memory.hpp"
#include "cuda/sources.hpp"

namespace thalweg::cuda {

/// One engine's way to one device: its stream, its allocator, and the kernels that it has used.
class Launcher {
 public:
  explicit Launcher(int device) : gpu_(Gpu::of(device)), queue_(device, {}) {}

  void begin(const Execution& execution) {
    queue_ = Queue(queue_.device, execution);
    allocate_ = execution.allocate;
  }

  [[nodiscard]] int device() const { return queue_.device; }
  [[nodiscard]] Gpu& gpu() const { return gpu_; }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const {
    return allocate_ ? allocate_(queue_.device, bytes) : cuda::allocate(queue_.device, bytes);
  }

  /// Notes that a kernel will be launched, and returns its number. The next launch of any kernel first
  /// compiles all that have been noted, so that they compile side by side, and so that a failure leaves no
  /// step half done.
  std::size_t expect(const Recipe& recipe) {
    const auto number = static_cast<std::size_t>(std::ranges::find(recipes_, recipe) - recipes_.begin());
    if (number == recipes_.size()) {
      recipes_.push_back(recipe);
    }
    return number;
  }

  template <class Arguments>
  void launch(std::size_t kernel, std::int64_t blocks, const Arguments& arguments) {
    static_assert(std::is_trivially_copyable_v<Arguments>);
    if (kernels_.size() < recipes_.size()) {
      std::vector<Source> sources(recipes_.size());
      std::ranges::transform(recipes_, sources.begin(), source_of);
      kernels_ = gpu_.load(sources);
    }
    if (blocks > 0) {
      gpu_.launch(kernels_[kernel], blocks, threads_per_block, queue_.stream, &arguments);
    }
  }

  template <class Arguments>
  void launch(Common kernel, std::int64_t blocks, const Arguments& arguments) {
    launch(expect(kernel), blocks, arguments);
  }

 private:
  Gpu& gpu_;
  Queue queue_;
  decltype(Execution::allocate) allocate_;
  std::vector<Recipe> recipes_;
  std::vector<Kernel> kernels_;  ///< Of the first recipes.
};

}  // namespace thalweg::cuda
