// Stands in for the CUDA back end in a build without it.

#include "cuda/memory.hpp"
#include "plan/backend.hpp"
#include "thalweg/info.hpp"

namespace thalweg {
namespace {

[[noreturn]] void no_cuda() {
  throw std::runtime_error(
      "this build of Thalweg has no CUDA kernels. Install a wheel that `make wheel` built, or put nvcc "
      "(CUDA 12.1 or later) on PATH and build again: `pip install . -C cmake.define.THALWEG_CUDA=ON`, or for "
      "C++ `cmake -DTHALWEG_CUDA=ON`");
}

}  // namespace

std::unique_ptr<core::Backend> core::make_cuda_backend(int /*device*/) { no_cuda(); }

cuda::Memory cuda::allocate(int /*device*/, std::size_t /*bytes*/, Residence /*residence*/) { no_cuda(); }

void cuda::copy(void* /*to*/, Device /*to_device*/, const void* /*from*/, Device /*from_device*/,
                std::size_t /*bytes*/, const Execution& /*execution*/) {
  no_cuda();
}

std::string cuda_architectures() { return ""; }

int cuda_device_count() { return 0; }

}  // namespace thalweg
