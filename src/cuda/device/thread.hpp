#pragma once

// A thread's place in its launch, and the work that a thread block does together.

#include "cuda/arguments.hpp"

#define THALWEG_UNROLL _Pragma("unroll")
#define THALWEG_DO_NOT_UNROLL _Pragma("unroll 1")

// Marks a kernel's argument, so that no thread makes a copy of it.
#if __CUDA_ARCH__ >= 700
#define THALWEG_IN_PLACE __grid_constant__
#else
#define THALWEG_IN_PLACE
#endif

namespace thalweg::cuda {

inline constexpr unsigned whole_warp = 0xffffffffU;

/// A pointer from a table could be to any address space, and generic accesses are slower.
template <class T>
THALWEG_INLINE T* in_global_memory(T* data) {
  __builtin_assume(__isGlobal(data));
  return data;
}

struct Place {
  std::int64_t job;
  unsigned chunk;
};

/// This thread block's job, and its chunk of that. A warp tries 32 members at a time, since each round waits
/// for memory.
THALWEG_INLINE Place place_in(const JobList& list) {
  const std::int64_t* starts = in_global_memory(list.starts);
  const auto base = static_cast<unsigned>(starts[0]);
  const auto start_of = [&](unsigned member) { return static_cast<unsigned>(starts[member]) - base; };
  unsigned member = 0;
  THALWEG_DO_NOT_UNROLL
  for (unsigned stride = list.stride; stride > 0; stride /= warp_size) {
    const unsigned tried = formats::smaller<unsigned>(member + threadIdx.x % warp_size * stride, list.count);
    member += (__popc(__ballot_sync(whole_warp, start_of(tried) <= blockIdx.x)) - 1) * stride;
  }
  return {in_global_memory(list.members)[member], blockIdx.x - start_of(member)};
}

/// Copies an object with the block's threads, a word each.
template <class T>
THALWEG_INLINE void copy_together(const T* from, void* to) {
  static_assert(sizeof(T) % 4 == 0 && sizeof(T) / 4 <= threads_per_block);
  if (threadIdx.x < sizeof(T) / 4) {
    static_cast<std::uint32_t*>(to)[threadIdx.x] =
        reinterpret_cast<const std::uint32_t*>(in_global_memory(from))[threadIdx.x];
  }
}

/// Adds one value from each thread of the warp, in a fixed order.
template <class T>
THALWEG_INLINE T warp_sum(T value) {
  THALWEG_UNROLL
  for (int lanes = warp_size / 2; lanes > 0; lanes /= 2) {
    value += __shfl_xor_sync(whole_warp, value, lanes);
  }
  return value;
}

/// Adds one value from each thread of the block, in a fixed order. Only thread 0 gets the result.
THALWEG_INLINE double block_sum(double value) {
  __shared__ std::array<double, threads_per_block / warp_size> warps;
  value = warp_sum(value);
  __syncthreads();  // An earlier sum may still be read.
  if (threadIdx.x % warp_size == 0) {
    warps[threadIdx.x / warp_size] = value;
  }
  __syncthreads();
  double total = 0;
  for (int warp = 0; threadIdx.x == 0 && warp < threads_per_block / warp_size; ++warp) {
    total += warps[warp];
  }
  return total;
}

}  // namespace thalweg::cuda
