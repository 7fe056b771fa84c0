#pragma once

// The limit: a loop that reads and writes the same arrays as a step, with one addition each.

#include <cstdint>

/// One parameter's arrays. benchmarks/limit.py fills these in as rows of int64.
struct LimitJob {
  static constexpr int max_streams = 8;

  std::int64_t elements;
  std::int64_t first_chunk;
  std::int64_t streams;             ///< The first is only read, and the others are read and written.
  char* data[max_streams];          // NOLINT(modernize-avoid-c-arrays): the layout is shared with Python
  std::int64_t width[max_streams];  // NOLINT(modernize-avoid-c-arrays): in bytes for each element
};
