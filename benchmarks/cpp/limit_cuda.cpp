// The limit on a GPU. It is compiled at run time, as the step is.

#include <cstdio>

#include "cuda/gpu.hpp"
#include "limit.hpp"

namespace {

struct Arguments {
  const LimitJob* jobs;
  const std::int64_t* owners;
  std::int64_t chunk_size;
  std::uint32_t* sink;
  std::uint32_t mask;
};

/// A block takes one chunk, with 16-byte accesses and four of them in flight for each thread.
constexpr const char* text = R"(
struct Job { long long elements, first_chunk, streams; char* data[8]; long long width[8]; };
struct Arguments { const Job* jobs; const long long* owners; long long chunk_size; unsigned* sink; unsigned mask; };

extern "C" __global__ void __launch_bounds__(256) limit(const Arguments arguments) {
  const Job& job = arguments.jobs[arguments.owners[blockIdx.x]];
  const long long begin = (blockIdx.x - job.first_chunk) * arguments.chunk_size;
  const long long length = min(job.elements - begin, arguments.chunk_size);
  unsigned sum = 0;
  for (int s = 0; s < job.streams; ++s) {
    auto* data = reinterpret_cast<uint4*>(job.data[s] + begin * job.width[s]);
    __builtin_assume(__isGlobal(data));
    const int count = length * job.width[s] / 16;
    for (int first = threadIdx.x; first < count; first += 4 * 256) {
      uint4 words[4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (first + k * 256 < count) {
          words[k] = data[first + k * 256];
        }
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint4 w = words[k];
        if (s == 0) {
          sum += (w.x + w.y + w.z + w.w) & arguments.mask;
        } else if (first + k * 256 < count) {
          data[first + k * 256] = {w.x + sum, w.y + sum, w.z + sum, w.w + sum};
        }
      }
    }
  }
  if (sum != 0) {
    *arguments.sink = sum;
  }
}
)";
static_assert(LimitJob::max_streams == 8);

}  // namespace

/// Runs on the default stream of device 0, and returns whether it failed. `mask` is 0, so nothing changes.
extern "C" int limit_cuda(const LimitJob* jobs, const std::int64_t* owners, std::int64_t chunks,
                          std::int64_t chunk_size, std::uint32_t mask) try {
  using namespace thalweg::cuda;
  static Gpu& gpu = Gpu::of(0);
  static auto* const kernel = gpu.load(std::vector<Source>{{"limit", text}}).front();
  const Arguments arguments{jobs, owners, chunk_size, nullptr, mask};
  gpu.launch(kernel, chunks, 256, nullptr, &arguments);
  return 0;
} catch (const std::runtime_error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
