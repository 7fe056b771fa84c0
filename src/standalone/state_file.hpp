#pragma once

// The file that optimizers and averages are saved in. docs/cpp.md describes it.

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "engine/tensors.hpp"

namespace thalweg::standalone {

struct Record {
  std::string name;
  core::Owned* tensor;
  std::size_t counts = 0;   ///< How many of its first entries are float64 counts, to be checked on reading.
  bool transposed = false;  ///< See `Borrowed`. Without this a square matrix would load in either order.
};

void write_state_file(const std::filesystem::path& path, int version, std::span<const Record> records,
                      const Execution& execution);

/// A file that is being read. All its errors are std::runtime_error.
class StateFile {
 public:
  /// Reads as far as the version, which must be from 1 to `newest`.
  StateFile(std::filesystem::path path, int newest);
  ~StateFile();

  [[nodiscard]] int version() const { return version_; }

  /// The rest must hold just such records. Returns each one's bytes without touching its tensor. What it
  /// allocates is fixed by `records`, whatever the file says.
  [[nodiscard]] std::vector<std::vector<char>> read(std::span<const Record> records);

 private:
  class Reader;

  template <class Action>
  auto naming_the_file(const Action& action) const;

  std::filesystem::path path_;
  std::unique_ptr<Reader> reader_;
  int version_ = 0;
};

/// Writes what was read into the records' tensors.
void restore(std::span<const Record> records, const std::vector<std::vector<char>>& contents,
             const Execution& execution);

}  // namespace thalweg::standalone
