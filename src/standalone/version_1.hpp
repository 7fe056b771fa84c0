#pragma once

#include "standalone/state_file.hpp"

namespace thalweg::standalone {

/// One parameter's state as a file of version 1 holds it, on the CPU. That version had other 8-bit grids,
/// gave them to shorter vectors too, and kept both counters in one record.
class Version1State {
 public:
  Version1State(const Rule& rule, const core::Borrowed& weight, bool eight_bits);

  void list_records(const std::string& prefix, std::vector<Record>& records);

  /// Converts what was read into the tensors of today's slots.
  void migrate(std::span<const Slot> slots, std::span<core::Owned> tensors, const Execution& execution) const;

 private:
  bool transposed_;
  core::Owned counters_;
  std::vector<Slot> slots_;
  std::vector<core::Owned> tensors_;
};

}  // namespace thalweg::standalone
