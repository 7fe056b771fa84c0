#pragma once

#include <cstdint>

namespace thalweg::test {

/// What the emulated CUDA runtime has been asked to do.
struct Emulator {
  std::int64_t launches = 0;
  std::int64_t passes = 0;  ///< The launches that are the step's pass.
  std::int64_t allocations = 0;
  std::int64_t waits = 0;  ///< Copies to the CPU.
  bool backwards = false;  ///< Run blocks and threads in reverse order. A race then gives another result.

  /// Between these two, launches are recorded with their arguments and not run, as in a CUDA graph.
  static void begin_capture();
  static void end_capture();
  static void replay();
};

Emulator& emulator();

}  // namespace thalweg::test
