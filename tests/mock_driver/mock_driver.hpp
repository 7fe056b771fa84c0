#pragma once

// What tests may ask of the mock of NVIDIA's driver. It has two devices, and runs each launch at once.
//
// It reports compute capability 9.9. NVRTC knows no such GPU, so the library hands over PTX for 9.0.
// MOCK_DRIVER_CAPABILITY (such as 76) and MOCK_DRIVER_VERSION (such as 12020) in the environment change what
// it reports. MOCK_DRIVER_ORDER is the number of the first `Order`.

#include <cstdint>

namespace thalweg::mock_driver {

/// What it has been asked to do.
struct Counts {
  std::int64_t launches;
  std::int64_t passes;  ///< The launches that are the step's pass.
  std::int64_t allocations;
  std::int64_t pinned_bytes;
  std::int64_t copies;
  std::int64_t waits;
  void* last_stream;
};

/// How threads take turns. With a race, the three give different results.
enum class Order : int { warps_together, one_by_one, one_by_one_backwards };

extern "C" {

/// Since the last call.
Counts mock_driver_counts();
void mock_driver_order(Order order);

/// Between these two, launches are recorded with their arguments and not run, as in a CUDA graph.
void mock_driver_begin_capture();
void mock_driver_end_capture();
/// How many launches all captures have recorded.
std::int64_t mock_driver_captured();
/// Runs a range of those. Returns what went wrong, or null.
const char* mock_driver_replay(std::int64_t first, std::int64_t end);

bool mock_driver_is_pinned(const void* address);

/// Lets a device reach some memory that the driver did not allocate, until `mock_driver_forget`. -1 is every
/// device.
void mock_driver_admit(const void* first, std::uint64_t bytes, int device);
void mock_driver_forget();
}

}  // namespace thalweg::mock_driver
