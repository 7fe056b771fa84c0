#include "limit.hpp"

#include <algorithm>
#include <cstring>

namespace {

using Words = std::uint32_t __attribute__((vector_size(32)));
constexpr std::int64_t run = sizeof(Words);  // Elements: one vector of the narrowest stream.

Words load(const char* at) {
  Words words;
  std::memcpy(&words, at, sizeof words);
  return words;
}

/// `Width` is every stream's, or 0 if they differ. A tail of under 32 elements is left out.
template <int Width>
Words sweep(const LimitJob job, std::int64_t begin, std::int64_t end, std::uint32_t mask) {
  Words sum{};
  for (std::int64_t i = begin; i + run <= end; i += run) {
    for (std::int64_t s = 0; s < job.streams; ++s) {
      const std::int64_t width = Width != 0 ? Width : job.width[s];
      char* at = job.data[s] + i * width;
      for (std::int64_t k = 0; k < width; ++k, at += sizeof(Words)) {
        if (s == 0) {
          sum += load(at) & mask;
        } else {
          const Words words = load(at) + sum;
          std::memcpy(at, &words, sizeof words);
        }
      }
    }
  }
  return sum;
}

}  // namespace

/// `mask` is 0, so nothing changes, but the compiler cannot know that.
extern "C" std::uint32_t limit_cpu(const LimitJob* jobs, std::int64_t count, std::int64_t chunks,
                                   std::int64_t chunk_size, int threads, std::uint32_t mask) {
  std::uint32_t total = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(+ : total)
  for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
    const LimitJob& job = *(
        std::partition_point(jobs, jobs + count, [&](const LimitJob& j) { return j.first_chunk <= chunk; }) -
        1);
    const std::int64_t begin = (chunk - job.first_chunk) * chunk_size;
    const std::int64_t end = std::min(job.elements, begin + chunk_size);
    const bool plain =
        std::all_of(job.width, job.width + job.streams, [](std::int64_t width) { return width == 4; });
    const Words sum = plain ? sweep<4>(job, begin, end, mask) : sweep<0>(job, begin, end, mask);
    for (int lane = 0; lane < 8; ++lane) {
      total += sum[lane];
    }
  }
  return total;
}
