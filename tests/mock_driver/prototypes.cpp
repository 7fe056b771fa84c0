// Compiles only if src/cuda/driver.hpp agrees with NVIDIA's cuda.h. The mock driver cannot show that.

#include <cuda.h>

#include <type_traits>

#include "cuda/driver.hpp"

namespace thalweg::cuda {
namespace {

/// What passes in the same register in the same way: handles and device addresses are all 64 bits.
template <class Ours, class Theirs>
constexpr bool passes_as() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    using A = std::remove_cv_t<std::remove_pointer_t<Ours>>;
    using B = std::remove_cv_t<std::remove_pointer_t<Theirs>>;
    if constexpr (std::is_void_v<A>) {
      return true;
    } else {
      return passes_as<A, B>();
    }
  } else {
    return sizeof(Ours) == sizeof(Theirs);
  }
}

template <class... Ours, class... Theirs>
constexpr bool agrees(int (*Driver::* /*ours*/)(Ours...), CUresult (* /*theirs*/)(Theirs...)) {
  return (passes_as<Ours, Theirs>() && ...);
}

static_assert(agrees(&Driver::init, cuInit));
static_assert(agrees(&Driver::error_string, cuGetErrorString));
static_assert(agrees(&Driver::device_count, cuDeviceGetCount));
static_assert(agrees(&Driver::device, cuDeviceGet));
static_assert(agrees(&Driver::device_name, cuDeviceGetName));
static_assert(agrees(&Driver::attribute, cuDeviceGetAttribute));
static_assert(agrees(&Driver::retain_context, cuDevicePrimaryCtxRetain));
static_assert(agrees(&Driver::context_id, cuCtxGetId));
static_assert(agrees(&Driver::push_context, cuCtxPushCurrent_v2));
static_assert(agrees(&Driver::pop_context, cuCtxPopCurrent_v2));
static_assert(agrees(&Driver::exchange_capture_mode, cuThreadExchangeStreamCaptureMode));
static_assert(agrees(&Driver::load_module, cuModuleLoadData));
static_assert(agrees(&Driver::get_function, cuModuleGetFunction));
static_assert(agrees(&Driver::launch, cuLaunchKernel));
static_assert(agrees(&Driver::allocate, cuMemAlloc_v2));
static_assert(agrees(&Driver::free, cuMemFree_v2));
static_assert(agrees(&Driver::allocate_host, cuMemHostAlloc));
static_assert(agrees(&Driver::free_host, cuMemFreeHost));
static_assert(agrees(&Driver::copy, cuMemcpyAsync));
static_assert(agrees(&Driver::copy_between, cuMemcpyPeerAsync));
static_assert(agrees(&Driver::synchronize, cuStreamSynchronize));
static_assert(agrees(&Driver::create_event, cuEventCreate));
static_assert(agrees(&Driver::record_event, cuEventRecord));
static_assert(agrees(&Driver::wait_event, cuStreamWaitEvent));
static_assert(agrees(&Driver::destroy_event, cuEventDestroy_v2));

static_assert(Driver::compute_capability_major == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(Driver::compute_capability_minor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(Driver::portable_and_mapped == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
static_assert(Driver::without_timing == CU_EVENT_DISABLE_TIMING);
static_assert(Driver::relaxed_capture == CU_STREAM_CAPTURE_MODE_RELAXED);

}  // namespace
}  // namespace thalweg::cuda
