#pragma once

#include <cstdint>
#include <vector>

namespace thalweg::python {

/// A step views the tensors that the last one did, in the same order, and training has since pushed them out
/// of the caches. So each visit prefetches what came a little later last time. A stale address does no harm.
class Trail {
 public:
  /// PyTorch keeps a tensor's shape inside its record of the tensor, which is a few cache lines long.
  void visit(const void* object, const void* shape) {
    constexpr std::size_t lead = 8;
    if (place_ + lead < prints_.size()) {
      const Print& ahead = prints_[place_ + lead];
      __builtin_prefetch(ahead.object);
      for (const int offset : {-128, -64, 0, 64, 128}) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie in no object
        __builtin_prefetch(reinterpret_cast<const void*>(ahead.shape + offset));
      }
    }
    (place_ < prints_.size() ? prints_[place_] : prints_.emplace_back()) = {
        object, reinterpret_cast<std::intptr_t>(shape)};
    ++place_;
  }

  void rewind() { place_ = 0; }

 private:
  struct Print {
    const void* object;
    std::intptr_t shape;
  };

  std::vector<Print> prints_;
  std::size_t place_ = 0;
};

}  // namespace thalweg::python
