#include "memory.hpp"

#include <algorithm>

namespace thalweg::mock_driver {

void Memory::add(Extent extent) {
  if (const Extent before = find(extent.first); before.end != 0) {
    extent.first = before.first;
  }
  auto next = extents_.lower_bound(extent.first);
  for (; next != extents_.end() && next->first < extent.end; next = extents_.erase(next)) {
    extent.end = std::max(extent.end, next->second.end);
  }
  extents_[extent.first] = extent;
}

Memory::Extent Memory::find(std::uint64_t address) const {
  const auto after = extents_.upper_bound(address);
  return after != extents_.begin() && address < std::prev(after)->second.end ? std::prev(after)->second
                                                                             : Extent{};
}

}  // namespace thalweg::mock_driver
