#include <cuda_runtime.h>

#include "limit.hpp"

namespace {

/// A block takes one chunk, with 16-byte accesses and four of them in flight for each thread.
__global__ void sweep(const LimitJob* jobs, const std::int64_t* owners, std::int64_t chunk_size,
                      std::uint32_t mask, std::uint32_t* sink) {
  const LimitJob& job = jobs[owners[blockIdx.x]];
  const std::int64_t begin = (blockIdx.x - job.first_chunk) * chunk_size;
  const std::int64_t length = min(job.elements - begin, chunk_size);
  std::uint32_t sum = 0;
  for (std::int64_t s = 0; s < job.streams; ++s) {
    auto* data = reinterpret_cast<uint4*>(job.data[s] + begin * job.width[s]);
    const std::int64_t count = length * job.width[s] / 16;
    for (std::int64_t first = threadIdx.x; first < count; first += 4 * blockDim.x) {
      uint4 words[4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (first + k * blockDim.x < count) {
          words[k] = data[first + k * blockDim.x];
        }
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint4 w = words[k];
        if (s == 0) {
          sum += (w.x + w.y + w.z + w.w) & mask;
        } else if (first + k * blockDim.x < count) {
          data[first + k * blockDim.x] = {w.x + sum, w.y + sum, w.z + sum, w.w + sum};
        }
      }
    }
  }
  if (sum != 0) {
    *sink = sum;
  }
}

}  // namespace

/// Runs on the default stream, and returns the launch's status. `mask` is 0, so nothing changes.
extern "C" int limit_cuda(const LimitJob* jobs, const std::int64_t* owners, std::int64_t chunks,
                          std::int64_t chunk_size, std::uint32_t mask) {
  sweep<<<static_cast<unsigned>(chunks), 256>>>(jobs, owners, chunk_size, mask, nullptr);
  return cudaGetLastError();
}
