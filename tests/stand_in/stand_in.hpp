#pragma once

// What tests may ask of the stand-in for NVIDIA's driver. It has two devices, and runs each launch at once.
//
// It reports compute capability 9.9. NVRTC knows no such GPU, so the library hands over PTX for 9.0.
// STAND_IN_CAPABILITY (such as 76) and STAND_IN_VERSION (such as 12020) in the environment change what it
// reports.

#include <cstdint>

namespace thalweg::stand_in {

/// What it has been asked to do.
struct Counts {
  std::int64_t launches;
  std::int64_t passes;  ///< The launches that are the step's pass.
  std::int64_t allocations;
  std::int64_t waits;
  void* last_stream;
};

/// How threads take turns. With a race, the three give different results.
enum class Order : int { warps_together, one_by_one, one_by_one_backwards };

extern "C" {

/// Since the last call.
Counts stand_in_counts();
void stand_in_order(Order order);

/// Between these two, launches are recorded with their arguments and not run, as in a CUDA graph.
void stand_in_begin_capture();
void stand_in_end_capture();
/// Returns what went wrong, or null.
const char* stand_in_replay();

/// Lets a device reach some memory that the driver did not allocate, until `stand_in_forget`. -1 is every
/// device.
void stand_in_admit(const void* first, std::uint64_t bytes, int device);
void stand_in_forget();
}

}  // namespace thalweg::stand_in
