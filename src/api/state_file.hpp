#pragma once

// The file that optimizers and averages are saved in. docs/cpp.md describes it.

#include <filesystem>
#include <istream>
#include <string>
#include <vector>

#include "api/tensors.hpp"

namespace thalweg::api {

struct Record {
  std::string name;
  Owned* tensor;
  std::size_t counts = 0;   ///< How many of its first entries are float64 counts, to be checked on reading.
  bool transposed = false;  ///< See `Borrowed`. Without this a square matrix would load in either order.
};

void write_state_file(const std::filesystem::path& path, std::span<const Record> records,
                      const Execution& execution);

/// Reads a file that must hold just such records, and returns each one's bytes without touching its tensor.
/// What it allocates is fixed by `records`, whatever the file says. Throws std::runtime_error.
[[nodiscard]] std::vector<std::vector<char>> read_state(std::istream& in, std::span<const Record> records);
[[nodiscard]] std::vector<std::vector<char>> read_state_file(const std::filesystem::path& path,
                                                             std::span<const Record> records);

/// Writes what was read into the records' tensors.
void restore(std::span<const Record> records, const std::vector<std::vector<char>>& contents,
             const Execution& execution);

}  // namespace thalweg::api
