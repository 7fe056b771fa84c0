#include "cuda/runtime.cuh"
#include "thalweg/info.hpp"

namespace thalweg {
namespace cuda {
namespace {

/// Makes a call that would otherwise spoil a graph that is being captured.
template <class Call>
cudaError_t despite_capture(const Call& call) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  if (const cudaError_t status = cudaThreadExchangeStreamCaptureMode(&mode); status != cudaSuccess) {
    return status;
  }
  const cudaError_t status = call();
  const cudaError_t restored = cudaThreadExchangeStreamCaptureMode(&mode);
  return status != cudaSuccess ? status : restored;
}

// A destructor cannot throw. Freeing fails only once the runtime has shut down or the context is broken,
// and every later call reports the latter.
void free_device(void* memory) {
  despite_capture([=] { return cudaFree(memory); });
}
void free_host(void* memory) {
  despite_capture([=] { return cudaFreeHost(memory); });
}

cudaStream_t stream_of(const Queue& queue) { return static_cast<cudaStream_t>(queue.stream); }

/// Holds back `waiting` until all that is now queued on `working` has run.
void order(const Queue& working, const Queue& waiting) {
  on_device(working.device, [&] {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, &cudaEventDestroy);
    check(cudaEventRecord(event, stream_of(working)), "recording an event");
    on_device(waiting.device,
              [&] { check(cudaStreamWaitEvent(stream_of(waiting), event), "ordering streams"); });
    check(cudaEventDestroy(owner.release()), "destroying an event");
  });
}

}  // namespace

Memory allocate(int device, std::size_t bytes, Residence residence) {
  const bool host = residence == Residence::pinned_host;
  void* memory = nullptr;
  on_device(device, [&] {
    check(despite_capture([&] {
            return host ? cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped)
                        : cudaMalloc(&memory, bytes);
          }),
          "allocating memory");
  });
  return {memory, host ? free_host : free_device};
}

void copy(void* to, Device to_device, const void* from, Device from_device, std::size_t bytes,
          const Execution& execution) {
  const Queue source((from_device.is_cuda() ? from_device : to_device).index, execution);
  const Queue target((to_device.is_cuda() ? to_device : from_device).index, execution);
  if (source.device != target.device) {
    order(target, source);  // The target's stream may still be reading the old value.
  }
  on_device(source.device, [&] {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(source)), "copying");
    if (!to_device.is_cuda()) {
      check(cudaStreamSynchronize(stream_of(source)), "waiting for a copy");
    }
  });
  if (source.device != target.device) {
    order(source, target);
  }
}

}  // namespace cuda

std::string cuda_architectures() { return THALWEG_CUDA_ARCHITECTURES; }

int cuda_device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice || status == cudaErrorInsufficientDriver ||
      status == cudaErrorStubLibrary) {
    return 0;
  }
  cuda::check(status, "counting devices");
  return count;
}

}  // namespace thalweg
