#pragma once

// The whole boundary with the CUDA runtime is this header and memory.hpp. The .cu files implement it on a
// GPU, and the tests implement it on the CPU.

#include <variant>

#include "cuda/memory.hpp"
#include "cuda/pass.hpp"
#include "cuda/prologue.hpp"
#include "cuda/sums.hpp"

namespace thalweg::cuda {

/// Kernels that flush subnormal float32 values to zero, as the CPU's step does.
using FlushingKernel = std::variant<const PlainPass*, const MixedPass*, const DoublePass*>;

using ExactKernel = std::variant<const SmallUpload*, const LargeUpload*, const Decide*, const Prologue*,
                                 const SumSquares*, const Sum*, const Combine*, const Gram*>;

/// Queues one or more blocks of `threads_per_block` threads.
void launch(const Queue& queue, std::int64_t blocks, FlushingKernel kernel);
void launch(const Queue& queue, std::int64_t blocks, ExactKernel kernel);

}  // namespace thalweg::cuda
