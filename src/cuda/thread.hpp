#pragma once

// A kernel is a struct of arguments with a `Shared` type and a call operator that does one thread's work.
// That operator is generic in its `Thread`, so a CPU test can run it too. A `Thread` has:
//
//   block, index             its place in the launch
//   sync()                   a barrier for the block
//   exchange(value, lanes)   the value from the warp's thread whose index differs by `lanes`, by xor

#include <array>
#include <cstdint>

#include "thalweg/inline.hpp"

#if defined(__CUDA_ARCH__)
#define THALWEG_UNROLL _Pragma("unroll")
#define THALWEG_DO_NOT_UNROLL _Pragma("unroll 1")
#else
#define THALWEG_UNROLL
#define THALWEG_DO_NOT_UNROLL
#endif

#if defined(__CUDACC__)
#define THALWEG_OUT_OF_LINE static __host__ __device__ __noinline__
#else
#define THALWEG_OUT_OF_LINE inline
#endif

namespace thalweg::cuda {

inline constexpr int threads_per_block = 256;
inline constexpr int warp_size = 32;

struct NothingShared {};

struct SumShared {
  std::array<double, threads_per_block / warp_size> warps;
};

/// Adds one value from each thread of the block, in a fixed order. Only thread 0 gets the result.
template <class Thread>
THALWEG_INLINE double block_sum(Thread& thread, SumShared& shared, double value) {
  THALWEG_UNROLL
  for (int lanes = warp_size / 2; lanes > 0; lanes /= 2) {
    value += thread.exchange(value, lanes);
  }
  if (thread.index % warp_size == 0) {
    shared.warps[thread.index / warp_size] = value;
  }
  thread.sync();
  double total = 0;
  for (int warp = 0; thread.index == 0 && warp < threads_per_block / warp_size; ++warp) {
    total += shared.warps[warp];
  }
  return total;
}

}  // namespace thalweg::cuda
