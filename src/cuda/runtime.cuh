#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/launch.hpp"

namespace thalweg::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
  }
}

/// Runs `work` with a device current, and then makes the caller's current again.
template <class Work>
void on_device(int device, const Work& work) {
  int before = 0;
  check(cudaGetDevice(&before), "reading the current device");
  if (before == device) {
    return work();
  }
  check(cudaSetDevice(device), "choosing a device");
  try {
    work();
  } catch (...) {
    check(cudaSetDevice(before), "restoring the current device");
    throw;
  }
  check(cudaSetDevice(before), "restoring the current device");
}

struct GpuThread {
  std::int64_t block;
  int index;

  THALWEG_INLINE void sync() const {
#if defined(__CUDA_ARCH__)
    __syncthreads();
#endif
  }

  template <class T>
  THALWEG_INLINE T exchange(T value, [[maybe_unused]] int lanes) const {
#if defined(__CUDA_ARCH__)
    value = __shfl_xor_sync(0xffffffffU, value, lanes);
#endif
    return value;
  }
};

/// The blocks that a kernel should fit on one multiprocessor, which caps its registers.
template <class Kernel>
inline constexpr int resident_blocks = 2;
template <>
inline constexpr int resident_blocks<PlainPass> = 4;

template <class Kernel>
__global__ void __launch_bounds__(threads_per_block, resident_blocks<Kernel>)
    run(const __grid_constant__ Kernel kernel) {
  using Shared = typename Kernel::Shared;
  __shared__ alignas(Shared) unsigned char shared[sizeof(Shared)];
  GpuThread thread{blockIdx.x, static_cast<int>(threadIdx.x)};
  kernel(thread, *reinterpret_cast<Shared*>(shared));
}

template <class Kernel>
void launch_one(const Queue& queue, std::int64_t blocks, const Kernel* kernel) {
  if (blocks > 0x7fffffff) {
    throw std::runtime_error("the work needs more than 2^31 - 1 CUDA blocks in one launch");
  }
  on_device(queue.device, [&] {
    void* argument = const_cast<Kernel*>(kernel);
    check(cudaLaunchKernel(run<Kernel>, dim3(static_cast<unsigned>(blocks)), dim3(threads_per_block),
                           &argument, 0, static_cast<cudaStream_t>(queue.stream)),
          "launching a kernel");
  });
}

}  // namespace thalweg::cuda
