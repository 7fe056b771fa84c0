#pragma once

// Part of kernels.cpp.

#include "cpu/tile.hpp"

namespace thalweg::cpu::THALWEG_ISA {

/// Asks for a job's memory a little before it is needed. The processor's own prefetching stops at each page,
/// and stands idle while a tile is worked on in its buffers. Requests must be spread through the rule's
/// loop: that was 10% faster than none, and a tile's worth in one burst was 25% slower.
template <class T>
class Prefetcher {
 public:
  static constexpr int stride = 128 / sizeof(T);  ///< Elements from one call to the next: two cache lines.

  THALWEG_INLINE void add(const core::Operand& operand) {
    if (operand.data == nullptr || operand.geometry != core::Operand::flat ||
        wide_count_ + narrow_count_ == capacity) {
      return;
    }
    // Addresses are integers here, since they may lie past the tensor's end.
    const auto width = static_cast<std::uintptr_t>(size_of(operand.dtype));
    const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(operand.data) + distance * width;
    if (width == sizeof(T)) {
      wide_[wide_count_++] = ahead;
    } else {
      narrow_[narrow_count_++] = {ahead, width};
    }
  }

  THALWEG_INLINE void operator()(std::uintptr_t element) const {
    for (int s = 0; s < wide_count_; ++s) {
      request(wide_[s] + element * sizeof(T));
      request(wide_[s] + element * sizeof(T) + 64);
    }
    for (int s = 0; s < narrow_count_; ++s) {
      request(narrow_[s].ahead + element * narrow_[s].width);
    }
  }

 private:
  static constexpr int capacity = 8;
  static constexpr int distance = 320;  ///< In elements. 96 and 1,024 were 2 to 5% slower.
  struct Narrow {
    std::uintptr_t ahead;
    std::uintptr_t width;
  };

  THALWEG_INLINE static void request(std::uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
  }

  std::array<std::uintptr_t, capacity> wide_;
  std::array<Narrow, capacity> narrow_;
  int wide_count_ = 0;
  int narrow_count_ = 0;
};

}  // namespace thalweg::cpu::THALWEG_ISA
