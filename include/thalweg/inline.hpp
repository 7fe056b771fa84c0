#pragma once

// Marks code that runs on the CPU and on a GPU. It is always inlined: a copy left out of
// line in an AVX object could be the one that the linker keeps for every caller.
#if defined(__CUDACC__)
#define THALWEG_INLINE __host__ __device__ __forceinline__
#else
#define THALWEG_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDACC_RTC__)
#define THALWEG_INLINE_LAMBDA
#else
#define THALWEG_INLINE_LAMBDA __attribute__((always_inline))
#endif
