#pragma once

#include <cstdint>
#include <map>

namespace thalweg::mock_driver {

/// The addresses that each device may reach. They are the CPU's own.
class Memory {
 public:
  static constexpr int every_device = -1;

  struct Extent {
    std::uint64_t first = 0;
    std::uint64_t end = 0;
    int device = every_device;

    [[nodiscard]] bool holds(std::uint64_t address, std::uint64_t bytes) const {
      return address >= first && address <= end && bytes <= end - address;
    }
  };

  /// Joins it to any extents that it overlaps.
  void add(Extent extent);
  void remove(std::uint64_t first) { extents_.erase(first); }
  /// The one that has this address, or an empty one.
  [[nodiscard]] Extent find(std::uint64_t address) const;

 private:
  std::map<std::uint64_t, Extent> extents_;
};

}  // namespace thalweg::mock_driver
